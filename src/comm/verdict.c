#include "comm/verdict.h"

#include "comm/health.h"

#include <stdlib.h>

#define TIME_FOR_WITNESSES (500 * MILLISECOND)

enum {
    NAMED_CULPRITS = 4,
    RECALLED_CALLS = 3
};

/* What one rank called. */
struct testimony {
    int rank;
    struct signature signature;
};

static int count_agreeing(const struct testimony *all, int count, const struct testimony *with) {
    int agreeing = 0;
    for (int i = 0; i < count; i++) {
        agreeing += signature_agrees(&all[i].signature, &with->signature);
    }
    return agreeing;
}

/* A byte type sides with every type that it agrees with, so it speaks for no such party. */
static bool speaks_for_party(const struct testimony *all, int count, const struct testimony *one) {
    for (int i = 0; type_is_byte(signature_type(&one->signature)) && i < count; i++) {
        if (!type_is_byte(signature_type(&all[i].signature)) &&
            signature_agrees(&all[i].signature, &one->signature)) {
            return false;
        }
    }
    return true;
}

static bool all_agree(const struct testimony *all, int count) {
    for (const struct testimony *each = all; each < all + count; each++) {
        if (speaks_for_party(all, count, each)) {
            return count_agreeing(all, count, each) == count;
        }
    }
    return true;
}

static bool party_has_other_types(const struct testimony *all, int count,
                                  const struct testimony *speaker) {
    for (int i = 0; i < count; i++) {
        if (all[i].signature.shape != speaker->signature.shape &&
            signature_agrees(&all[i].signature, &speaker->signature)) {
            return true;
        }
    }
    return false;
}

static void add_side(const rondo_comm *comm, const struct testimony *side, struct text *text) {
    peer_name(&comm->peers, side->rank, text);
    text_add(text, " called ");
    signature_describe(&side->signature, text);
}

/* The culprits are those outside the largest party. On a control connection, both sides are shown
 * alike. */
static void word_verdict(const rondo_comm *comm, const struct testimony *all, int count,
                         struct text *text) {
    const struct testimony *majority = all;
    int majority_size = 0;
    bool tied = false;
    for (const struct testimony *each = all; each < all + count; each++) {
        const int size = speaks_for_party(all, count, each) ? count_agreeing(all, count, each) : 0;
        if (size > majority_size) {
            majority = each;
            majority_size = size;
            tied = false;
        } else if (size == majority_size &&
                   !signature_agrees(&each->signature, &majority->signature)) {
            tied = true;
        }
    }
    int culprits = 0;
    for (const struct testimony *each = all; each < all + count; each++) {
        if (signature_agrees(&each->signature, &majority->signature) ||
            culprits++ >= NAMED_CULPRITS) {
            continue;
        }
        if (culprits == 1) {
            text_add(text, "mismatch in the %s of call %u: ",
                     signature_difference(&each->signature, &majority->signature),
                     each->signature.call);
        }
        add_side(comm, each, text);
        text_add(text, ", ");
    }
    if (culprits > NAMED_CULPRITS) {
        text_add(text, "and %d more differ, ", culprits - NAMED_CULPRITS);
    }
    text_add(text, "but ");
    if (tied) {
        add_side(comm, majority, text);
    } else {
        text_add(text, "%d other ranks called ", majority_size);
        signature_describe(&majority->signature, text);
        text_add(text, "%s",
                 party_has_other_types(all, count, majority) ? " or as many bytes" : "");
    }
}

static void recall_matched_calls(const rondo_comm *comm, uint32_t call, struct text *text) {
    const char *opening = ". Before that: ";
    for (uint32_t back = RECALLED_CALLS; back > 0; back--) {
        struct signature signature;
        if (history_find(&peers_own_entry(&comm->peers)->history, call - back, &signature)) {
            text_add(text, "%scall %u, ", opening, signature.call);
            signature_describe(&signature, text);
            opening = "; ";
        }
    }
}

static int gather_testimony(const rondo_comm *comm, uint32_t call, struct testimony *all,
                            int *yet_to_call) {
    int count = 0;
    *yet_to_call = 0;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const struct history *history = &comm->peers.entries[rank].history;
        const bool is_behind = call_is_before(history_latest(history), call);
        if (history_find(history, call, &all[count].signature)) {
            all[count++].rank = rank;
        } else if (is_behind && !peer_is_gone(&comm->peers, rank)) {
            ++*yet_to_call;
        }
    }
    return count;
}

/* `pair` is the disagreement that was seen. It stands if the histories no longer show one. */
static rondo_status judge_collective(rondo_comm *comm, uint32_t call,
                                     const struct testimony pair[2]) {
    struct testimony *all = malloc((size_t)comm->rank_count * sizeof *all);
    const int64_t deadline = clock_now() + TIME_FOR_WITNESSES;
    atomic_store(&comm->entry->wants_history_query, true);
    int count = 0;
    while (all && atomic_load(&comm->status) == RONDO_OK) {
        int yet_to_call;
        count = gather_testimony(comm, call, all, &yet_to_call);
        if (yet_to_call == 0 || clock_now() > deadline) {
            break;
        }
        clock_sleep(MILLISECOND);
        peers_check_lives(&comm->peers); /* this may be the watcher, which would do so */
    }
    struct text text = {0};
    if (!all_agree(all, count)) {
        word_verdict(comm, all, count, &text);
    } else {
        text_add(&text, "mismatch in the %s of call %u: ",
                 signature_difference(&pair[0].signature, &pair[1].signature), call);
        add_side(comm, &pair[0], &text);
        text_add(&text, " as call %u, but ", pair[0].signature.call);
        add_side(comm, &pair[1], &text);
        text_add(&text, " as call %u", pair[1].signature.call);
    }
    free(all);
    recall_matched_calls(comm, call, &text);
    return comm_fail(comm, RONDO_ERROR_MISMATCH, text.string);
}

static void recall_matched_transfers(const rondo_comm *comm, enum kind kind, int peer,
                                     uint32_t call, struct text *text) {
    const struct history *transfers = &comm->entry->transfers;
    const uint32_t latest = history_latest(transfers);
    const char *opening = ". Before that: ";
    for (uint32_t back = HISTORY_LENGTH; back-- > 0;) {
        struct signature earlier;
        if (history_find(transfers, latest - back, &earlier) && signature_kind(&earlier) == kind &&
            signature_root(&earlier) == peer && call - 1 - earlier.call < RECALLED_CALLS) {
            char name[128];
            signature_name_call(&earlier, kind, name, sizeof name);
            text_add(text, "%s%s", opening, name);
            opening = "; ";
        }
    }
}

static rondo_status judge_transfer(rondo_comm *comm, const struct testimony *sender,
                                   const struct testimony *receiver) {
    struct text text = {0};
    text_add(&text, "mismatch in the %s of transfer %u: ",
             signature_difference(&sender->signature, &receiver->signature),
             receiver->signature.call);
    peer_name(&comm->peers, sender->rank, &text);
    text_add(&text, " sent a ");
    signature_describe(&sender->signature, &text);
    text_add(&text, ", but ");
    peer_name(&comm->peers, receiver->rank, &text);
    text_add(&text, " expected a ");
    signature_describe(&receiver->signature, &text);
    if (comm->rank == sender->rank) {
        recall_matched_transfers(comm, KIND_SEND, receiver->rank, sender->signature.call, &text);
    } else {
        recall_matched_transfers(comm, KIND_RECV, sender->rank, receiver->signature.call, &text);
    }
    return comm_fail(comm, RONDO_ERROR_MISMATCH, text.string);
}

rondo_status verdict_on_message(rondo_comm *comm, const struct operation *operation, int peer,
                                const struct signature *theirs) {
    const struct signature *ours = &operation->signature;
    const struct testimony pair[2] = {{peer, *theirs}, {comm->rank, *ours}};
    if (operation_is_transfer(operation)) {
        return judge_transfer(comm, &pair[0], &pair[1]);
    }
    /* A message of another call means that the ranks parted ways at the earlier of the two. */
    return judge_collective(
        comm, call_is_before(theirs->call, ours->call) ? theirs->call : ours->call, pair);
}

void verdict_on_device(rondo_comm *comm, const struct gpu_disagreement *disagreement) {
    struct testimony all[GPU_MAX_RANKS] = {0};
    for (int i = 0; i < disagreement->count; i++) {
        all[i] = (struct testimony){disagreement->ranks[i], disagreement->signatures[i]};
    }
    if (disagreement->is_transfer) {
        judge_transfer(comm, &all[0], &all[1]);
        return;
    }
    struct text text = {0};
    word_verdict(comm, all, disagreement->count, &text);
    recall_matched_calls(comm, all[comm->rank].signature.call, &text);
    comm_fail(comm, RONDO_ERROR_MISMATCH, text.string);
}

void verdict_compare_histories(rondo_comm *comm) {
    const struct history *ours = &peers_own_entry(&comm->peers)->history;
    const uint32_t own_latest = history_latest(ours);
    for (int peer = 0; peer < comm->rank_count; peer++) {
        const struct history *theirs = &comm->peers.entries[peer].history;
        const uint32_t peer_latest = history_latest(theirs);
        const uint32_t latest = call_is_before(peer_latest, own_latest) ? peer_latest : own_latest;
        for (uint32_t back = HISTORY_LENGTH - 2; peer != comm->rank && back-- > 0;) {
            struct testimony pair[2] = {{.rank = peer}, {.rank = comm->rank}};
            if (history_find(theirs, latest - back, &pair[0].signature) &&
                history_find(ours, latest - back, &pair[1].signature) &&
                !signature_agrees(&pair[0].signature, &pair[1].signature)) {
                if (!comm->gpu || !gpu_executor_has_graphs(comm->gpu)) {
                    judge_collective(comm, latest - back, pair);
                }
                return;
            }
        }
    }
}

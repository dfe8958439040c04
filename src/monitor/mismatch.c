#include "monitor/mismatch.h"

#include "util/timeouts.h"

#include <stdlib.h>

enum {
    NAMED_CULPRITS = 4,
    RECALLED_CALLS = 3,
    COMPARED_CALLS = HISTORY_LENGTH - 2 /* the writer may be at work on the others */
};

static struct history *history_of(const struct peer_table *peers, int rank, bool of_executions) {
    struct peer *entry = &peers->entries[rank];
    return of_executions ? &entry->calls.executions : &entry->calls.collectives;
}

/* A remote entry may have missed the call, and a history of executions has gaps. */
static bool find_call(const struct history *history, uint32_t call, struct signature *signature) {
    return history_find(history, call, signature) && signature->call == call;
}

/* ---- The report. A party is a set of ranks whose calls agree. ---- */

static int count_agreeing(const struct rank_call *all, int count, const struct rank_call *with) {
    int agreeing = 0;
    for (int i = 0; i < count; i++) {
        agreeing += signature_agrees(&all[i].signature, &with->signature);
    }
    return agreeing;
}

/* A byte type sides with every type that it agrees with, so it speaks for no such party. */
static bool speaks_for_party(const struct rank_call *all, int count, const struct rank_call *one) {
    for (int i = 0; type_is_byte(signature_type(&one->signature)) && i < count; i++) {
        if (!type_is_byte(signature_type(&all[i].signature)) &&
            signature_agrees(&all[i].signature, &one->signature)) {
            return false;
        }
    }
    return true;
}

static bool all_agree(const struct rank_call *all, int count) {
    for (const struct rank_call *each = all; each < all + count; each++) {
        if (speaks_for_party(all, count, each)) {
            return count_agreeing(all, count, each) == count;
        }
    }
    return true;
}

static bool party_has_other_types(const struct rank_call *all, int count,
                                  const struct rank_call *speaker) {
    for (int i = 0; i < count; i++) {
        if (all[i].signature.shape != speaker->signature.shape &&
            signature_agrees(&all[i].signature, &speaker->signature)) {
            return true;
        }
    }
    return false;
}

static void add_side(const struct peer_table *peers, const struct rank_call *side,
                     struct text *text) {
    peer_name(peers, side->rank, text);
    text_add(text, " called ");
    signature_describe(&side->signature, text);
}

/* The culprits are those outside the largest party. In a tie, both sides are shown alike. */
static void name_culprits(const struct peer_table *peers, const struct rank_call *all, int count,
                          struct text *text) {
    const struct rank_call *majority = all;
    int majority_size = 0;
    bool tied = false;
    for (const struct rank_call *each = all; each < all + count; each++) {
        if (majority_size > 0 && signature_equal(&each->signature, &majority->signature)) {
            continue; /* as most are, which keeps this linear */
        }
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
    for (const struct rank_call *each = all; each < all + count; each++) {
        if (signature_agrees(&each->signature, &majority->signature) ||
            culprits++ >= NAMED_CULPRITS) {
            continue;
        }
        if (culprits == 1) {
            text_add(text, "mismatch in the %s of call %u: ",
                     signature_difference(&each->signature, &majority->signature),
                     each->signature.call);
        }
        add_side(peers, each, text);
        text_add(text, ", ");
    }
    if (culprits > NAMED_CULPRITS) {
        text_add(text, "and %d more differ, ", culprits - NAMED_CULPRITS);
    }
    text_add(text, "but ");
    if (tied) {
        add_side(peers, majority, text);
    } else {
        text_add(text, "%d other ranks called ", majority_size);
        signature_describe(&majority->signature, text);
        text_add(text, "%s",
                 party_has_other_types(all, count, majority) ? " or as many bytes" : "");
    }
}

static void recall_matched_calls(const struct history *history, uint32_t call, struct text *text) {
    const char *opening = ". Before that: ";
    for (uint32_t back = RECALLED_CALLS; back > 0; back--) {
        struct signature signature;
        if (find_call(history, call - back, &signature)) {
            text_add(text, "%scall %u, ", opening, signature.call);
            signature_describe(&signature, text);
            opening = "; ";
        }
    }
}

static void recall_matched_transfers(const struct peer_table *peers, enum kind kind, int peer,
                                     uint32_t call, struct text *text) {
    const struct history *transfers = &peers_own_entry(peers)->calls.transfers;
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

static void add_ends(const struct peer_table *peers, const struct rank_call *sender,
                     const struct rank_call *receiver, struct text *text) {
    peer_name(peers, sender->rank, text);
    text_add(text, " sent a ");
    signature_describe(&sender->signature, text);
    text_add(text, ", but ");
    peer_name(peers, receiver->rank, text);
    text_add(text, " expected a ");
    signature_describe(&receiver->signature, text);
}

rondo_status mismatch_fail_on_tag(struct health *health, uint32_t tag,
                                  const struct rank_call *sender,
                                  const struct rank_call *receiver) {
    struct text text = {0};
    text_add(&text, "mismatch in the %s of a transfer with tag %u: ",
             signature_difference(&sender->signature, &receiver->signature), tag);
    add_ends(health->peers, sender, receiver, &text);
    return health_fail(health, RONDO_ERROR_MISMATCH, text.string);
}

rondo_status mismatch_fail_on_transfer(struct health *health, const struct rank_call *sender,
                                       const struct rank_call *receiver) {
    const struct peer_table *peers = health->peers;
    struct text text = {0};
    text_add(&text, "mismatch in the %s of transfer %u: ",
             signature_difference(&sender->signature, &receiver->signature),
             receiver->signature.call);
    add_ends(peers, sender, receiver, &text);
    if (peers->rank == sender->rank) {
        recall_matched_transfers(peers, KIND_SEND, receiver->rank, sender->signature.call, &text);
    } else {
        recall_matched_transfers(peers, KIND_RECV, sender->rank, receiver->signature.call, &text);
    }
    return health_fail(health, RONDO_ERROR_MISMATCH, text.string);
}

/* ---- Disputes ---- */

static void open_dispute(const struct peer_table *peers, struct dispute *dispute) {
    dispute->report_at = clock_now() + WAIT_FOR_LATE_CALLS;
    atomic_store(&peers_own_entry(peers)->network.wants_history_query, true);
    peers_send_news(peers);
}

static bool some_rank_is_late(const struct peer_table *peers, const struct dispute *dispute) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        const uint32_t latest = history_latest(history_of(peers, rank, dispute->is_of_executions));
        if (call_is_before(latest, dispute->call) && !peer_is_gone(peers, rank)) {
            return true;
        }
    }
    return false;
}

static bool must_wait(const struct health *health, const struct dispute *dispute) {
    return health_is_ok(health) && clock_now() < dispute->report_at &&
           some_rank_is_late(health->peers, dispute);
}

static rondo_status report(struct health *health, const struct dispute *dispute) {
    const struct peer_table *peers = health->peers;
    struct rank_call *all = malloc((size_t)peers->rank_count * sizeof *all);
    int count = 0;
    for (int rank = 0; all && rank < peers->rank_count; rank++) {
        all[count].rank = rank;
        count += find_call(history_of(peers, rank, dispute->is_of_executions), dispute->call,
                           &all[count].signature);
    }
    const struct rank_call *pair = dispute->pair;
    struct text text = {0};
    if (!all_agree(all, count)) {
        name_culprits(peers, all, count, &text);
    } else {
        text_add(&text, "mismatch in the %s of call %u: ",
                 signature_difference(&pair[0].signature, &pair[1].signature), dispute->call);
        add_side(peers, &pair[0], &text);
        text_add(&text, " as call %u, but ", pair[0].signature.call);
        add_side(peers, &pair[1], &text);
        text_add(&text, " as call %u", pair[1].signature.call);
    }
    free(all);
    if (!dispute->is_of_executions) {
        recall_matched_calls(history_of(peers, pair[1].rank, false), dispute->call, &text);
    }
    return health_fail(health, RONDO_ERROR_MISMATCH, text.string);
}

static rondo_status wait_and_report(struct health *health, const struct dispute *dispute) {
    while (must_wait(health, dispute)) {
        clock_sleep(POLL_PERIOD);
    }
    return report(health, dispute);
}

/* A message of another call means that the ranks parted ways at the earlier of the two. */
static struct dispute dispute_between(struct rank_call ours, struct rank_call theirs) {
    const bool is_theirs = call_is_before(theirs.signature.call, ours.signature.call);
    return (struct dispute){.call = is_theirs ? theirs.signature.call : ours.signature.call,
                            .pair = {theirs, ours}};
}

rondo_status mismatch_fail_on_message(struct health *health, const struct signature *ours,
                                      bool is_transfer, int peer, const struct signature *theirs) {
    struct dispute dispute = dispute_between((struct rank_call){health->peers->rank, *ours},
                                             (struct rank_call){peer, *theirs});
    if (is_transfer) {
        return mismatch_fail_on_transfer(health, &dispute.pair[0], &dispute.pair[1]);
    }
    open_dispute(health->peers, &dispute);
    return wait_and_report(health, &dispute);
}

void mismatch_open_dispute(const struct peer_table *peers, struct dispute *dispute,
                           const struct rank_call *ours, const struct rank_call *theirs) {
    if (dispute->report_at == 0) {
        *dispute = dispute_between(*ours, *theirs);
        dispute->is_of_executions = atomic_load(&peers->summary->has_captured);
        open_dispute(peers, dispute);
    }
}

/* ---- Comparing histories ---- */

/* Holds each rank's call against one of them. That is not one of a byte type, if any other is. */
static bool is_disputed(const struct peer_table *peers, struct dispute *dispute) {
    struct rank_call *each = &dispute->pair[1];
    struct rank_call *model = &dispute->pair[0];
    model->rank = -1;
    for (each->rank = 0; each->rank < peers->rank_count; each->rank++) {
        const struct history *history = history_of(peers, each->rank, dispute->is_of_executions);
        if (!find_call(history, dispute->call, &each->signature)) {
            continue;
        }
        if (model->rank >= 0 && !signature_agrees(&each->signature, &model->signature)) {
            return true;
        }
        if (model->rank < 0 || type_is_byte(signature_type(&model->signature))) {
            *model = *each;
        }
    }
    return false;
}

static atomic_uint *compared_of(const struct peer_table *peers, int rank, bool of_executions) {
    return &peers->entries[rank].calls.compared[of_executions];
}

bool mismatch_has_new_calls(const struct peer_table *peers) {
    const struct table_summary *summary = peers->summary;
    const bool of_executions = atomic_load(&summary->has_captured);
    FOR_EACH_LOCAL_RANK(rank, peers) {
        if (history_latest(history_of(peers, rank, of_executions)) !=
            atomic_load(compared_of(peers, rank, of_executions))) {
            return true;
        }
    }
    return atomic_load(&summary->remote_calls) != atomic_load(&summary->remote_calls_compared);
}

static void raise_latest_call(struct table_summary *summary, uint32_t call) {
    unsigned latest = atomic_load(&summary->latest_call);
    while (call_is_before(latest, call) &&
           !atomic_compare_exchange_weak(&summary->latest_call, &latest, call)) {
    }
}

/*
 * Each call that is new in some history is compared once across all ranks, so the work grows with
 * the ranks and not with their pairs. All ends are read first: a call that comes later is new at
 * the next scan. Scans may race, since nothing is marked as compared until it has been.
 */
static bool find_dispute(const struct peer_table *peers, struct dispute *dispute) {
    struct table_summary *summary = peers->summary;
    const bool of_executions = atomic_load(&summary->has_captured);
    const unsigned remote_calls = atomic_load(&summary->remote_calls);
    dispute->is_of_executions = of_executions;
    uint32_t ends[MAX_RANKS];
    for (int rank = 0; rank < peers->rank_count; rank++) {
        ends[rank] = history_latest(history_of(peers, rank, of_executions));
    }
    uint32_t agreed[HISTORY_LENGTH] = {0};
    for (int rank = 0; rank < peers->rank_count; rank++) {
        const uint32_t unseen = ends[rank] - atomic_load(compared_of(peers, rank, of_executions));
        for (uint32_t back = unseen < COMPARED_CALLS ? unseen : COMPARED_CALLS; back-- > 0;) {
            dispute->call = ends[rank] - back;
            uint32_t *place = &agreed[dispute->call % HISTORY_LENGTH];
            if (*place != dispute->call && is_disputed(peers, dispute)) {
                /* A capture is flagged before its call enters the history. */
                return of_executions || !atomic_load(&summary->has_captured);
            }
            *place = dispute->call;
        }
    }
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (atomic_exchange(compared_of(peers, rank, of_executions), ends[rank]) != ends[rank]) {
            raise_latest_call(summary, ends[rank]);
        }
    }
    atomic_store(&summary->remote_calls_compared, remote_calls);
    return false;
}

void mismatch_post_execution(const struct peer_table *peers, const struct signature *signature) {
    struct history *executions = &peers_own_entry(peers)->calls.executions;
    if (history_latest(executions) != signature->call) {
        history_skip_to(executions, signature->call - 1);
        history_add(executions, signature->call, signature);
    }
}

/* A mismatch dooms every rank, whomever it waits for. */
static void adopt_mismatch(struct health *health) {
    const struct peer_table *peers = health->peers;
    const int rank = atomic_load(&peers->summary->first_mismatch) - 1;
    if (rank >= 0 && rank < peers->rank_count && health_is_ok(health)) {
        health_fail(health, RONDO_ERROR_MISMATCH, peers->entries[rank].errors.failure.text);
    }
}

bool mismatch_poll(struct health *health, struct dispute *dispute, bool compares) {
    adopt_mismatch(health);
    if (!health_is_ok(health)) {
        return false;
    }
    if (dispute->report_at == 0) {
        if (!compares || !find_dispute(health->peers, dispute)) {
            return false;
        }
        open_dispute(health->peers, dispute);
    }
    if (!must_wait(health, dispute)) {
        report(health, dispute);
    }
    return true;
}

static void check(struct health *health, bool may_wait) {
    struct dispute dispute = {0};
    if (health_is_ok(health) && mismatch_poll(health, &dispute, true)) {
        (may_wait ? wait_and_report : report)(health, &dispute);
    }
}

void mismatch_check(struct health *health) {
    check(health, true);
}

rondo_status mismatch_fail_for_absence(struct health *health, int peer, const char *what,
                                       bool may_wait) {
    check(health, may_wait);
    return health_fail_for_absence(health, peer, what);
}

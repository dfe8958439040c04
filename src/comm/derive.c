#include "comm/derive.h"

#include "bootstrap/all_gather.h"
#include "comm/health.h"
#include "util/hash_table.h"

#include <stdio.h>
#include <stdlib.h>

/* What each rank of the parent brings to a split or a growth. */
struct derivation_note {
    int size; /* to grow to; 0 in a split */
    int color;
    int key;
    bool has_id;
    struct unique_id id;
};

static rondo_status check_parent_and_child(const void *context) {
    const struct setup *setup = context;
    RETURN_IF_FAILED(comm_check_not_failed(setup->comm));
    if (atomic_load(&setup->parent->closed)) {
        return fail(RONDO_ERROR_ABORTED, "the parent communicator was aborted");
    }
    if (atomic_load(&setup->parent->revocations) != setup->parent_revocations) {
        return fail(RONDO_ERROR_USAGE, "the parent communicator was revoked");
    }
    if (atomic_load(&setup->parent->entry->is_out_of_step)) {
        return fail(RONDO_ERROR_USAGE,
                    "a split or growth of parent has failed, so it can only be shrunk");
    }
    return comm_check_can_derive(setup->parent);
}

static struct derivation_note read_note(const struct setup *setup, int rank) {
    struct derivation_note note;
    all_gather_read(&setup->parent->peers, rank, &note, sizeof note);
    return note;
}

/* The derivations of one parent exchange their notes in the order of the calls. */
static rondo_status exchange(struct setup *setup) {
    rondo_comm *parent = setup->parent;
    while (atomic_load(&parent->exchanges_done) != setup->turn) {
        RETURN_IF_FAILED(check_parent_and_child(setup));
        clock_sleep(100 * MICROSECOND);
    }
    RETURN_IF_FAILED(check_parent_and_child(setup));
    struct deadline deadline = comm_deadline(parent, check_parent_and_child, setup);
    deadline.waits_for_failed_ranks = true;
    const struct derivation_note own = {.size = setup->comm->rank_count,
                                        .color = setup->color,
                                        .key = setup->key,
                                        .has_id = setup->id.magic != 0,
                                        .id = setup->id};
    RETURN_IF_FAILED(all_gather_run(&parent->peers, &deadline, &own, sizeof own));

    const int size = read_note(setup, 0).size;
    for (int rank = 1; rank < parent->rank_count; rank++) {
        const int theirs = read_note(setup, rank).size;
        if (theirs != size) {
            struct text name = {0};
            peer_name(&parent->peers, rank, &name);
            return fail(RONDO_ERROR_MISMATCH,
                        "%s grows the communicator to %d ranks, but rank 0 to %d (0 is a split)",
                        name.string, theirs, size);
        }
    }
    return RONDO_OK;
}

void derive_take_turn(struct setup *setup) {
    setup->parent_revocations = atomic_load(&setup->parent->revocations);
    setup->turn = atomic_fetch_add(&setup->parent->exchanges_begun, 1);
    atomic_fetch_add(&setup->parent->background_exchanges, setup->comm->options.nonblocking);
}

void derive_end_turn(const struct setup *setup) {
    atomic_fetch_add(&setup->parent->exchanges_done, 1);
    atomic_fetch_sub(&setup->parent->background_exchanges, setup->comm->options.nonblocking);
}

static rondo_status in_turn(struct setup *setup, rondo_status (*conclude)(struct setup *)) {
    rondo_status status = exchange(setup);
    if (status != RONDO_OK) {

        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        comm_fail_with_last_error(setup->parent, status);
        atomic_store(&setup->parent->entry->is_out_of_step, true);
        peers_send_news(&setup->parent->peers);
        status_remember(reason.string);
    } else {
        status = conclude(setup);
    }
    derive_end_turn(setup);
    return status;
}

static bool comes_before(const struct setup *setup, int a, int b) {
    const int key_a = read_note(setup, a).key;
    const int key_b = read_note(setup, b).key;
    return key_a < key_b || (key_a == key_b && a < b);
}

/* A color takes the id that its first rank brought. */
static rondo_status conclude_split(struct setup *setup) {
    int *ranks = setup->parent_ranks;
    int count = 0;
    for (int rank = 0; rank < setup->parent->rank_count; rank++) {
        if (read_note(setup, rank).color != setup->color) {
            continue;
        }
        int place = count++;
        for (; place > 0 && comes_before(setup, rank, ranks[place - 1]); place--) {
            ranks[place] = ranks[place - 1];
        }
        ranks[place] = rank;
    }
    for (int place = 0; place < count; place++) {
        if (ranks[place] == setup->parent->rank) {
            setup->comm->rank = place;
        }
    }
    setup->id = read_note(setup, ranks[0]).id;
    setup->comm->rank_count = setup->parent_rank_count = count;
    return RONDO_OK;
}

rondo_status derive_by_split(struct setup *setup) {
    return in_turn(setup, conclude_split);
}

static rondo_status conclude_growth(struct setup *setup) {
    setup->id.magic = 0;
    setup->parent_rank_count = setup->parent->rank_count;
    for (int rank = setup->parent->rank_count - 1; rank >= 0; rank--) {
        const struct derivation_note note = read_note(setup, rank);
        if (note.has_id) {
            setup->id = note.id;
        }
        setup->parent_ranks[rank] = rank;
    }
    if (setup->id.magic == 0) {
        return fail(RONDO_ERROR_ARGUMENT, "id is NULL on every rank, but one must pass the id "
                                          "that the new ranks were given");
    }
    return RONDO_OK;
}

rondo_status derive_by_growth(struct setup *setup) {
    return in_turn(setup, conclude_growth);
}

static struct shrinkage *begin_shrinkage(rondo_comm *parent, uint64_t exclusion) {
    uint64_t count = 0;
    struct shrinkage **place = &parent->shrinkages;
    for (; *place; place = &(*place)->next) {
        if ((*place)->exclusion == exclusion && atomic_exchange(&(*place)->has_failed, false)) {
            return *place;
        }
        count += (*place)->exclusion == exclusion;
    }
    *place = calloc(1, sizeof **place);
    if (*place) {
        (*place)->exclusion = exclusion;
        (*place)->number = count;
    }
    return *place;
}

/* Survivors that exclude the same ranks, for the same time, come to the same meeting place. */
rondo_status derive_by_shrinking(struct setup *setup, const struct rank_set *excluded) {
    rondo_comm *parent = setup->parent;
    const uint64_t exclusion = hash_bytes(0, excluded, sizeof *excluded);
    setup->shrinkage = begin_shrinkage(parent, exclusion);
    if (!setup->shrinkage) {
        return fail_no_memory("a communicator");
    }

    setup->id = parent->id;
    setup->id.maker = (struct process){0};
    setup->id.name[0] = hash_bytes(exclusion, parent->id.name, sizeof parent->id.name);
    setup->id.name[1] = hash_bytes(setup->id.name[0], &setup->shrinkage->number, sizeof(uint64_t));
    for (int rank = 0; rank < parent->rank_count; rank++) {
        if (rank == parent->rank) {
            setup->comm->rank = setup->parent_rank_count;
        }
        if (!rank_set_has(excluded, rank)) {
            setup->parent_ranks[setup->parent_rank_count++] = rank;
        }
    }
    setup->comm->rank_count = setup->parent_rank_count;
    return RONDO_OK;
}

void derive_inner(struct setup *setup, uint64_t number) {
    static const char purpose[] = "inner";
    const rondo_comm *parent = setup->parent;
    setup->id = parent->id;
    setup->id.maker = (struct process){0};
    setup->id.name[0] =
        hash_bytes(hash_bytes(0, purpose, sizeof purpose), parent->id.name, sizeof parent->id.name);
    setup->id.name[1] = hash_bytes(setup->id.name[0], &number, sizeof number);
    for (int rank = 0; rank < parent->rank_count; rank++) {
        setup->parent_ranks[rank] = rank;
    }
    setup->comm->rank = parent->rank;
    setup->comm->rank_count = setup->parent_rank_count = parent->rank_count;
}

/* A shrink or a growth of the whole job makes a new job. */
static bool is_subgroup(const struct setup *setup) {
    const rondo_comm *parent = setup->parent;
    if (setup->derive != derive_by_split) {
        return parent->subgroup && setup->derive != derive_by_growth;
    }
    bool differs = parent->subgroup || setup->comm->rank_count != parent->rank_count;
    for (int rank = 0; rank < setup->comm->rank_count; rank++) {
        differs |= setup->parent_ranks[rank] != rank;
    }
    return differs;
}

rondo_status derive_job_ranks(const struct setup *setup) {
    if (!setup->parent || !is_subgroup(setup)) {
        return RONDO_OK;
    }
    rondo_comm *comm = setup->comm;
    const struct subgroup *outer = setup->parent->subgroup;
    struct subgroup *made = malloc(sizeof *made + (size_t)comm->rank_count * sizeof(int));
    if (!made) {
        return fail_no_memory("a communicator");
    }
    const rondo_comm *named = comm->options.is_inner ? setup->parent : comm;
    snprintf(made->name, sizeof made->name, "%s", named->options.name);
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const int parent_rank = setup->parent_ranks[rank];
        made->job_ranks[rank] = outer ? outer->job_ranks[parent_rank] : parent_rank;
    }
    comm->subgroup = made;
    return RONDO_OK;
}

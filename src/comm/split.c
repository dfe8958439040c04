/* Split, grow, shrink and dup: what a child learns from its parent before its ranks meet. */
#include "bootstrap/all_gather.h"
#include "comm/bootstrap_calls/call.h"
#include "comm/setup.h"
#include "util/hash_table.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>

/* What each rank of the parent brings to a split or a growth. */
struct split_info {
    enum purpose purpose;
    int size; /* to grow to; 0 in a split */
    int color;
    int key;
    bool has_id;
    struct unique_id id;
};

static rondo_status check_parent_and_child(const void *context) {
    const struct setup *setup = context;
    const rondo_comm *parent = setup->parent;
    RETURN_IF_FAILED(health_check_not_failed(&setup->comm->health));
    if (atomic_load(&parent->state) == COMM_CLOSED) {
        return fail(RONDO_ERROR_ABORTED, "the parent communicator was aborted");
    }
    if (atomic_load(&parent->children.revocations) != setup->parent_revocations) {
        return fail(RONDO_ERROR_USAGE, "the parent communicator was revoked");
    }
    if (atomic_load(&peers_own_entry(&parent->peers)->mailbox.is_out_of_step)) {
        return fail(RONDO_ERROR_USAGE,
                    "a split or growth of parent has failed, so it can only be shrunk");
    }
    return comm_check(parent, CALL_GET_ERROR); /* it may have been finalized since the call */
}

static struct split_info info_of(const struct setup *setup, int rank) {
    struct split_info info;
    all_gather_read(&setup->parent->peers, rank, &info, sizeof info);
    return info;
}

static rondo_status gather_infos(struct setup *setup) {
    rondo_comm *parent = setup->parent;
    while (atomic_load(&parent->children.serving) != setup->ticket) {
        RETURN_IF_FAILED(check_parent_and_child(setup));
        clock_sleep(SET_UP_POLL_PERIOD);
    }
    RETURN_IF_FAILED(check_parent_and_child(setup));
    struct deadline deadline = comm_deadline(parent, check_parent_and_child, setup);
    deadline.waits_for_failed_ranks = true;
    const struct split_info own = {.purpose = PURPOSE_SPLIT,
                                   .size = setup->comm->rank_count,
                                   .color = setup->color,
                                   .key = setup->key,
                                   .has_id = setup->id.magic != 0,
                                   .id = setup->id};
    RETURN_IF_FAILED(comm_all_gather(parent, &deadline, &own, sizeof own));

    const int size = info_of(setup, 0).size;
    for (int rank = 1; rank < parent->rank_count; rank++) {
        const int theirs = info_of(setup, rank).size;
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

static int compare_places(const void *a, const void *b, void *setup) {
    const int rank_a = *(const int *)a;
    const int rank_b = *(const int *)b;
    const int key_a = info_of(setup, rank_a).key;
    const int key_b = info_of(setup, rank_b).key;
    return key_a == key_b ? rank_a - rank_b : (key_a > key_b) - (key_a < key_b);
}

/* A color takes the id that its first rank brought. */
static void conclude_split(struct setup *setup) {
    int *ranks = setup->comm->parent_ranks;
    int count = 0;
    for (int rank = 0; rank < setup->parent->rank_count; rank++) {
        if (info_of(setup, rank).color == setup->color) {
            ranks[count++] = rank;
        }
    }
    qsort_r(ranks, (size_t)count, sizeof *ranks, compare_places, setup);
    for (int place = 0; place < count; place++) {
        if (ranks[place] == setup->parent->rank) {
            setup->comm->rank = place;
        }
    }
    setup->id = info_of(setup, ranks[0]).id;
    setup->comm->rank_count = setup->parent_rank_count = count;
}

static rondo_status conclude_growth(struct setup *setup) {
    setup->id.magic = 0;
    setup->parent_rank_count = setup->parent->rank_count;
    for (int rank = setup->parent->rank_count - 1; rank >= 0; rank--) {
        const struct split_info info = info_of(setup, rank);
        if (info.has_id) {
            setup->id = info.id;
        }
        setup->comm->parent_ranks[rank] = rank;
    }
    if (setup->id.magic == 0) {
        return fail(RONDO_ERROR_ARGUMENT, "id is NULL on every rank, but one must pass the id "
                                          "that the new ranks were given");
    }
    return RONDO_OK;
}

void child_take_ticket(struct setup *setup) {
    struct children *children = &setup->parent->children;
    setup->parent_revocations = atomic_load(&children->revocations);
    setup->ticket = atomic_fetch_add(&children->next_ticket, 1);
    atomic_fetch_add(&children->in_progress, setup->comm->options.nonblocking);
}

void child_pass_ticket(const struct setup *setup) {
    struct children *children = &setup->parent->children;
    atomic_fetch_add(&children->serving, 1);
    atomic_fetch_sub(&children->in_progress, setup->comm->options.nonblocking);
}

rondo_status child_split_or_grow(struct setup *setup) {
    rondo_status status = gather_infos(setup);
    if (status != RONDO_OK) {
        comm_leave_all_gathers(setup->parent, status);
    } else if (setup->kind == SETUP_SPLIT) {
        conclude_split(setup);
    } else {
        status = conclude_growth(setup);
    }
    child_pass_ticket(setup);
    return status;
}

/* The ranks that stay derive the same id from the parent's, so they need not talk first. */
static void inherit(struct setup *setup, const struct rank_set *excluded, uint64_t purpose,
                    uint64_t number) {
    const rondo_comm *parent = setup->parent;
    setup->id = parent->id;
    setup->id.maker = (struct process){0};
    setup->id.name[0] = hash_bytes(purpose, parent->id.name, sizeof parent->id.name);
    setup->id.name[1] = hash_bytes(setup->id.name[0], &number, sizeof number);
    for (int rank = 0; rank < parent->rank_count; rank++) {
        if (rank == parent->rank) {
            setup->comm->rank = setup->parent_rank_count;
        }
        if (!rank_set_has(excluded, rank)) {
            setup->comm->parent_ranks[setup->parent_rank_count++] = rank;
        }
    }
    setup->comm->rank_count = setup->parent_rank_count;
}

static struct shrink_record *record_shrink(struct children *children, uint64_t exclusion) {
    uint64_t count = 0;
    struct shrink_record *shrink;
    TAILQ_FOREACH(shrink, &children->shrinks, link) {
        if (shrink->exclusion == exclusion && atomic_exchange(&shrink->has_failed, false)) {
            return shrink;
        }
        count += shrink->exclusion == exclusion;
    }
    shrink = calloc(1, sizeof *shrink);
    if (shrink) {
        shrink->exclusion = exclusion;
        shrink->number = count;
        TAILQ_INSERT_TAIL(&children->shrinks, shrink, link);
    }
    return shrink;
}

/* Survivors meet if they exclude the same ranks, and have done so equally often before. */
rondo_status child_shrink(struct setup *setup, const struct rank_set *excluded) {
    const uint64_t exclusion = hash_bytes(0, excluded, sizeof *excluded);
    setup->shrink = record_shrink(&setup->parent->children, exclusion);
    if (!setup->shrink) {
        return fail_no_memory("a communicator");
    }
    inherit(setup, excluded, exclusion, setup->shrink->number);
    return RONDO_OK;
}

void child_dup(struct setup *setup, uint64_t number) {
    static const char purpose[] = "dup";
    static const struct rank_set nobody;
    inherit(setup, &nobody, hash_bytes(0, purpose, sizeof purpose), number);
}

/* A shrink or a growth of the whole job makes a new job. */
static bool is_subgroup(const struct setup *setup) {
    const rondo_comm *parent = setup->parent;
    if (setup->kind != SETUP_SPLIT) {
        return parent->subgroup && setup->kind != SETUP_GROW;
    }
    bool differs = parent->subgroup || setup->comm->rank_count != parent->rank_count;
    for (int rank = 0; rank < setup->comm->rank_count; rank++) {
        differs |= setup->comm->parent_ranks[rank] != rank;
    }
    return differs;
}

static rondo_status make_subgroup(rondo_comm *comm, const char *name) {
    comm->subgroup = malloc(sizeof *comm->subgroup + (size_t)comm->rank_count * sizeof(int));
    if (!comm->subgroup) {
        return fail_no_memory("a communicator");
    }
    snprintf(comm->subgroup->name, sizeof comm->subgroup->name, "%s", name);
    return RONDO_OK;
}

rondo_status child_find_job_ranks(const struct setup *setup) {
    if (!setup->parent || !is_subgroup(setup)) {
        return RONDO_OK;
    }
    rondo_comm *comm = setup->comm;
    const struct subgroup *outer = setup->parent->subgroup;
    const rondo_comm *named = comm->options.is_inner ? setup->parent : comm;
    RETURN_IF_FAILED(make_subgroup(comm, named->options.name));
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const int parent_rank = comm->parent_ranks[rank];
        comm->subgroup->job_ranks[rank] = outer ? outer->job_ranks[parent_rank] : parent_rank;
    }
    return RONDO_OK;
}

rondo_status comm_take_job_ranks(rondo_comm *comm, const rondo_comm_config *config) {
    if (!config || config->size <= offsetof(rondo_comm_config, job_ranks) || !config->job_ranks) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(make_subgroup(comm, comm->options.name));
    for (int rank = 0; rank < comm->rank_count; rank++) {
        if (config->job_ranks[rank] < 0) {
            return fail(RONDO_ERROR_ARGUMENT, "config->job_ranks[%d] is %d, but must be 0 or more",
                        rank, config->job_ranks[rank]);
        }
        comm->subgroup->job_ranks[rank] = config->job_ranks[rank];
    }
    return RONDO_OK;
}

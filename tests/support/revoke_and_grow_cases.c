#include "support/elasticity.h"
#include "support/process.h"

#include <signal.h>
#include <stdatomic.h>

enum {
    COUNT = 1000
};

static enum memory memory_under_test;

static void run(struct job job) {
    rondo_unique_id spare_id;
    CHECK_OK(rondo_unique_id_create(&spare_id));
    job.memory = memory_under_test;
    job.argument = &spare_id;
    run_job(&job);
}

/* The last rank is new. Only `inviter` passes the id, which the others must learn from it. */
static rondo_comm *grown(const struct rank *rank, rondo_comm *parent, const rondo_unique_id *id,
                         int inviter) {
    rondo_comm *child;
    if (parent) {
        CHECK_OK(
            rondo_comm_grow(parent, rank->rank == inviter ? id : NULL, rank->size, &child, NULL));
    } else {
        CHECK_OK(rondo_comm_create(&child, id, rank->size - 1, rank->size, rank->device, NULL));
    }
    return child;
}

static void join_the_first(struct rank *rank, int size) {
    if (rank->rank < size) {
        CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, size, rank->device, NULL));
    }
}

static atomic_bool revocation_began;

static void *revoke_soon(void *comm) {
    sleep_milliseconds(200);
    atomic_store(&revocation_began, true);
    CHECK_OK(rondo_comm_revoke(comm));
    return NULL;
}

static void wait_until_revoked(struct rank *rank) {
    pthread_t revoker;
    CHECK(pthread_create(&revoker, NULL, revoke_soon, rank->comm) == 0);
    const rondo_status status = issue_sum(rank, rank->comm, COUNT);
    if (rank->device == RONDO_DEVICE_HOST) {
        CHECK_FAILS(status, RONDO_ERROR_USAGE, "revoked");
    }
    rank_synchronize(rank);
    CHECK(atomic_load(&revocation_began));
    pthread_join(revoker, NULL);
}

static void revoke_and_carry_on(struct rank *rank) {
    join_the_first(rank, 2);
    rondo_comm *comm = rank->comm;
    if (comm) {
        check_member(rank, comm, rank->rank, 2);
    }
    rank_barrier(rank);
    if (rank->rank == 0) {
        wait_until_revoked(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        /* Rank 0's part of this sum may have been sent to another host, or to an inbox. */
        if (hosts_are_spread() || rank->device != RONDO_DEVICE_HOST) {
            issue_sum(rank, comm, COUNT);
        }
        check_sum_fails(rank, COUNT, RONDO_ERROR_PEER, "revoked the communicator");
        CHECK_CONTAINS(rondo_last_error(), "rank 0 (");
    }
    if (comm) {
        CHECK_OK(rondo_comm_revoke(comm));
        CHECK_OK(rondo_comm_error(comm));
        CHECK_FAILS(issue_sum(rank, comm, COUNT), RONDO_ERROR_USAGE, "revoked");
        CHECK_FAILS(rondo_send(comm, rank->workspace.base, 1, RONDO_INT8, 0, rank->stream),
                    RONDO_ERROR_USAGE, "revoked");
        CHECK_FAILS(rondo_comm_finalize(comm), RONDO_ERROR_ARGUMENT, "revoked");

        rondo_comm *child;
        CHECK_OK(rondo_comm_split(comm, 0, -rank->rank, &child, NULL));
        check_member_and_destroy(rank, child, 1 - rank->rank, 2);
        CHECK_OK(rondo_comm_shrink(comm, (const int[]){1 - rank->rank}, 1, 0, &child, NULL));
        check_member_and_destroy(rank, child, 0, 1);
    }
    check_member_and_destroy(rank, grown(rank, comm, rank->argument, 0), rank->rank, 3);
}

static void a_revoke_ends_a_wait_and_leaves_a_parent(void) {
    run((struct job){.size = 3, .without_comm = true, .body = revoke_and_carry_on});
}

static void grow_by_one(struct rank *rank) {
    join_the_first(rank, 2);
    check_member_and_destroy(rank, grown(rank, rank->comm, rank->argument, 1), rank->rank, 3);
    if (rank->comm) {
        check_member(rank, rank->comm, rank->rank, 2);
    }
}

static void a_grown_parent_stays_usable(void) {
    run((struct job){.size = 3, .without_comm = true, .body = grow_by_one});
}

static void replace_rank_zero(struct rank *rank) {
    join_the_first(rank, 3);
    rank_barrier(rank);
    if (rank->rank == 0) {
        raise(SIGKILL);
    }
    rondo_comm *shrunk = NULL;
    if (rank->comm) {
        check_sum_fails(rank, COUNT, RONDO_ERROR_PEER, "rank 0 (");
        CHECK_FAILS(rondo_comm_grow(rank->comm, rank->argument, 4, &shrunk, NULL), RONDO_ERROR_PEER,
                    "rank 0 (");
        CHECK_OK(rondo_comm_shrink(rank->comm, (const int[]){0}, 1, 0, &shrunk, NULL));
    }
    rank->rank--;
    rank->size--;
    rondo_comm *whole = grown(rank, shrunk, rank->argument, 0);
    CHECK_OK(rondo_comm_destroy(shrunk));
    check_member_and_destroy(rank, whole, rank->rank, 3);
}

static void a_spare_replaces_a_dead_rank(void) {
    run((struct job){.size = 4, .without_comm = true, .body = replace_rank_zero, .dying_ranks = 1});
}

static void grow_badly(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    const rondo_unique_id *id = rank->argument;
    rondo_comm *child;
    const rondo_status bad = RONDO_ERROR_ARGUMENT;
    CHECK_OK(rondo_comm_revoke(NULL));
    CHECK_FAILS(rondo_comm_grow(NULL, id, 3, &child, NULL), bad, "parent is NULL");
    CHECK_FAILS(rondo_comm_grow(comm, id, 3, NULL, NULL), bad, "child is NULL");
    CHECK_FAILS(rondo_comm_grow(comm, id, 2, &child, NULL), bad, "must exceed the parent's 2");
    CHECK_FAILS(rondo_comm_grow(comm, id, 1 << 30, &child, NULL), bad, "must be from 1 to");
    CHECK_FAILS(rondo_comm_grow(comm, &(rondo_unique_id){0}, 3, &child, NULL), bad, "unique id");
    CHECK_FAILS(rondo_comm_grow(comm, NULL, 3, &child, NULL), bad, "NULL on every rank");
    check_member(rank, comm, rank->rank, 2);
    rank_barrier(rank);
    CHECK_FAILS(rondo_comm_grow(comm, id, 3 + rank->rank, &child, NULL), RONDO_ERROR_MISMATCH,
                "to 4 ranks, but rank 0 to 3");
    CHECK(child == NULL);
}

static void bad_arguments_to_grow(void) {
    run((struct job){.size = 2, .body = grow_badly});
}

/* Rank 1 leaves, and comes back as a new rank. */
static void shrink_and_grow(struct rank *rank) {
    rondo_unique_id id = {0};
    char *shared = rank->workspace.base;
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&id));
    }
    workspace_copy(&rank->workspace, shared, &id, sizeof id);
    CHECK_OK(rondo_broadcast(rank->comm, shared, shared, sizeof id, RONDO_UINT8, 0, rank->stream));
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, &id, shared, sizeof id);
    rank_barrier(rank);

    rondo_comm *alone = NULL;
    if (rank->rank == 0) {
        CHECK_OK(
            rondo_comm_shrink(rank->comm, (const int[]){1}, 1, RONDO_SHRINK_REVOKE, &alone, NULL));
    }
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = grown(rank, alone, &id, 0);
    CHECK_OK(rondo_comm_destroy(alone));
    check_member(rank, rank->comm, rank->rank, 2);
}

static void shrink_and_grow_often(struct rank *rank) {
    const bool on_host = rank->device == RONDO_DEVICE_HOST;
    for (int turn = 0; turn < (on_host ? 20 : 2); turn++) { /* the C library's caches fill */
        shrink_and_grow(rank);
    }
    const int descriptors = count_descriptors();
    const int mappings = find_mappings("memfd:").count;
    const size_t heap = heap_bytes();
    for (int turn = 0; turn < (on_host ? 500 : 6); turn++) {
        shrink_and_grow(rank);
    }
    /* A GPU's resources are given back in the background, and its driver keeps a heap of its own.
     */
    CHECK_EVENTUALLY(count_descriptors() <= descriptors);
    CHECK_EVENTUALLY(find_mappings("memfd:").count <= mappings);
    if (on_host) {
        /* The smallest block, lost each time, would make 16,000 bytes. */
        CHECK_THAT(heap_bytes() < heap + 8000, "the heap grew by %zu bytes", heap_bytes() - heap);
        CHECK_EVENTUALLY(count_library_threads() == 1);
    }
}

static void shrinking_and_growing_leak_nothing(void) {
    if (hosts_are_spread()) {
        test_skip("a live communicator's connections vary; tests/network counts between them");
    }
    run((struct job){.size = 2, .body = shrink_and_grow_often});
}

int run_revoke_and_grow_cases(enum memory memory, int argc, char **argv) {
    const struct test_case cases[] = {
        CASE_ON_CLOCK_IF(!memory_is_for_gpu(memory), a_revoke_ends_a_wait_and_leaves_a_parent),
        CASE(a_grown_parent_stays_usable),
        CASE(a_spare_replaces_a_dead_rank),
        CASE(bad_arguments_to_grow),
        CASE(shrinking_and_growing_leak_nothing),
    };
    memory_under_test = memory;
    return RUN_CASES(cases, argc, argv);
}

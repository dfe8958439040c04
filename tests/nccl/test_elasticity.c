/* Shrink, revoke and grow, by NCCL's rules. */
#include "world.h"

#include <signal.h>

static void check_place(ncclComm_t comm, int rank, int size) {
    int actual;
    CHECK_SUCCESS(ncclCommUserRank(comm, &actual));
    CHECK_EQUAL(actual, rank);
    CHECK_EQUAL(sum_over(comm, rank + 1), size * (size + 1) / 2);
}

static ncclResult_t try_sum(ncclComm_t comm) {
    int value = 0;
    return ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL);
}

/* These are PyTorch's calls, in its order. */
static void lose_rank_zero(struct rank *rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    CHECK_SUCCESS(ncclCommInitRank(&comm, 3, *(const ncclUniqueId *)rank->argument, rank->rank));
    rank_barrier(rank);
    if (rank->rank == 0) {
        raise(SIGKILL);
    }
    CHECK_REFUSED(try_sum(comm), ncclRemoteError, "rank 0 (");
    ncclComm_t child;
    CHECK_SUCCESS(
        awaited(ncclCommShrink(comm, (int[]){0}, 1, &child, &config, NCCL_SHRINK_ABORT), &comm));
    check_place(child, rank->rank - 1, 2);
    CHECK_SUCCESS(ncclCommFinalize(comm));
    CHECK_SUCCESS(ncclCommDestroy(comm));
    CHECK_SUCCESS(ncclCommDestroy(child));
}

static void shrink_after_a_death(void) {
    const ncclUniqueId id = new_id();
    run_job(&(struct job){.size = 3,
                          .body = lose_rank_zero,
                          .argument = &id,
                          .without_comm = true,
                          .dying_ranks = 1});
}

static void leave_and_come_back(ncclComm_t comm, int rank) {
    ncclComm_t shrunk = NULL;
    ncclUniqueId id = {0};
    if (rank != 1) {
        CHECK_SUCCESS(ncclCommShrink(comm, (int[]){1}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
        check_place(shrunk, rank / 2, 2);
    }
    if (rank == 0) {
        CHECK_SUCCESS(ncclCommGetUniqueId(shrunk, &id));
    }
    CHECK_SUCCESS(ncclBcast(&id, sizeof id, ncclChar, 0, comm, NULL));
    ncclComm_t grown;
    CHECK_SUCCESS(ncclCommGrow(shrunk, 3, rank == 2 ? NULL : &id, shrunk ? -1 : 2, &grown, NULL));
    check_place(grown, shrunk ? rank / 2 : 2, 3);
    CHECK_SUCCESS(ncclCommDestroy(grown));
    CHECK_SUCCESS(ncclCommDestroy(shrunk));
}

static void shrink_then_grow(void) {
    in_world(3, leave_and_come_back);
}

static void revoke_and_split(ncclComm_t comm, int rank) {
    if (rank == 1) {
        CHECK_REFUSED(try_sum(comm), ncclRemoteError, "revoked");
    }
    CHECK_SUCCESS(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    CHECK_SUCCESS(state_of(comm));
    CHECK_REFUSED(try_sum(comm), ncclInvalidUsage, "revoked");
    CHECK_REFUSED(ncclCommFinalize(comm), ncclInvalidArgument, "revoked");
    ncclComm_t child;
    CHECK_SUCCESS(ncclCommSplit(comm, 0, 0, &child, NULL));
    check_place(child, rank, 2);
    CHECK_SUCCESS(ncclCommDestroy(child));
}

static void revoke_then_split(void) {
    in_world(2, revoke_and_split);
}

static void bad_arguments(void) {
    ncclComm_t comm = comm_of_one();
    ncclComm_t child;
    ncclUniqueId id = new_id();
    const ncclResult_t bad = ncclInvalidArgument;
    CHECK_REFUSED(ncclCommShrink(comm, NULL, 0, &child, NULL, 0), bad, "no ranks");
    CHECK_REFUSED(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, 0), bad, "not this rank");
    CHECK_REFUSED(ncclCommRevoke(comm, 1), bad, "flags is 1");
    CHECK_SUCCESS(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    CHECK_REFUSED(ncclCommGetUniqueId(NULL, &id), bad, "comm is NULL");
    CHECK_REFUSED(ncclCommGetUniqueId(comm, NULL), bad, "id is NULL");
    CHECK_REFUSED(ncclCommGrow(comm, 2, &id, -1, NULL, NULL), bad, "child is NULL");
    CHECK_REFUSED(ncclCommGrow(comm, 2, &id, 0, &child, NULL), bad, "must pass -1");
    CHECK_REFUSED(ncclCommGrow(comm, 1, &id, -1, &child, NULL), bad, "must exceed");
    CHECK_REFUSED(ncclCommGrow(NULL, 2, NULL, 1, &child, NULL), bad, "id is NULL");
    CHECK_REFUSED(ncclCommGrow(NULL, 2, &id, -1, &child, NULL), bad, "rank is -1");
    check_place(comm, 0, 1);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(shrink_after_a_death),
        CASE(shrink_then_grow),
        CASE(revoke_then_split),
        CASE(bad_arguments),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}

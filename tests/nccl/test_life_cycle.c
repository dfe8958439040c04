/* Each way to make and end a communicator, in the order that NCCL's clients use. */
#include "world.h"

#include <string.h>

enum {
    SIZE = 4
};

static void check_identity(ncclComm_t comm, int rank, int size) {
    int value = INT_MIN;
    CHECK_SUCCESS(ncclCommUserRank(comm, &value));
    CHECK_EQUAL(value, rank);
    CHECK_SUCCESS(ncclCommCount(comm, &value));
    CHECK_EQUAL(value, size);
    CHECK_SUCCESS(ncclCommCuDevice(comm, &value));
    CHECK_EQUAL(value, -1);
}

/* This one thread drives every rank. */
static void use_and_destroy(ncclComm_t comms[SIZE]) {
    int values[SIZE];
    CHECK_SUCCESS(ncclGroupStart());
    for (int rank = 0; rank < SIZE; rank++) {
        int *value = &values[rank];
        *value = 1 << rank;
        CHECK_SUCCESS(ncclAllReduce(value, value, 1, ncclInt, ncclSum, comms[rank], NULL));
    }
    CHECK_SUCCESS(ncclGroupEnd());
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_EQUAL(values[rank], (1 << SIZE) - 1);
        check_identity(comms[rank], rank, SIZE);
        CHECK_SUCCESS(awaited(ncclCommFinalize(comms[rank]), &comms[rank]));
        CHECK_SUCCESS(ncclCommDestroy(comms[rank]));
    }
}

static void init_scalable(struct rank *rank) {
    ncclComm_t comm = NULL;
    ncclUniqueId *ids = (ncclUniqueId *)rank->argument;
    CHECK_SUCCESS(ncclCommInitRankScalable(&comm, SIZE, rank->rank, 2, ids, NULL));
    check_identity(comm, rank->rank, SIZE);
    CHECK_EQUAL(sum_over(comm, 1 << rank->rank), (1 << SIZE) - 1);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

static void scalable_init_among_threads_and_processes(void) {
    ncclUniqueId ids[] = {new_id(), new_id()};
    run_job(&(struct job){.size = SIZE,
                          .body = init_scalable,
                          .argument = ids,
                          .threads_per_process = 2,
                          .without_comm = true});
    ncclComm_t comm = NULL;
    CHECK_REFUSED(ncclCommInitRankScalable(&comm, 2, 0, 0, ids, NULL), ncclInvalidArgument, "nids");
    CHECK_REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 2, ids, NULL), ncclInvalidArgument, "nids");
    CHECK_REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), ncclInvalidArgument, "ids");
}

static void one_thread_makes_all_ranks_in_a_group(void) {
    const ncclUniqueId id = new_id();
    ncclComm_t comms[SIZE];
    CHECK_SUCCESS(ncclGroupStart());
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_SUCCESS(ncclCommInitRank(&comms[rank], SIZE, id, rank));
    }
    CHECK_SUCCESS(ncclGroupEnd());
    use_and_destroy(comms);
}

static void init_without_blocking(ncclComm_t comms[SIZE]) {
    const ncclUniqueId id = new_id();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (int rank = 0; rank < SIZE; rank++) {
        const ncclResult_t result = ncclCommInitRankConfig(&comms[rank], SIZE, id, rank, &config);
        CHECK(result == ncclInProgress || (result == ncclSuccess && rank == SIZE - 1));
    }
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK_SUCCESS(awaited(ncclInProgress, &comms[rank]));
    }
}

static void one_thread_makes_all_ranks_without_blocking(void) {
    ncclComm_t comms[SIZE];
    init_without_blocking(comms);
    use_and_destroy(comms);
}

/* One thread splits every rank in turn, which ends only if no call blocks. */
static void a_split_inherits_non_blocking(void) {
    ncclComm_t parents[SIZE];
    init_without_blocking(parents);
    ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
    ncclConfig_t *configs[] = {NULL, &unset};
    for (size_t i = 0; i < LENGTH(configs); i++) {
        ncclComm_t children[SIZE];
        for (int rank = 0; rank < SIZE; rank++) {
            const ncclResult_t result =
                ncclCommSplit(parents[rank], 0, rank, &children[rank], configs[i]);
            CHECK(result == ncclInProgress || result == ncclSuccess);
        }
        for (int rank = 0; rank < SIZE; rank++) {
            CHECK_SUCCESS(awaited(ncclInProgress, &parents[rank]));
            CHECK_SUCCESS(awaited(ncclInProgress, &children[rank]));
        }
        use_and_destroy(children);
    }
    use_and_destroy(parents);
}

static void split_five(ncclComm_t comm, int rank) {
    static const int colors[] = {7, 0, 7, NCCL_SPLIT_NOCOLOR, 7};
    static const int keys[] = {5, 0, -1, 0, 5};
    static const int child_ranks[] = {1, 0, 0, -1, 2};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    ncclComm_t child = comm;
    CHECK_SUCCESS(ncclCommSplit(comm, colors[rank], keys[rank], &child, &config));
    if (colors[rank] == NCCL_SPLIT_NOCOLOR) {
        CHECK(child == NULL);
    } else {
        check_identity(child, child_ranks[rank], rank == 1 ? 1 : 3);
        CHECK_EQUAL(sum_over(child, 1 << rank), rank == 1 ? 0x02 : 0x15);
    }
    CHECK_SUCCESS(ncclCommDestroy(child));
    CHECK_EQUAL(sum_over(comm, 1), 5);
}

static void split_orders_by_key_then_rank(void) {
    in_world(5, split_five);
}

/* PyTorch does this when a rank sends to itself. */
static void one_rank_needs_no_id(void) {
    ncclUniqueId id;
    memset(&id, 0xa5, sizeof id);
    ncclComm_t comm = NULL;
    CHECK_SUCCESS(ncclCommInitRank(&comm, 1, id, 0));
    check_identity(comm, 0, 1);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

static void ending_null_succeeds(void) {
    CHECK_SUCCESS(ncclCommFinalize(NULL));
    CHECK_SUCCESS(ncclCommDestroy(NULL));
    CHECK_SUCCESS(ncclCommAbort(NULL));
}

static void register_and_use(ncclComm_t comm, int rank) {
    const size_t count = 1 << 18;
    const size_t bytes = count * sizeof(int);
    int *buffer = NULL;
    CHECK_SUCCESS(ncclMemAlloc((void **)&buffer, bytes));
    void *handle = buffer;
    ncclWindow_t window = (ncclWindow_t)buffer;
    CHECK_SUCCESS(ncclGroupStart());
    CHECK_SUCCESS(ncclCommRegister(comm, buffer, bytes, &handle));
    CHECK_SUCCESS(ncclCommWindowRegister(comm, buffer, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK_SUCCESS(ncclGroupEnd());
    void *user_pointer = NULL;
    CHECK_SUCCESS(ncclWinGetUserPtr(comm, window, &user_pointer));
    CHECK(!handle && window && user_pointer == buffer);

    for (size_t i = 0; i < count; i++) {
        buffer[i] = (int)i * (rank + 1);
    }
    CHECK_SUCCESS(ncclAllReduce(buffer, buffer, count, ncclInt, ncclSum, comm, NULL));
    for (size_t i = 0; i < count; i++) {
        CHECK_EQUAL(buffer[i], 3 * i);
    }

    /* PyTorch deregisters after it finalizes. */
    CHECK_SUCCESS(ncclCommFinalize(comm));
    CHECK_SUCCESS(ncclCommDeregister(comm, handle));
    CHECK_SUCCESS(ncclCommWindowDeregister(comm, window));
    CHECK_SUCCESS(ncclMemFree(buffer));
}

static void allocated_and_registered_memory(void) {
    in_world(2, register_and_use);
    void *memory = &memory;
    CHECK_SUCCESS(ncclMemAlloc(&memory, 0));
    CHECK(memory == NULL);
    CHECK_SUCCESS(ncclMemFree(memory));
}

static void a_communicator_works_after_a_suspension(void) {
    ncclComm_t comm = comm_of_one();
    uint64_t value;
    for (int flags = 0; flags <= NCCL_SUSPEND_MEM; flags++) {
        CHECK_SUCCESS(ncclCommSuspend(comm, flags));
        CHECK_SUCCESS(ncclCommMemStats(comm, ncclStatGpuMemSuspended, &value));
        CHECK_EQUAL(value, flags);
    }
    CHECK_REFUSED(ncclCommMemStats(comm, (ncclCommMemStat_t)4, &value), ncclInvalidArgument,
                  "stat");
    CHECK_SUCCESS(ncclCommResume(comm));
    CHECK_RESULT(ncclCommResume(comm), ncclInvalidUsage);
    CHECK_EQUAL(sum_over(comm, 7), 7);
    CHECK_SUCCESS(ncclCommDestroy(comm));
    CHECK_RESULT(ncclCommSuspend(NULL, NCCL_SUSPEND_MEM), ncclInvalidArgument);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(scalable_init_among_threads_and_processes),
        CASE(one_thread_makes_all_ranks_in_a_group),
        CASE(one_thread_makes_all_ranks_without_blocking),
        CASE(a_split_inherits_non_blocking),
        CASE(split_orders_by_key_then_rank),
        CASE(one_rank_needs_no_id),
        CASE(ending_null_succeeds),
        CASE(allocated_and_registered_memory),
        CASE(a_communicator_works_after_a_suspension),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}

/* Each data call once, to show that its arguments arrive in the right places. */
#include "support/reference.h"
#include "world.h"

#include <string.h>

enum {
    SIZE = 3,
    ROOT = 2,
    COUNT = 37
};

/* The same in every process: inputs[r][b] is block b of rank r's input. */
static double inputs[SIZE][SIZE][COUNT];
static double output[SIZE][COUNT];

/* NULL for the plain calls. */
static const ncclCollConfig_t *config;

#define CALL(name, ...)                                                                            \
    (memset(output, 0, sizeof output),                                                             \
     CHECK_SUCCESS(config ? name##Config(__VA_ARGS__, NULL, config) : name(__VA_ARGS__, NULL)))

static void fill_inputs(rondo_type type) {
    for (int rank = 0; rank < SIZE; rank++) {
        for (int block = 0; block < SIZE; block++) {
            const int seed = rank * SIZE + block;
            reference_fill(inputs[rank][block], COUNT, type, (uint64_t)seed);
        }
    }
}

static void check_reduced(int block, rondo_type type, int op, const void *scalars) {
    const void *sources[SIZE] = {inputs[0][block], inputs[1][block], inputs[2][block]};
    double expected[COUNT];
    reference_reduce(expected, sources, SIZE, COUNT, type, op, scalars);
    CHECK_EQUAL(reference_first_difference(output, expected, COUNT, type), COUNT);
}

static void check_block(int block, const double *expected) {
    CHECK_EQUAL(reference_first_difference(output[block], expected, COUNT, RONDO_UINT64), COUNT);
}

static void reduce_each_way(ncclComm_t comm, int rank) {
    CALL(ncclAllReduce, inputs[rank], output, COUNT, ncclDouble, ncclProd, comm);
    check_reduced(0, RONDO_FLOAT64, RONDO_PROD, NULL);
    CALL(ncclReduceScatter, inputs[rank], output, COUNT, ncclDouble, ncclMin, comm);
    check_reduced(rank, RONDO_FLOAT64, RONDO_MIN, NULL);
    CALL(ncclReduce, inputs[rank], rank == ROOT ? output : NULL, COUNT, ncclDouble, ncclAvg, ROOT,
         comm);
    if (rank == ROOT) {
        check_reduced(0, RONDO_FLOAT64, RONDO_AVG, NULL);
    }
}

static void move_each_way(ncclComm_t comm, int rank) {
    CALL(ncclAllGather, inputs[rank], output, COUNT, ncclDouble, comm);
    for (int peer = 0; peer < SIZE; peer++) {
        check_block(peer, inputs[peer][0]);
    }
    CALL(ncclAlltoAll, inputs[rank], output, COUNT, ncclDouble, comm);
    for (int peer = 0; peer < SIZE; peer++) {
        check_block(peer, inputs[peer][rank]);
    }
    CALL(ncclGather, inputs[rank], rank == ROOT ? output : NULL, COUNT, ncclDouble, ROOT, comm);
    for (int peer = 0; peer < SIZE && rank == ROOT; peer++) {
        check_block(peer, inputs[peer][0]);
    }
    const void *input_on_root = rank == ROOT ? inputs[rank] : NULL;
    CALL(ncclScatter, input_on_root, output, COUNT, ncclDouble, ROOT, comm);
    check_block(0, inputs[ROOT][rank]);
    CALL(ncclBroadcast, input_on_root, output, COUNT, ncclDouble, ROOT, comm);
    check_block(0, inputs[ROOT][0]);
}

static void call_each_collective(ncclComm_t comm, int rank) {
    fill_inputs(RONDO_FLOAT64);
    reduce_each_way(comm, rank);
    move_each_way(comm, rank);
}

static void collectives(void) {
    in_world(SIZE, call_each_collective);
}

static void collectives_with_a_config(void) {
    static ncclConfigExt_t other_vendor = {.key = {.vendorId = 99, .optionId = 1}};
    static ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
    options.ext = &other_vendor;
    options.maxCTAs = 2;
    config = &options;
    in_world(SIZE, call_each_collective);
}

static void bcast_and_pass_on(ncclComm_t comm, int rank) {
    fill_inputs(RONDO_FLOAT64);
    memcpy(output, inputs[rank], sizeof output);
    CHECK_SUCCESS(ncclBcast(output, COUNT, ncclDouble, ROOT, comm, NULL));
    check_block(0, inputs[ROOT][0]);

    const int before = (rank + SIZE - 1) % SIZE;
    CHECK_SUCCESS(ncclGroupStart());
    CHECK_SUCCESS(ncclRecv(output, COUNT, ncclDouble, before, comm, NULL));
    CHECK_SUCCESS(ncclSend(inputs[rank], COUNT, ncclDouble, (rank + 1) % SIZE, comm, NULL));
    CHECK_SUCCESS(ncclGroupEnd());
    check_block(0, inputs[before][0]);
}

static void bcast_send_and_recv(void) {
    in_world(SIZE, bcast_and_pass_on);
}

static void premultiply(ncclComm_t comm, int rank) {
    static const float scalars[SIZE] = {0.3F, -2, 1.5F};
    fill_inputs(RONDO_FLOAT32);
    for (int residence = ncclScalarDevice; residence <= ncclScalarHostImmediate; residence++) {
        /* The scalar is right only at the moment when it should be read. */
        const bool immediate = residence == ncclScalarHostImmediate;
        float scalar = immediate ? scalars[rank] : 0;
        ncclRedOp_t op = ncclSum;
        CHECK_SUCCESS(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat, residence, comm));
        CHECK(op >= ncclNumOps);
        scalar = immediate ? 0 : scalars[rank];

        CHECK_SUCCESS(ncclGroupStart());
        CALL(ncclAllReduce, inputs[rank], output, COUNT, ncclFloat, op, comm);
        CHECK_SUCCESS(ncclRedOpDestroy(op, comm));
        CHECK_SUCCESS(ncclGroupEnd());
        check_reduced(0, RONDO_FLOAT32, REFERENCE_PREMUL_SUM, scalars);
    }
}

static void premul_sum_with_each_residence(void) {
    in_world(SIZE, premultiply);
}

static float simulate(ncclComm_t comm, int *values, size_t count) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    CHECK_SUCCESS(ncclGroupStart());
    CHECK_SUCCESS(ncclAllReduce(values, values, count, ncclInt, ncclSum, comm, NULL));
    CHECK_SUCCESS(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static void simulate_groups(ncclComm_t comm, int rank) {
    static int values[1 << 20];
    values[0] = 1;
    if (rank == 0) {
        const float small = simulate(comm, values, 1);
        CHECK(small > 0 && simulate(comm, values, LENGTH(values)) > small);
        CHECK_EQUAL(values[0], 1);
    }
    CHECK_SUCCESS(ncclGroupStart());
    CHECK_REFUSED(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "INITIALIZER");
    CHECK_EQUAL(sum_over(comm, 1), SIZE);
}

static void a_simulated_group_is_estimated_and_not_run(void) {
    in_world(SIZE, simulate_groups);
}

/* Each rank sends every rank two bare signals, and then a block with another signal. */
static void put_to_each(ncclComm_t comm, int rank) {
    ncclWindow_t window;
    ncclWaitSignalDesc_t waits[SIZE][2];
    fill_inputs(RONDO_FLOAT64);
    CHECK_SUCCESS(ncclCommWindowRegister(comm, output, sizeof output, &window, 0));
    for (int peer = 0; peer < SIZE; peer++) {
        CHECK_SUCCESS(ncclSignal(peer, 1, 0, 0, comm, NULL));
        CHECK_SUCCESS(ncclSignal(peer, 1, 0, 0, comm, NULL));
        CHECK_SUCCESS(ncclPutSignal(inputs[rank][peer], COUNT, ncclDouble, peer, window,
                                    (size_t)rank * sizeof output[0], 15, 3, 0, comm, NULL));
        waits[peer][0] = (ncclWaitSignalDesc_t){.opCnt = 2, .peer = peer, .sigIdx = 1};
        waits[peer][1] = (ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer, .sigIdx = 15, .ctx = 3};
    }
    CHECK_SUCCESS(ncclWaitSignal(2 * SIZE, waits[0], comm, NULL));
    for (int peer = 0; peer < SIZE; peer++) {
        check_block(peer, inputs[peer][rank]);
    }
    const ncclResult_t bad = ncclInvalidArgument;
    CHECK_REFUSED(ncclSignal(0, 16, 0, 0, comm, NULL), bad, "sigIdx is 16");
    CHECK_REFUSED(ncclSignal(0, 0, 4, 0, comm, NULL), bad, "ctx is 4");
    CHECK_REFUSED(ncclSignal(0, 0, 0, 1, comm, NULL), bad, "flags is 1");
    CHECK_REFUSED(ncclWaitSignal(0, waits[0], comm, NULL), bad, "nDesc is 0");
    CHECK_REFUSED(ncclPutSignal(inputs, 1, ncclInt8, 0, window, sizeof output, 0, 0, 0, comm, NULL),
                  bad, "do not fit the window");
    CHECK_SUCCESS(ncclCommWindowDeregister(comm, window));
}

static void puts_and_signals(void) {
    in_world(SIZE, put_to_each);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(collectives),
        CASE(collectives_with_a_config),
        CASE(bcast_send_and_recv),
        CASE(puts_and_signals),
        CASE(premul_sum_with_each_residence),
        CASE(a_simulated_group_is_estimated_and_not_run),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}

/* Every operation, and the bit contract, with 64 ranks on 16 hosts. */
#include "support/expect.h"
#include "support/process.h"
#include "support/scale.h"
#include "support/scenarios.h"

#include <stdlib.h>

enum {
    ROOT = 37
};

static void try_kinds(struct rank *rank, rondo_type type, size_t count) {
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trial_run(rank, (struct trial_shape){.kind = kind,
                                             .type = type,
                                             .count = count,
                                             .root = ROOT,
                                             .in_place = rank->rank % 3 == 0,
                                             .misalignment = (size_t)rank->rank % 2,
                                             .seed = count});
    }
}

static void try_a_request(struct rank *rank) {
    struct trial trials[TRIAL_KIND_COUNT];
    CHECK_OK(rondo_group_start());
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trials[kind] = trial_prepare(
            rank, (struct trial_shape){.kind = kind, .type = RONDO_FLOAT32, .count = 5, .root = 9});
        CHECK_OK(trial_issue(&trials[kind], NULL));
    }
    rondo_request *request;
    CHECK_OK(rondo_group_end_async(&request));
    CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    rondo_request_free(request);
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trial_verify(&trials[kind]);
    }
}

/* Each pair is on two hosts, so that its transfers cross the network. */
static void try_transfers_in_pairs(const struct rank *rank) {
    struct rank half = *rank;
    half.size = 2;
    half.rank = rank->rank >= SCALE_RANKS / 2;
    const int pair = half.rank ? SCALE_RANKS - 1 - rank->rank : rank->rank;
    CHECK_OK(rondo_comm_split(rank->comm, pair, half.rank, &half.comm, NULL));
    try_transfers(&half, 300000);
    CHECK_OK(rondo_comm_destroy(half.comm));
}

enum {
    RESERVED_DESCRIPTORS = 8 /* which a process keeps for telling of a shortage */
};

static void run_every_kind(struct rank *rank) {
    for (size_t count = 1; count <= 1 << 14; count *= 128) {
        trial_run(rank, (struct trial_shape){.type = RONDO_BFLOAT16, .count = count / 2 + 1});
    }
    /* About ten control connections, lines for four rounds, and a few of each process's own. */
    const int in_use = count_descriptors() - RESERVED_DESCRIPTORS;
    CHECK_THAT(in_use < SCALE_HOSTS + 32, "%d descriptors", in_use);
    try_kinds(rank, RONDO_BFLOAT16, 37);
    try_a_request(rank);
    try_uneven(rank);
    try_transfers_in_pairs(rank);

    rondo_comm *column;
    CHECK_OK(rondo_comm_split(rank->comm, rank->rank % 4, 0, &column, NULL));
    check_usable(column);
    CHECK_OK(rondo_comm_destroy(column));
}

static void every_kind_of_operation(void) {
    scale_run((struct job){.body = run_every_kind});
}

/* The three reducing collectives take turns, and all must give the scalar reference's bits. */
static void run_every_type(struct rank *rank) {
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        for (int op = 0; op < REFERENCE_OP_COUNT; op++) {
            const int kind = (type + op) % (TRIAL_REDUCE + 1);
            trial_run(rank, (struct trial_shape){.kind = kind,
                                                 .type = (rondo_type)type,
                                                 .op = op,
                                                 .count = kind == TRIAL_REDUCE_SCATTER ? 5 : 131,
                                                 .root = (5 * type + op) % SCALE_RANKS,
                                                 .seed = (uint64_t)op});
        }
    }
}

static void every_type_and_operator_keeps_the_bits(void) {
    scale_run((struct job){.body = run_every_type});
}

static void run_briefly(struct rank *rank) {
    try_kinds(rank, RONDO_BFLOAT16, 67);
    try_kinds(rank, RONDO_INT32, 3);
}

static void each_algorithm_keeps_the_bits(void) {
    static const char *const algorithms[] = {"leader",  "sliced", "relay", "one_shot", "direct",
                                             "halving", "tree",   "ring",  "chain"};
    scale_require_long();
    setenv("RONDO_LOG", "error", 1); /* falling back is expected */
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        scale_run((struct job){.body = run_briefly});
    }
}

static void run_large(struct rank *rank) {
    try_large(rank, 1 << 20);
}

static void large_buffers(void) {
    scale_require_long();
    scale_run((struct job){.body = run_large});
}

static void random_groups(void) {
    scale_require_long();
    scale_run((struct job){.body = try_random_groups, .argument = &(uint64_t){1}});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(every_kind_of_operation),
        CASE(every_type_and_operator_keeps_the_bits),
        CASE(each_algorithm_keeps_the_bits),
        CASE(large_buffers),
        CASE(random_groups),
    };
    return RUN_CASES(cases, argc, argv);
}

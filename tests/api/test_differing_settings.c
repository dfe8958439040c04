/* Ranks that were started with different settings. */
#include "support/ranks.h"

#include <stdlib.h>

struct difference {
    const char *name;
    const char *value;
    int rank; /* the one that has it */
};

static rondo_status join(struct rank *rank) {
    const struct difference *difference = rank->argument;
    if (rank->rank == difference->rank) {
        setenv(difference->name, difference->value, 1);
    }
    return rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL);
}

static void join_and_exchange(struct rank *rank) {
    CHECK_OK(join(rank));
    enum {
        SIZE = 4,
        MOST = 1 << 14
    };
    static int32_t sent[SIZE * MOST];
    static int32_t received[SIZE * MOST];
    for (size_t i = 0; i < LENGTH(sent); i++) {
        sent[i] = rank->rank;
    }
    for (size_t count = 1; count <= MOST; count *= 128) {
        CHECK_OK(rondo_all_reduce(rank->comm, sent, received, count, RONDO_INT32, RONDO_SUM, NULL));
        CHECK_EQUAL(received[count - 1], 0 + 1 + 2 + 3);
        CHECK_OK(rondo_all_to_all(rank->comm, sent, received, count, RONDO_INT32, NULL));
        for (size_t peer = 0; peer < SIZE; peer++) {
            CHECK_EQUAL(received[peer * count], peer);
        }
    }
}

static void run(void (*body)(struct rank *), const struct difference *difference) {
    run_job(&(struct job){
        .size = 4, .hosts = "0011", .body = body, .argument = difference, .without_comm = true});
}

static void ranks_may_differ_in_nccl_settings(void) {
    static const struct difference differences[] = {
        {"NCCL_ALGO", "Ring", 0},         {"NCCL_ALGO", "Tree", 2},
        {"NCCL_PROTO", "Simple", 1},      {"NCCL_PXN_DISABLE", "1", 2},
        {"NCCL_SHM_DISABLE", "1", 3},     {"NCCL_NSOCKS_PERTHREAD", "3", 1},
        {"NCCL_NET_PLUGIN", "absent", 2},
    };
    for (size_t i = 0; i < LENGTH(differences); i++) {
        run(join_and_exchange, &differences[i]);
    }
}

static void fail_to_join(struct rank *rank) {
    CHECK_EQUAL(join(rank), RONDO_ERROR_MISMATCH);
    CHECK_CONTAINS(rondo_last_error(), "RONDO_ALGO");
    CHECK_CONTAINS(rondo_last_error(), "rank 2");
}

static void ranks_must_agree_on_rondo_algo(void) {
    run(fail_to_join, &(struct difference){"RONDO_ALGO", "tree", 2});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(ranks_may_differ_in_nccl_settings),
        CASE(ranks_must_agree_on_rondo_algo),
    };
    return RUN_CASES(cases, argc, argv);
}

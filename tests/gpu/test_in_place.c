/* Exchanges in one buffer, which nccl-tests makes, are accepted on a GPU. */
#include "support/gpu.h"
#include "support/ranks.h"

#include <stdlib.h>

enum {
    RANKS = 3,
    SMALL = 1000,
    LARGE = (2 << 20) + 1 /* several tiles or loads */
};

static int32_t block_value(int sender, int receiver) {
    return 1 + sender * RANKS + receiver;
}

static void all_to_all(const struct rank *rank, size_t count) {
    int32_t *data = (int32_t *)rank->workspace.base;
    for (int peer = 0; peer < RANKS; peer++) {
        GPU(cuMemsetD32Async, data + (size_t)peer * count, block_value(rank->rank, peer), count,
            rank->stream);
    }
    CHECK_OK(rondo_all_to_all(rank->comm, data, data, count, RONDO_INT32, rank->stream));
    rank_synchronize(rank);
}

static void check_all_to_all(const struct rank *rank, size_t count) {
    all_to_all(rank, count);
    int32_t *found = malloc(RANKS * count * sizeof *found);
    CHECK(found);
    workspace_copy(&rank->workspace, found, rank->workspace.base, RANKS * count * sizeof *found);
    for (size_t i = 0; i < RANKS * count; i++) {
        CHECK_EQUAL(found[i], block_value((int)(i / count), rank->rank));
    }
    free(found);
}

static void check_both_sizes(struct rank *rank) {
    check_all_to_all(rank, SMALL);
    check_all_to_all(rank, LARGE);
}

static void a_staged_all_to_all_is_right(void) {
    run_job(&(struct job){.size = RANKS, .memory = MEMORY_DEVICE, .body = check_both_sizes});
}

static void exchange_every_way(struct rank *rank) {
    all_to_all(rank, SMALL);
    CHECK_OK(rondo_group_start());
    for (int peer = 0; peer < RANKS; peer++) {
        int32_t *block = (int32_t *)rank->workspace.base + (size_t)peer * SMALL;
        CHECK_OK(rondo_send(rank->comm, block, SMALL, RONDO_INT32, peer, rank->stream));
        CHECK_OK(rondo_recv(rank->comm, block, SMALL, RONDO_INT32, peer, rank->stream));
    }
    CHECK_OK(rondo_group_end());
    CHECK_OK(rondo_comm_finalize(rank->comm));
}

static void none_is_refused(void) {
    run_job(&(struct job){.size = RANKS,
                          .threads_per_process = RANKS,
                          .memory = MEMORY_DEVICE,
                          .body = exchange_every_way});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_staged_all_to_all_is_right),
        CASE(none_is_refused),
    };
    return RUN_CASES(cases, argc, argv);
}

/* On a GPU too, a byte type matches any type of the same size where data is only moved. */
#include "support/expect.h"
#include "support/gpu.h"

#include <stdlib.h>
#include <string.h>

enum {
    RANKS = 3,
    ROOT = 1,
    LARGEST_BLOCK = (6 << 20) + 8 /* several tiles, and no multiple of a line */
};

enum move {
    BROADCAST,
    ALL_GATHER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    SHIFT,
    MOVE_COUNT
};

/* Each rank's input is this, from an offset of its own. Its period is a prime. */
static char *pattern_new(size_t bytes) {
    const size_t period = 65521;
    char *pattern = malloc(bytes);
    CHECK(pattern);
    for (size_t i = 0; i < period; i++) {
        pattern[i] = (char)(i * 2654435761U >> 11);
    }
    for (size_t filled = period; filled < bytes; filled *= 2) {
        memcpy(pattern + filled, pattern, filled < bytes - filled ? filled : bytes - filled);
    }
    return pattern;
}

static char *input_of(const struct rank *rank) {
    return rank->workspace.base;
}

static char *output_of(const struct rank *rank) {
    return rank->workspace.base + (size_t)RANKS * LARGEST_BLOCK;
}

static rondo_status issue(const struct rank *rank, enum move move, size_t count, rondo_type type) {
    const char *input = input_of(rank);
    char *output = output_of(rank);
    switch (move) {
    case BROADCAST:
        return rondo_broadcast(rank->comm, input, output, count, type, ROOT, rank->stream);
    case ALL_GATHER:
        return rondo_all_gather(rank->comm, input, output, count, type, rank->stream);
    case GATHER:
        return rondo_gather(rank->comm, input, output, count, type, ROOT, rank->stream);
    case SCATTER:
        return rondo_scatter(rank->comm, input, output, count, type, ROOT, rank->stream);
    case ALL_TO_ALL:
        return rondo_all_to_all(rank->comm, input, output, count, type, rank->stream);
    default:
        rondo_group_start();
        rondo_send(rank->comm, input, count, type, (rank->rank + RANKS - 1) % RANKS, rank->stream);
        rondo_recv(rank->comm, output, count, type, (rank->rank + 1) % RANKS, rank->stream);
        return rondo_group_end();
    }
}

static void verify(const struct rank *rank, enum move move, size_t bytes, const char *pattern,
                   char *scratch) {
    const bool is_from_all = move == ALL_GATHER || move == GATHER || move == ALL_TO_ALL;
    const int sender = move == SHIFT ? (rank->rank + 1) % RANKS : ROOT;
    const size_t start = move == SCATTER || move == ALL_TO_ALL ? (size_t)rank->rank * bytes : 0;
    if (move == GATHER && rank->rank != ROOT) {
        return;
    }
    for (int block = 0; block < (is_from_all ? RANKS : 1); block++) {
        workspace_copy(&rank->workspace, scratch, output_of(rank) + (size_t)block * bytes, bytes);
        CHECK_THAT(memcmp(scratch, pattern + (is_from_all ? block : sender) + start, bytes) == 0,
                   "move %d of %zu bytes: block %d is wrong", move, bytes, block);
    }
}

static void move_every_way(struct rank *rank) {
    static const size_t sizes[] = {8, 70008, LARGEST_BLOCK};
    const size_t input_bytes = (size_t)RANKS * LARGEST_BLOCK;
    char *pattern = pattern_new(input_bytes + RANKS);
    char *scratch = malloc(LARGEST_BLOCK);
    CHECK(scratch);
    workspace_copy(&rank->workspace, input_of(rank), pattern + rank->rank, input_bytes);
    for (size_t size = 0; size < LENGTH(sizes); size++) {
        for (enum move move = 0; move < MOVE_COUNT; move++) {
            const size_t bytes = sizes[size];
            const bool is_wide = (size + move) % RANKS == (size_t)rank->rank;
            GPU(cuMemsetD8Async, output_of(rank), 0, RANKS * bytes, rank->stream);
            CHECK_OK(is_wide ? issue(rank, move, bytes / sizeof(double), RONDO_FLOAT64)
                             : issue(rank, move, bytes, rank->rank ? RONDO_INT8 : RONDO_UINT8));
            rank_synchronize(rank);
            verify(rank, move, bytes, pattern, scratch);
        }
    }
    free(scratch);
    free(pattern);
    CHECK_OK(rondo_comm_finalize(rank->comm));
}

static void run(int threads_per_process, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = RANKS,
                          .threads_per_process = threads_per_process,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = (size_t)2 * RANKS * LARGEST_BLOCK,
                          .body = body});
}

static void among_processes(void) {
    run(1, move_every_way);
}

static void in_one_context(void) {
    run(RANKS, move_every_way);
}

/* Only kernels compare replays, and the last to come is that of the rank with the bytes. */
static void join_two_types(struct rank *rank) {
    static const rondo_type types[] = {RONDO_UINT8, RONDO_INT32, RONDO_FLOAT32};
    gpu_capture_begin(rank->stream);
    CHECK_OK(issue(rank, ALL_GATHER, rank->rank == 0 ? 64 : 16, types[rank->rank]));
    void *graph = gpu_capture_end(rank->stream);
    rank_barrier(rank);
    sleep_milliseconds(rank->rank == 0 ? 100 : 0);
    GPU(cuGraphLaunch, graph, rank->stream);
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "mismatch in the type");
    GPU(cuGraphExecDestroy, graph);
}

static void bytes_do_not_join_two_other_types(void) {
    run(1, join_two_types);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(among_processes),
        CASE(in_one_context),
        CASE(bytes_do_not_join_two_other_types),
    };
    return RUN_CASES(cases, argc, argv);
}

/*
 * Calls are still compared once a graph has been captured. Ranks may then make different calls, as
 * long as their streams run the same ones.
 */
#include "support/expect.h"
#include "support/gpu.h"

#include <stdlib.h>

enum {
    RANKS = 4,
    COUNT = 1000,
    SEVERAL_LOOKS = 200 /* milliseconds, in which the monitors compare what they can */
};

static void enqueue_sum(struct rank *rank, size_t count) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream));
}

static void *capture_sum(struct rank *rank, size_t count) {
    gpu_capture_begin(rank->stream);
    enqueue_sum(rank, count);
    return gpu_capture_end(rank->stream);
}

/* Within a host, and then through the proxy as across hosts. */
static void run(void (*body)(struct rank *)) {
    const struct job job = {.size = RANKS, .memory = MEMORY_DEVICE, .body = body};
    unsetenv("RONDO_GPU_SCHEDULE");
    run_job(&job);
    setenv("RONDO_GPU_SCHEDULE", "proxy", 1);
    run_job(&job);
}

/*
 * Rank 0 replays, rank 1 has captured in another order, rank 2 mixes, and rank 3 never captures. In
 * each step another rank comes late, so that the others are seen to wait.
 */
static void mix_replays_and_calls(struct rank *rank) {
    void *graphs[2] = {NULL, NULL};
    for (int i = 0; i < 2 && rank->rank < 3; i++) {
        const int which = rank->rank == 1 ? 1 - i : i;
        graphs[which] = capture_sum(rank, COUNT + (size_t)which);
    }
    for (int step = 0; step < 9; step++) {
        const int which = step % 3;
        if (step % RANKS == rank->rank) {
            sleep_milliseconds(SEVERAL_LOOKS);
        }
        if (which < 2 && graphs[which] && (rank->rank != 2 || step % 2 == 0)) {
            GPU(cuGraphLaunch, graphs[which], rank->stream);
        } else {
            enqueue_sum(rank, COUNT + (size_t)which);
        }
        rank_synchronize(rank);
    }
    sleep_milliseconds(SEVERAL_LOOKS);
    CHECK_OK(rondo_comm_error(rank->comm));
    for (int i = 0; i < 2 && graphs[i]; i++) {
        GPU(cuGraphExecDestroy, graphs[i]);
    }
}

static void replays_among_direct_calls_raise_no_alarm(void) {
    run(mix_replays_and_calls);
}

/* Rank 3 never comes to the third collective, so no kernel gets to compare its signatures. */
static void disagree_after_replays(struct rank *rank) {
    void *graph = capture_sum(rank, COUNT);
    GPU(cuGraphLaunch, graph, rank->stream);
    GPU(cuGraphLaunch, graph, rank->stream);
    rank_synchronize(rank);
    rank_barrier(rank);
    if (rank->rank == 0) {
        GPU(cuGraphLaunch, graph, rank->stream);
    } else if (rank->rank < 3) {
        enqueue_sum(rank, rank->rank == 1 ? COUNT + 1 : COUNT);
    }
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "count of call 3: ");
    CHECK_CONTAINS(rondo_last_error(), "all_reduce of 1000 int32");
    CHECK_CONTAINS(rondo_last_error(), "all_reduce of 1001 int32");
    rank_barrier(rank);
    CHECK_OK(rondo_comm_revoke(rank->comm));
    rank_synchronize(rank);
    GPU(cuGraphExecDestroy, graph);
}

static void a_mismatch_after_a_capture_shows_before_all_have_called(void) {
    run(disagree_after_replays);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(replays_among_direct_calls_raise_no_alarm),
        CASE(a_mismatch_after_a_capture_shows_before_all_have_called),
    };
    return RUN_CASES(cases, argc, argv);
}

/*
 * When the program gives a communicator up, the outputs of its failed operations are filled with
 * 0xFF bytes before the streams go on. In each case rank 0 makes calls that rank 1 never matches.
 */
#include "support/expect.h"
#include "support/gpu.h"
#include "support/trial.h"

#include <stdlib.h>

enum {
    NOT_READY = 600,
    SMALL = 1000,
    LARGE = 1 << 19,  /* so many 64-bit elements that threads offer their buffers */
    TIME_TO_WAIT = 20 /* milliseconds, in which a kernel gets to its wait */
};

enum ending {
    ABORT,
    REVOKE,
    SHRINK,
    DESTROY,
    ENDING_COUNT
};

/* It shares the rank's stream and memory. Asking for the error gives the program time to abort. */
static struct rank with_new_comm(const struct rank *rank) {
    struct rank twin = *rank;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &twin.comm, NULL));
    CHECK_OK(rondo_comm_error(twin.comm));
    return twin;
}

static void abort_comm(struct rank *rank) {
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
}

/* Among threads, freeing one rank's memory would wait for the other's stream. */
static void destroy_together(const struct rank *rank) {
    rank_barrier(rank);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank_barrier(rank);
}

static void check_held(const struct rank *rank) {
    sleep_milliseconds(TIME_TO_WAIT);
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
}

/* Both ranks call it. A destroy waits for healthy work, so rank 1 makes that fail first. */
static void give_up(struct rank *rank, enum ending ending) {
    rank_barrier(rank);
    if (rank->rank == 1) {
        if (ending == DESTROY) {
            abort_comm(rank);
        }
        return;
    }
    check_held(rank);
    rondo_comm *alone = NULL;
    if (ending == ABORT) {
        abort_comm(rank);
    } else if (ending == REVOKE) {
        CHECK_OK(rondo_comm_revoke(rank->comm));
    } else if (ending == SHRINK) {
        CHECK_OK(rondo_comm_shrink(rank->comm, (int[]){1}, 1, RONDO_SHRINK_REVOKE, &alone, NULL));
    } else {
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) == RONDO_ERROR_PEER);
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    rank_synchronize(rank);
    CHECK_OK(rondo_comm_destroy(alone));
}

static bool holds(const struct rank *rank, const int32_t *data, int32_t value) {
    int32_t found[SMALL];
    workspace_copy(&rank->workspace, found, data, sizeof found);
    for (int i = 0; i < SMALL; i++) {
        if (found[i] != value) {
            return false;
        }
    }
    return true;
}

static int32_t *buffer_of(struct rank *rank, int32_t value) {
    int32_t *data = (int32_t *)workspace_take(&rank->workspace, SMALL * sizeof *data);
    GPU(cuMemsetD32Async, data, value, SMALL, rank->stream);
    rank_synchronize(rank);
    return data;
}

/* ---- Whole outputs, and not a byte beyond ---- */

/* Each of the first ENDING_COUNT needs rank 1. The rest fail since they come after it. */
static const struct trial_shape shapes[] = {
    {.kind = TRIAL_ALL_REDUCE, .type = RONDO_FLOAT32, .count = SMALL},
    {.kind = TRIAL_ALL_REDUCE, .type = RONDO_INT64, .count = LARGE, .in_place = true},
    {.kind = TRIAL_SHIFT, .type = RONDO_INT8, .count = LARGE + 5, .root = 1, .misalignment = 3},
    {.kind = TRIAL_ALL_GATHER, .type = RONDO_INT8, .count = 3, .misalignment = 1},
    {.kind = TRIAL_ALL_REDUCE, .type = RONDO_FLOAT16, .count = 70001, .misalignment = 1},
    {.kind = TRIAL_ALL_GATHER, .type = RONDO_INT32, .count = SMALL, .in_place = true},
    {.kind = TRIAL_REDUCE_SCATTER, .type = RONDO_INT32, .count = SMALL, .in_place = true},
    {.kind = TRIAL_REDUCE, .type = RONDO_FLOAT64, .count = SMALL},
    {.kind = TRIAL_REDUCE, .type = RONDO_FLOAT64, .count = SMALL, .root = 1},
    {.kind = TRIAL_BROADCAST, .type = RONDO_INT8, .count = 17, .root = 1, .misalignment = 15},
    {.kind = TRIAL_GATHER, .type = RONDO_INT32, .count = SMALL},
    {.kind = TRIAL_SCATTER, .type = RONDO_INT32, .count = SMALL, .root = 1},
    {.kind = TRIAL_ALL_TO_ALL, .type = RONDO_INT8, .count = SMALL + 1},
    {.kind = TRIAL_BARRIER},
};

static void fail_every_shape(struct rank *rank, enum ending ending, size_t first) {
    struct rank twin = with_new_comm(rank);
    struct trial trials[LENGTH(shapes)];
    const size_t count = rank->rank == 0 ? LENGTH(shapes) : 0;
    for (size_t i = 0; i < count; i++) {
        trials[i] = trial_prepare(&twin, shapes[(first + i) % count]);
    }
    for (size_t i = 0; i < count; i++) {
        CHECK_OK(trial_issue(&trials[i], rank->stream));
    }
    give_up(&twin, ending);
    for (size_t i = 0; i < count; i++) {
        trial_verify_failed(&trials[i]);
    }
    destroy_together(&twin);
}

static void end_in_each_way(struct rank *rank) {
    for (enum ending ending = 0; ending < ENDING_COUNT; ending++) {
        fail_every_shape(rank, ending, ending);
    }
}

/* ---- Groups and graphs ---- */

static void sum(const struct rank *rank, int32_t *data) {
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, SMALL, RONDO_INT32, RONDO_SUM, rank->stream));
}

/* Rank 1 takes part in the first of the group's two sums, and of its two receives. */
static void finish_half_of_a_group(struct rank *rank) {
    struct rank twin = with_new_comm(rank);
    int32_t *sums[] = {buffer_of(&twin, 3), buffer_of(&twin, 3)};
    int32_t *messages[] = {buffer_of(&twin, rank->rank), buffer_of(&twin, rank->rank)};
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < (rank->rank == 0 ? 2 : 1); i++) {
        sum(&twin, sums[i]);
        CHECK_OK(rank->rank == 0
                     ? rondo_recv(twin.comm, messages[i], SMALL, RONDO_INT32, 1, rank->stream)
                     : rondo_send(twin.comm, messages[i], SMALL, RONDO_INT32, 0, rank->stream));
    }
    CHECK_OK(rondo_group_end());
    CHECK_EVENTUALLY(holds(rank, sums[0], 6) && holds(rank, messages[0], 1));
    give_up(&twin, ABORT);
    if (rank->rank == 0) {
        CHECK(holds(rank, sums[0], 6) && holds(rank, messages[0], 1));
        CHECK(holds(rank, sums[1], -1) && holds(rank, messages[1], -1));
    }
    destroy_together(&twin);
}

/* In turns, since a capture forbids most calls in the process's other threads. */
static void *capture(const struct rank *rank, const struct trial *trials, size_t count) {
    void *graph = NULL;
    for (int turn = 0; turn < rank->size; turn++) {
        rank_barrier(rank);
        if (turn == rank->rank) {
            gpu_capture_begin(rank->stream);
            for (size_t i = 0; i < count; i++) {
                CHECK_OK(trial_issue(&trials[i], rank->stream));
            }
            graph = gpu_capture_end(rank->stream);
        }
    }
    rank_barrier(rank);
    return graph;
}

/* The first replay succeeds, the second is aborted, and the third comes after the abort. */
static void replay_around_an_abort(struct rank *rank) {
    struct rank twin = with_new_comm(rank);
    struct trial trials[ENDING_COUNT];
    for (size_t i = 0; i < LENGTH(trials); i++) {
        trials[i] = trial_prepare(&twin, shapes[i]);
    }
    void *graph = capture(rank, trials, LENGTH(trials));
    for (uint64_t replay = 0; replay < 3; replay++) {
        const size_t count = replay == 0 || rank->rank == 0 ? LENGTH(trials) : 0;
        for (size_t i = 0; i < count && replay > 0; i++) {
            trial_refill(&trials[i], replay);
        }
        if (count > 0) {
            GPU(cuGraphLaunch, graph, rank->stream);
        }
        if (replay == 1) {
            give_up(&twin, ABORT);
        }
        rank_synchronize(rank);
        for (size_t i = 0; i < count; i++) {
            (replay == 0 ? trial_verify : trial_verify_failed)(&trials[i]);
        }
    }
    rank_barrier(rank);
    GPU(cuGraphExecDestroy, graph);
    destroy_together(&twin);
}

/* ---- Two communicators ---- */

static rondo_status pass_on(const struct rank *rank, int32_t *data, bool as_a_sum) {
    if (as_a_sum) {
        return rondo_all_reduce(rank->comm, data, data, SMALL, RONDO_INT32, RONDO_SUM,
                                rank->stream);
    }
    return rank->rank == 0 ? rondo_send(rank->comm, data, SMALL, RONDO_INT32, 1, rank->stream)
                           : rondo_recv(rank->comm, data, SMALL, RONDO_INT32, 0, rank->stream);
}

/*
 * Rank 0's stream is to pass on what it receives through another communicator, and both are
 * aborted. Rank 1 calls only afterwards, so it would find whatever had been sent.
 */
static void abort_both_ends_of_a_relay(struct rank *rank, bool as_a_sum) {
    struct rank in = with_new_comm(rank);
    struct rank out = with_new_comm(rank);
    int32_t *data = buffer_of(&in, 7);
    if (rank->rank == 0) {
        CHECK_OK(rondo_recv(in.comm, data, SMALL, RONDO_INT32, 1, rank->stream));
        CHECK_OK(pass_on(&out, data, as_a_sum));
        abort_comm(&out);
    }
    give_up(&in, ABORT);
    rank_barrier(rank);
    if (rank->rank == 1 && pass_on(&out, data, as_a_sum) == RONDO_OK) {
        CHECK_EVENTUALLY(rondo_comm_error(out.comm) != RONDO_OK ||
                         GPU_RESULT(cuStreamQuery, rank->stream) != NOT_READY);
        check_held(rank);
        abort_comm(&out);
        rank_synchronize(rank);
    }
    destroy_together(&in);
    destroy_together(&out);
}

/* ---- Each way of waiting ---- */

static void fail_in_all_ways(struct rank *rank) {
    end_in_each_way(rank);
    finish_half_of_a_group(rank);
    replay_around_an_abort(rank);
    abort_both_ends_of_a_relay(rank, false);
    abort_both_ends_of_a_relay(rank, true);
}

/* With few hardware queues, a held stream would hold up copies, and a call wait for its sibling's.
 */
static void run(int threads_per_process) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    run_job(&(struct job){.size = 2,
                          .threads_per_process = threads_per_process,
                          .shares_one_gpu = threads_per_process > 1,
                          .memory = MEMORY_DEVICE,
                          .body = fail_in_all_ways});
}

static void kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(1);
}

static void streams_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run(1);
}

static void within_one_context(void) {
    run(2);
}

static void through_the_proxy(void) {
    setenv("RONDO_GPU_SCHEDULE", "proxy", 1);
    run(1);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(kernels_that_wait),
        CASE(streams_that_wait),
        CASE(within_one_context),
        CASE(through_the_proxy),
    };
    return RUN_CASES(cases, argc, argv);
}

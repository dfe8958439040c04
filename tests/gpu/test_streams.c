/* Stream order, graphs, and several communicators at once. */
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>

enum {
    NOT_READY = 600
};

static void run(int size, int threads_per_process, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 200 << 20,
                          .body = body});
}

static struct trial_shape sum_of(size_t count, uint64_t seed) {
    return (struct trial_shape){.type = RONDO_FLOAT32, .count = count, .seed = seed};
}

/* Rank 1 does not call until rank 0's call has returned. */
static void call_first(struct rank *rank) {
    struct trial trial = trial_prepare(rank, sum_of(100000, 1));
    if (rank->rank == 0) {
        CHECK_OK(trial_issue(&trial, rank->stream));
        CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        CHECK_OK(trial_issue(&trial, rank->stream));
    }
    rank_synchronize(rank);
    trial_verify(&trial);
}

static void a_call_returns_once_enqueued(void) {
    run(2, 1, call_first);
    run(2, 2, call_first);
}

/* Each sum feeds the next, through copies and changes of stream that nothing else orders. */
static void chain_over_streams(struct rank *rank) {
    enum {
        COUNT = 1 << 20,
        ROUNDS = 12
    };
    rondo_stream streams[] = {rank->stream, gpu_stream_new(), gpu_stream_new()};
    char *data = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    char *copy = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    GPU(cuMemsetD32Async, data, 1, COUNT, streams[0]);
    int32_t expected = 1;
    for (int round = 0; round < ROUNDS; round++) {
        CHECK_OK(rondo_all_reduce(rank->comm, data, data, COUNT, RONDO_INT32, RONDO_SUM,
                                  streams[round % 3]));
        expected *= rank->size;
    }
    /* In a group, the work follows and precedes what is on each of its streams. */
    GPU(cuMemcpyAsync, copy, data, COUNT * sizeof(int32_t), streams[(ROUNDS - 1) % 3]);
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_barrier(rank->comm, streams[0]));
    CHECK_OK(rondo_all_reduce(rank->comm, copy, copy, COUNT, RONDO_INT32, RONDO_SUM,
                              streams[(ROUNDS - 1) % 3]));
    CHECK_OK(rondo_group_end());
    GPU(cuStreamSynchronize, streams[(ROUNDS - 1) % 3]);

    int32_t *result = malloc(COUNT * sizeof(int32_t));
    CHECK(result);
    workspace_copy(&rank->workspace, result, copy, COUNT * sizeof(int32_t));
    for (int i = 0; i < COUNT; i++) {
        CHECK_EQUAL(result[i], expected * rank->size);
    }
    free(result);
}

static void several_streams_on_one_communicator(void) {
    run(3, 1, chain_over_streams);
}

static void replay(struct rank *rank, size_t count, int replays) {
    struct trial trials[TRIAL_KIND_COUNT];
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        const struct trial_shape shape = {.kind = (enum trial_kind)kind,
                                          .type = RONDO_FLOAT32,
                                          .op = kind == TRIAL_REDUCE ? REFERENCE_PREMUL_SUM : 0,
                                          .count = kind % 8 == 0 ? count : 1001,
                                          .root = 1};
        trials[kind] = trial_prepare(rank, shape);
    }
    /* In turns: a capture forbids most calls in the process's other threads. */
    void *graph = NULL;
    for (int turn = 0; turn < rank->size; turn++) {
        rank_barrier(rank);
        if (turn == rank->rank) {
            gpu_capture_begin(rank->stream);
            for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
                CHECK_OK(trial_issue(&trials[kind], rank->stream));
            }
            graph = gpu_capture_end(rank->stream);
        }
    }
    rank_barrier(rank);

    rondo_stream other_stream = gpu_stream_new();
    for (int round = 0; round < replays; round++) {
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            trial_refill(&trials[kind], (uint64_t)round + 1);
        }
        struct trial before = trial_prepare(rank, sum_of(30000, 50));
        struct trial after = trial_prepare(rank, sum_of(20000, 51));
        CHECK_OK(trial_issue(&before, other_stream));
        GPU(cuGraphLaunch, graph, rank->stream);
        CHECK_OK(trial_issue(&after, other_stream));
        GPU(cuStreamSynchronize, other_stream);
        rank_synchronize(rank);
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            trial_verify(&trials[kind]);
        }
        trial_verify(&before);
        trial_verify(&after);
    }
    rank_barrier(rank);
    GPU(cuGraphExecDestroy, graph);
    rank->workspace.used = 0;
}

static void replay_small(struct rank *rank) {
    replay(rank, 100, 12);
}

static void replay_large(struct rank *rank) {
    replay(rank, full_or_brief(10 << 20, 1 << 20), 1);
}

static void replay_both(struct rank *rank) {
    replay_small(rank);
    replay_large(rank);
}

static void graphs_among_direct_calls(void) {
    run(3, 1, replay_both);
}

static void graphs_among_threads(void) {
    run(2, 2, replay_both);
}

static void graphs_with_each_rank_doing_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(2, 1, replay_both);
}

/* Four kernels that wait on one GPU have slots of less than 1 MiB for a peer. */
static void graphs_of_several_tiles(void) {
    setenv("RONDO_GPU_STAGING", "1", 1);
    setenv("RONDO_ALGO", "one_shot", 1);
    run_job(&(struct job){.size = 4,
                          .threads_per_process = 4,
                          .shares_one_gpu = true,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 200 << 20,
                          .body = replay_large});
}

static void graphs_with_kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(2, 1, replay_small);
}

static void issue_all_shifts(const struct rank *rank, const struct trial *trials) {
    CHECK_OK(rondo_group_start());
    for (int distance = 0; distance < rank->size; distance++) {
        CHECK_OK(trial_issue(&trials[distance], rank->stream));
    }
    CHECK_OK(rondo_group_end());
}

/* One group with a queue to and from each peer. In a full run each has several tiles. */
static void replay_all_shifts(struct rank *rank) {
    struct trial trials[8];
    for (int distance = 0; distance < rank->size; distance++) {
        const struct trial_shape shape = {.kind = TRIAL_SHIFT,
                                          .type = RONDO_UINT8,
                                          .count = full_or_brief(3 << 20, 1 << 17),
                                          .root = distance,
                                          .seed = (uint64_t)distance};
        trials[distance] = trial_prepare(rank, shape);
    }
    gpu_capture_begin(rank->stream);
    issue_all_shifts(rank, trials);
    void *graph = gpu_capture_end(rank->stream);
    GPU(cuGraphLaunch, graph, rank->stream);
    GPU(cuGraphLaunch, graph, rank->stream);
    rank_synchronize(rank);
    for (int distance = 0; distance < rank->size; distance++) {
        trial_verify(&trials[distance]);
        trial_refill(&trials[distance], 100 + (uint64_t)distance);
    }
    issue_all_shifts(rank, trials);
    rank_synchronize(rank);
    for (int distance = 0; distance < rank->size; distance++) {
        trial_verify(&trials[distance]);
    }
    GPU(cuGraphExecDestroy, graph);
}

static void many_long_queues(void) {
    run(8, 1, replay_all_shifts);
}

/* The scalar is read when the operation runs, and the graph outlives the communicator. */
static void scale_at_each_replay(struct rank *rank) {
    float *values = (float *)workspace_take(&rank->workspace, 3 * sizeof(float));
    rondo_op op;
    CHECK_OK(rondo_op_create_premul_sum(rank->comm, &op, &values[0], RONDO_FLOAT32, 1));
    gpu_capture_begin(rank->stream);
    CHECK_OK(
        rondo_all_reduce(rank->comm, &values[1], &values[2], 1, RONDO_FLOAT32, op, rank->stream));
    void *graph = gpu_capture_end(rank->stream);
    CHECK_OK(rondo_op_destroy(rank->comm, op));
    for (int round = 1; round <= 3; round++) {
        float copy[3] = {(float)(round + rank->rank), 10, 0};
        workspace_copy(&rank->workspace, values, copy, sizeof copy);
        GPU(cuGraphLaunch, graph, rank->stream);
        rank_synchronize(rank);
        workspace_copy(&rank->workspace, copy, values, sizeof copy);
        CHECK_EQUAL(copy[2], 10 * round + 10 * (round + 1));
    }
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    GPU(cuGraphExecDestroy, graph);
}

static void a_scalar_on_the_device(void) {
    run(2, 1, scale_at_each_replay);
}

/* The two ranks launch the two communicators' work in opposite orders. */
static void work_on_two(struct rank *rank) {
    struct rank twin = *rank;
    CHECK_OK(rondo_comm_split(rank->comm, 0, -rank->rank, &twin.comm, NULL));
    twin.rank = rank->size - 1 - rank->rank;
    twin.stream = gpu_stream_new();
    twin.workspace = workspace_new(MEMORY_DEVICE, 32 << 20);
    struct rank *both[] = {rank, &twin};
    for (uint64_t round = 0; round < 10; round++) {
        struct trial trials[] = {trial_prepare(rank, sum_of(200000, round)),
                                 trial_prepare(&twin, sum_of(100000, round + 100))};
        for (int i = 0; i < 2; i++) {
            const int which = i ^ rank->rank % 2;
            CHECK_OK(trial_issue(&trials[which], both[which]->stream));
        }
        for (int i = 0; i < 2; i++) {
            rank_synchronize(both[i]);
            trial_verify(&trials[i]);
        }
    }
    CHECK_OK(rondo_comm_destroy(twin.comm));
}

static void two_communicators_at_once(void) {
    run(2, 1, work_on_two);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_call_returns_once_enqueued),
        CASE(several_streams_on_one_communicator),
        CASE(graphs_among_direct_calls),
        CASE(graphs_among_threads),
        CASE(graphs_with_each_rank_doing_its_share),
        CASE(graphs_of_several_tiles),
        CASE(graphs_with_kernels_that_wait),
        CASE(many_long_queues),
        CASE(a_scalar_on_the_device),
        CASE(two_communicators_at_once),
    };
    return RUN_CASES(cases, argc, argv);
}

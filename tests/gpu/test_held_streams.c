/* Only the program lets a failed operation's stream go on. If it does not, the context fails. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/keyed.h"

#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    NOT_READY = 600,
    ASSERTION_FAILED = 710,
    MAPPED = 2,
    PAGE_BYTES = 4096,
    SMALL = 1000,
    LARGE = 10 << 20,      /* several tiles */
    LONG_ENOUGH_MS = 3000, /* for the hold of a program that never asks */
    SHORT_HOLD_MS = 100
};

typedef rondo_status call(const struct rank *rank);

static rondo_status sum(const struct rank *rank, size_t count) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream);
}

static rondo_status small_sum(const struct rank *rank) {
    return sum(rank, SMALL);
}

static rondo_status large_sum(const struct rank *rank) {
    return sum(rank, LARGE);
}

static rondo_status large_send(const struct rank *rank) {
    return rondo_send(rank->comm, rank->workspace.base, LARGE, RONDO_INT32, 1, rank->stream);
}

static rondo_status receive(const struct rank *rank) {
    return rondo_recv(rank->comm, rank->workspace.base, SMALL, RONDO_INT32, 1, rank->stream);
}

static rondo_status barrier(const struct rank *rank) {
    return rondo_barrier(rank->comm, rank->stream);
}

static rondo_status group(const struct rank *rank) {
    char *inbox = rank->workspace.base + LARGE * sizeof(int32_t);
    CHECK_OK(rondo_group_start());
    CHECK_OK(large_send(rank));
    CHECK_OK(rondo_recv(rank->comm, inbox, LARGE, RONDO_INT32, 1, rank->stream));
    return rondo_group_end();
}

static void hold_briefly(void) {
    setenv("RONDO_HOLD_STREAMS", "0.1", 1);
}

static struct job job_of(void (*body)(struct rank *), const void *argument) {
    return (struct job){.size = 2,
                        .memory = MEMORY_DEVICE,
                        .workspace_bytes = 2 * sizeof(int32_t) * LARGE,
                        .body = body,
                        .argument = argument};
}

static void run_with_a_death(void (*body)(struct rank *), const void *argument) {
    struct job job = job_of(body, argument);
    job.dying_ranks = 1 << 1;
    run_job(&job);
}

/* The stream sets this after the operation. The CPU can read it even if the context has failed. */
static alignas(PAGE_BYTES) atomic_uint consumed[PAGE_BYTES / sizeof(atomic_uint)];
static uint64_t consumed_on_device;

/* The driver loads its own kernel now, since it could not do so behind a held stream. */
static void prepare_consumer(const struct rank *rank) {
    GPU(cuMemHostRegister_v2, consumed, sizeof consumed, MAPPED);
    GPU(cuMemHostGetDevicePointer_v2, &consumed_on_device, consumed, 0);
    GPU(cuMemsetD32Async, consumed_on_device, 0, 1, rank->stream);
    rank_synchronize(rank);
}

static void enqueue_consumer(const struct rank *rank) {
    GPU(cuMemsetD32Async, consumed_on_device, 1, 1, rank->stream);
}

static void lose_rank_one(const struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == 1) {
        raise(SIGKILL);
    }
}

static void call_and_lose_rank_one(const struct rank *rank, call *make_call) {
    if (rank->rank == 0) {
        prepare_consumer(rank);
        CHECK_OK(make_call(rank));
        enqueue_consumer(rank);
    }
    lose_rank_one(rank);
}

static void check_held(const struct rank *rank) {
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
    CHECK_EQUAL(consumed[0], 0);
}

static void skip_under_mps(void) {
    if (gpu_attribute(GPU_IS_UNDER_MPS)) {
        test_skip("under MPS the context is never failed");
    }
}

/* It ends the process, since no buffer can be freed any more. */
static _Noreturn void expect_failed_context(const struct rank *rank) {
    skip_under_mps();
    CHECK_EVENTUALLY(GPU_RESULT(cuStreamQuery, rank->stream) != NOT_READY);
    CHECK_EQUAL(GPU_RESULT(cuStreamSynchronize, rank->stream), ASSERTION_FAILED);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    CHECK_EQUAL(consumed[0], 0);
    _exit(0);
}

static void abort_and_go_on(struct rank *rank) {
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
    CHECK_EQUAL(consumed[0], 1);
}

/* ---- Every path ---- */

static void fail_a_call(struct rank *rank) {
    call *const *make_call = rank->argument;
    call_and_lose_rank_one(rank, *make_call);
    expect_failed_context(rank);
}

static void run_call(call *make_call) {
    hold_briefly();
    run_with_a_death(fail_a_call, (const void *)&make_call);
}

static void calls_with_an_output(void) {
    run_call(small_sum);
    run_call(large_sum);
    run_call(receive);
    run_call(group);
}

static void calls_without_one(void) {
    run_call(large_send);
    run_call(barrier);
}

static void kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run_call(small_sum);
    run_call(barrier);
}

static void each_rank_doing_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run_call(large_sum);
}

static void through_the_proxy(void) {
    setenv("RONDO_GPU_SCHEDULE", "proxy", 1);
    run_call(large_sum);
    run_call(barrier);
}

/* The other thread never calls, and is ended with the process. */
static void time_out_in_one_context(struct rank *rank) {
    while (rank->rank == 1) {
        pause();
    }
    prepare_consumer(rank);
    CHECK_OK(small_sum(rank));
    enqueue_consumer(rank);
    expect_failed_context(rank);
}

static void a_timeout_among_threads(void) {
    hold_briefly();
    setenv("RONDO_TIMEOUT", "0.2", 1);
    struct job job = job_of(time_out_in_one_context, NULL);
    job.threads_per_process = 2;
    job.shares_one_gpu = true;
    run_job(&job);
}

static void disagree(struct rank *rank) {
    prepare_consumer(rank);
    rank_barrier(rank);
    CHECK_OK(sum(rank, SMALL + (size_t)rank->rank));
    enqueue_consumer(rank);
    expect_failed_context(rank);
}

static void a_mismatch(void) {
    hold_briefly();
    const struct job job = job_of(disagree, NULL);
    run_job(&job);
}

static void be_left_by_an_abort(struct rank *rank) {
    if (rank->rank == 1) {
        rank_barrier(rank);
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
        return;
    }
    prepare_consumer(rank);
    CHECK_OK(small_sum(rank));
    enqueue_consumer(rank);
    rank_barrier(rank);
    expect_failed_context(rank);
}

static void a_peer_s_abort(void) {
    hold_briefly();
    const struct job job = job_of(be_left_by_an_abort, NULL);
    run_job(&job);
}

/* Rank 1's input never comes. */
static void launch_a_key_and_lose_rank_one(struct rank *rank) {
    char *data = rank->workspace.base;
    rondo_request *request;
    prepare_consumer(rank);
    for (int pass = 0; pass < 2; pass++) {
        if (pass == 1 && rank->rank == 1) {
            gpu_stream_hold(rank->stream);
        }
        CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &(rondo_key)RONDO_KEY_INIT("sum"), data,
                                        data, SMALL, RONDO_INT32, RONDO_SUM, rank->stream,
                                        &request));
        CHECK_OK(pass == 0 ? finish(request) : rondo_request_hand_to_stream(request, rank->stream));
    }
    enqueue_consumer(rank);
    lose_rank_one(rank);
    CHECK_FAILS(finish(request), RONDO_ERROR_PEER, "died");
}

static void fail_a_key(struct rank *rank) {
    launch_a_key_and_lose_rank_one(rank);
    expect_failed_context(rank);
}

static void a_keyed_operation(void) {
    hold_briefly();
    run_with_a_death(fail_a_key, NULL);
}

static void shrink_after_a_key(struct rank *rank) {
    launch_a_key_and_lose_rank_one(rank);
    check_held(rank);
    rondo_comm *alone;
    CHECK_OK(rondo_comm_shrink(rank->comm, (int[]){1}, 1, 0, &alone, NULL));
    CHECK_EVENTUALLY(GPU_RESULT(cuStreamQuery, rank->stream) == 0);
    CHECK_OK(rondo_comm_destroy(alone));
}

static void a_shrink_releases_keyed_streams_too(void) {
    run_with_a_death(shrink_after_a_key, NULL);
}

/* ---- Graphs ---- */

static void *capture_sum(const struct rank *rank) {
    prepare_consumer(rank);
    gpu_capture_begin(rank->stream);
    CHECK_OK(small_sum(rank));
    enqueue_consumer(rank);
    return gpu_capture_end(rank->stream);
}

static void replay_into_a_death(struct rank *rank) {
    void *graph = capture_sum(rank);
    if (rank->rank == 0) {
        GPU(cuGraphLaunch, graph, rank->stream);
    }
    lose_rank_one(rank);
    expect_failed_context(rank);
}

static void a_replay(void) {
    hold_briefly();
    run_with_a_death(replay_into_a_death, NULL);
}

/* The mismatch is between ranks 1 and 2, so rank 0 has an error but nothing enqueued. */
static void replay_long_after_the_error(struct rank *rank) {
    void *graph = capture_sum(rank);
    rank_barrier(rank);
    if (rank->rank > 0) {
        const size_t count = SMALL + (size_t)rank->rank;
        char *data = rank->workspace.base;
        CHECK_OK(rank->rank == 1
                     ? rondo_send(rank->comm, data, count, RONDO_INT32, 2, rank->stream)
                     : rondo_recv(rank->comm, data, count, RONDO_INT32, 1, rank->stream));
    }
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) == RONDO_ERROR_MISMATCH);
    if (rank->rank > 0) {
        _exit(0);
    }
    sleep_milliseconds(5 * SHORT_HOLD_MS);
    GPU(cuMemsetD32Async, rank->workspace.base, 0, 1, rank->stream);
    rank_synchronize(rank);
    GPU(cuGraphLaunch, graph, rank->stream);
    expect_failed_context(rank);
}

static void the_context_is_spared_until_a_replay(void) {
    hold_briefly();
    struct job job = job_of(replay_long_after_the_error, NULL);
    job.size = 3;
    run_job(&job);
}

static void replay_after_the_end(struct rank *rank) {
    void *graph = capture_sum(rank);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    rank_barrier(rank);
    if (rank->rank == 1) {
        _exit(0);
    }
    GPU(cuGraphLaunch, graph, rank->stream);
    expect_failed_context(rank);
}

static void a_replay_after_a_healthy_destroy(void) {
    const struct job job = job_of(replay_after_the_end, NULL);
    run_job(&job);
}

/* ---- What would block a kernel that was launched to fail the context ---- */

static void one_hardware_queue(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    run_call(small_sum);
}

static void free_behind_the_stream(struct rank *rank) {
    skip_under_mps();
    const struct workspace spare = workspace_new(MEMORY_DEVICE, 4 << 20);
    call_and_lose_rank_one(rank, small_sum);
    GPU_RESULT(cuMemFree_v2, spare.base);
    expect_failed_context(rank);
}

static void a_thread_that_is_stuck_in_the_driver(void) {
    hold_briefly();
    run_with_a_death(free_behind_the_stream, NULL);
}

/* ---- How long ---- */

/* The set-up's polls and the library's own are no sign that the program would act on an error. */
static void never_ask(struct rank *rank) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.nonblocking = 1;
    CHECK_EQUAL(rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, rank->device, &config),
                RONDO_IN_PROGRESS);
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_IN_PROGRESS);
    call_and_lose_rank_one(rank, small_sum);
    CHECK_FAILS(rondo_comm_finalize(rank->comm), RONDO_ERROR_PEER, "died");
    expect_failed_context(rank);
}

static void a_program_that_never_asks_is_stopped_soon(void) {
    struct job job = job_of(never_ask, NULL);
    job.without_comm = true;
    job.dying_ranks = 1 << 1;
    run_job(&job);
}

static void ask_once(struct rank *rank) {
    CHECK_OK(rondo_comm_error(rank->comm));
    call_and_lose_rank_one(rank, small_sum);
    sleep_milliseconds(LONG_ENOUGH_MS);
    check_held(rank);
    abort_and_go_on(rank);
}

static void one_that_has_asked_gets_time_to_abort(void) {
    run_with_a_death(ask_once, NULL);
}

static void stay_held(struct rank *rank) {
    if (!gpu_attribute(GPU_IS_UNDER_MPS)) {
        test_skip("this is not under MPS");
    }
    const struct capture capture = capture_begin(STDERR_FILENO);
    call_and_lose_rank_one(rank, small_sum);
    CHECK_EVENTUALLY(occurrences(text_of_file("/proc/self/fd/2"), "died") == 2);
    CHECK_CONTAINS(capture_end(capture), "its stream stays held");
    sleep_milliseconds(SHORT_HOLD_MS);
    check_held(rank);
    abort_and_go_on(rank);
}

static void under_mps_the_stream_stays_held(void) {
    hold_briefly();
    run_with_a_death(stay_held, NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(calls_with_an_output),
        CASE(calls_without_one),
        CASE(kernels_that_wait),
        CASE(each_rank_doing_its_share),
        CASE(through_the_proxy),
        CASE(a_timeout_among_threads),
        CASE(a_mismatch),
        CASE(a_peer_s_abort),
        CASE(a_keyed_operation),
        CASE(a_shrink_releases_keyed_streams_too),
        CASE(a_replay),
        CASE(the_context_is_spared_until_a_replay),
        CASE(a_replay_after_a_healthy_destroy),
        CASE(one_hardware_queue),
        CASE(a_thread_that_is_stuck_in_the_driver),
        CASE(a_program_that_never_asks_is_stopped_soon),
        CASE(one_that_has_asked_gets_time_to_abort),
        CASE(under_mps_the_stream_stays_held),
    };
    return RUN_CASES(cases, argc, argv);
}

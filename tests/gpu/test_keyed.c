/* Keyed collectives on device buffers. */
#include "support/gpu.h"
#include "support/keyed.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    COUNT = 1 << 18,
    NOT_READY = 600
};

static void run(int size, int threads_per_process, void (*body)(struct rank *),
                const void *argument) {
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .memory = MEMORY_DEVICE,
                          .body = body,
                          .argument = argument});
}

static void random_orders(void) {
    run(2, 1, keyed_storm_body, &(struct keyed_storm){1, 60, 1});
    /* Two siblings with two communicators each need more hardware queues than MPS gives. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 1);
    run(4, 2, keyed_storm_body, &(struct keyed_storm){3, 30, 2});
}

static void random_orders_across_hosts(void) {
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .memory = MEMORY_DEVICE,
                          .body = keyed_storm_body,
                          .argument = &(struct keyed_storm){7, 30, 2}});
}

static void storm_as_replica(struct rank *rank) {
    rondo_keyed *keyed;
    const int devices[] = {0, 1 % count_gpus(), 2 % count_gpus()};
    CHECK_OK(rondo_replica_open(&keyed, "model", rank->rank, rank->size, devices));
    keyed_storm_run(rank, keyed, &(struct keyed_storm){5, 60, 2});
    CHECK_OK(rondo_replica_close(keyed));
}

static void replicas(void) {
    run_job(&(struct job){.size = 3,
                          .threads_per_process = 3,
                          .memory = MEMORY_DEVICE,
                          .without_comm = true,
                          .body = storm_as_replica});
}

static void uneven_counts(void) {
    run(3, 1, keyed_uneven_body, NULL);
}

static void abort_and_reset(void) {
    run(2, 1, keyed_abort_and_reset_body, NULL);
}

static rondo_request *submit_sum(const struct rank *rank, char *data, rondo_stream stream) {
    rondo_request *request;
    CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &(rondo_key)RONDO_KEY_INIT("sum"), data, data,
                                    COUNT, RONDO_INT32, RONDO_SUM, stream, &request));
    return request;
}

static void check_all_equal(struct rank *rank, const char *data, int32_t expected) {
    int32_t *values = malloc(COUNT * sizeof *values);
    CHECK(values);
    workspace_copy(&rank->workspace, values, data, COUNT * sizeof *values);
    for (int i = 0; i < COUNT; i++) {
        CHECK_EQUAL(values[i], expected);
    }
    free(values);
}

/* The first sum also loads what the driver loads lazily, which would block behind a held stream. */
static char *warm_up(struct rank *rank) {
    char *data = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    GPU(cuMemsetD32Async, data, 0, COUNT, rank->stream);
    CHECK_OK(finish(submit_sum(rank, data, rank->stream)));
    rank_barrier(rank);
    return data;
}

/* The input is written only after the operation has been launched and handed on. */
static void pass_between_streams(struct rank *rank) {
    rondo_stream consumer = gpu_stream_new();
    char *copy = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    char *data = warm_up(rank);
    GPU(cuMemcpyAsync, copy, data, COUNT * sizeof(int32_t), consumer);
    GPU(cuStreamSynchronize, consumer);
    atomic_uint *flag = gpu_stream_hold(rank->stream);
    GPU(cuMemsetD32Async, data, 1 + rank->rank, COUNT, rank->stream);
    rondo_request *request = submit_sum(rank, data, rank->stream);
    CHECK_OK(rondo_request_hand_to_stream(request, consumer));
    GPU(cuMemcpyAsync, copy, data, COUNT * sizeof(int32_t), consumer);
    sleep_milliseconds(50);
    CHECK_EQUAL(rondo_request_test(request), RONDO_IN_PROGRESS);
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, consumer), NOT_READY);
    *flag = 1;
    GPU(cuStreamSynchronize, consumer);
    check_all_equal(rank, copy, 3);
    CHECK_OK(finish(request));
}

static void it_waits_for_one_stream_and_is_handed_to_another(void) {
    run(2, 1, pass_between_streams, NULL);
}

/* A free blocks while any stream waits, and meanwhile holds up other threads' kernels. */
static void free_while_waiting(struct rank *rank) {
    char *data = warm_up(rank);
    for (int round = 0; round < 30; round++) {
        uintptr_t spare;
        GPU(cuMemAlloc_v2, &spare, 1 << 20);
        GPU(cuMemsetD32Async, data, round, COUNT, rank->stream);
        sleep_milliseconds(round % 2 == rank->rank ? 3 : 0);
        rondo_request *request = submit_sum(rank, data, rank->stream);
        if (round % 3 != 0) {
            CHECK_OK(rondo_request_hand_to_stream(request, rank->stream));
        }
        GPU(cuMemFree_v2, spare);
        CHECK_OK(finish(request));
        check_all_equal(rank, data, 2 * round);
    }
}

static void freeing_memory_meanwhile_blocks_nothing(void) {
    run(2, 1, free_while_waiting, NULL);
    run(2, 2, free_while_waiting, NULL);
}

/* Rank 1's input never comes, so rank 0's launched operation waits on the GPU. */
static void fail_after_launch(struct rank *rank) {
    const bool peer_dies = rank->argument != NULL;
    char *data = warm_up(rank);
    atomic_uint *flag = rank->rank == 1 ? gpu_stream_hold(rank->stream) : NULL;
    rondo_request *request = submit_sum(rank, data, rank->stream);
    CHECK_OK(rondo_request_hand_to_stream(request, rank->stream));
    rank_barrier(rank);
    if (peer_dies && rank->rank == 1) {
        raise(SIGKILL);
    } else if (peer_dies) {
        CHECK_FAILS(finish(request), RONDO_ERROR_PEER, "died");
        CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
        CHECK_OK(rondo_keyed_abort(keyed_of(rank), NULL));
        rank_synchronize(rank);
        return;
    }
    CHECK_OK(rondo_keyed_abort(keyed_of(rank), "enough"));
    CHECK(finish(request) > RONDO_IN_PROGRESS);
    CHECK_CONTAINS(rondo_last_error(), "enough");
    if (!flag) {
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (flag) {
        *flag = 1;
    }
    CHECK_OK(rondo_keyed_reset(keyed_of(rank)));
    GPU(cuMemsetD32Async, data, 4, COUNT, rank->stream);
    CHECK_OK(finish(submit_sum(rank, data, rank->stream)));
    check_all_equal(rank, data, 8);
}

static void an_abort_frees_the_streams_of_a_launched_operation(void) {
    run(2, 1, fail_after_launch, NULL);
}

static void a_death_holds_them_until_the_abort(void) {
    setenv("RONDO_HOLD_STREAMS", "60", 1);
    run_job(&(struct job){.size = 2,
                          .memory = MEMORY_DEVICE,
                          .body = fail_after_launch,
                          .argument = "dies",
                          .dying_ranks = 2});
}

static void *let_go_soon(void *flag) {
    sleep_milliseconds(100);
    *(atomic_uint *)flag = 1;
    return NULL;
}

/*
 * A launched operation times out, as replica 1's input is late. The other group keeps the
 * communicator from being destroyed, which would also wait for the GPU.
 */
static void end_after_a_timeout(struct rank *rank) {
    const bool closes = rank->argument != NULL;
    const int devices[] = {0, 0};
    rondo_keyed *pair[2];
    rondo_keyed *other;
    rondo_stream streams[] = {rank->stream, gpu_stream_new()};
    char *data[2];
    CHECK_OK(rondo_replica_open(&other, "other", 0, 2, devices));
    for (int index = 0; index < 2; index++) {
        CHECK_OK(rondo_replica_open(&pair[index], "model", index, 2, devices));
        data[index] = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    }
    atomic_uint *flag = NULL;
    for (int pass = 0; pass < 2; pass++) {
        flag = pass == 1 ? gpu_stream_hold(streams[1]) : NULL;
        rondo_request *requests[2];
        for (int index = 0; index < 2; index++) {
            CHECK_OK(rondo_keyed_all_reduce(pair[index], &(rondo_key)RONDO_KEY_INIT("sum"),
                                            data[index], data[index], COUNT, RONDO_INT32, RONDO_SUM,
                                            streams[index], &requests[index]));
        }
        for (int index = 0; index < 2; index++) {
            CHECK_OK(rondo_request_hand_to_stream(requests[index], streams[index]));
        }
        CHECK_EQUAL(finish(requests[0]), flag ? RONDO_ERROR_TIMEOUT : RONDO_OK);
        CHECK_OK(flag ? rondo_request_free(requests[1]) : finish(requests[1]));
    }
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, let_go_soon, flag) == 0);
    CHECK_OK((closes ? rondo_replica_close : rondo_keyed_reset)(pair[1]));
    CHECK_THAT(*flag == 1, "the operation still waits for its input");
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK_OK(rondo_replica_close(closes ? NULL : pair[1]));
    CHECK_OK(rondo_replica_close(pair[0]));
    CHECK_OK(rondo_replica_close(other));
}

static void a_replica_s_reset_and_close_wait_for_the_gpu(void) {
    setenv("RONDO_TIMEOUT", "2", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 1); /* so that the held stream holds up no other */
    for (int closes = 0; closes < 2; closes++) {
        run_job(&(struct job){.size = 1,
                              .memory = MEMORY_DEVICE,
                              .without_comm = true,
                              .body = end_after_a_timeout,
                              .argument = closes ? "closes" : NULL});
    }
}

static void submit_badly(struct rank *rank) {
    const rondo_key key = RONDO_KEY_INIT("a");
    int pageable = 0;
    rondo_request *request;
    CHECK_FAILS(rondo_keyed_all_reduce(keyed_of(rank), &key, &pageable, &pageable, 1, RONDO_INT32,
                                       RONDO_SUM, rank->stream, &request),
                RONDO_ERROR_ARGUMENT, "pageable");
    char *data = workspace_take(&rank->workspace, 8);
    gpu_capture_begin(rank->stream);
    GPU(cuMemsetD32Async, data, 0, 2, rank->stream);
    CHECK_FAILS(rondo_keyed_barrier(keyed_of(rank), &key, rank->stream, &request),
                RONDO_ERROR_USAGE, "cannot be captured");
    GPU(cuGraphExecDestroy, gpu_capture_end(rank->stream));

    CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &key, data, data, 1 + (size_t)rank->rank,
                                    RONDO_INT32, RONDO_SUM, rank->stream, &request));
    CHECK_FAILS(rondo_request_hand_to_stream(request, rank->stream), RONDO_ERROR_MISMATCH,
                "key \"a\": the ranks disagree on the count");
    rondo_request_free(request);
    warm_up(rank);
}

static void bad_submissions_fail_alone(void) {
    run(2, 1, submit_badly, NULL);
}

static void idle_threads_end_and_start_again(void) {
    run(2, 1, keyed_idle_body, NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(random_orders),
        CASE(random_orders_across_hosts),
        CASE(replicas),
        CASE(uneven_counts),
        CASE(abort_and_reset),
        CASE(it_waits_for_one_stream_and_is_handed_to_another),
        CASE(freeing_memory_meanwhile_blocks_nothing),
        CASE(an_abort_frees_the_streams_of_a_launched_operation),
        CASE(a_death_holds_them_until_the_abort),
        CASE(a_replica_s_reset_and_close_wait_for_the_gpu),
        CASE(bad_submissions_fail_alone),
        CASE(idle_threads_end_and_start_again),
    };
    return RUN_CASES(cases, argc, argv);
}

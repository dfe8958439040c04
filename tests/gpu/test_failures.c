/* On a GPU a call has returned before it fails: the error comes later, and the stream is held. */
#include "support/gpu.h"
#include "support/trial.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    NOT_READY = 600,
    COUNT = 1000
};

static void run(int size, void (*body)(struct rank *), uint64_t dying_ranks) {
    run_job(&(struct job){
        .size = size, .memory = MEMORY_DEVICE, .body = body, .dying_ranks = dying_ranks});
}

static void enqueue_sum(struct rank *rank, size_t count) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream));
}

static void await_error(const struct rank *rank, rondo_status status, const char *words) {
    while (rondo_comm_error(rank->comm) == RONDO_OK) {
        sleep_milliseconds(1);
    }
    CHECK_EQUAL(rondo_comm_error(rank->comm), status);
    CHECK_CONTAINS(rondo_last_error(), words);
}

/* After an error the stream stays held. */
static void await_stream_or_error(const struct rank *rank) {
    while (GPU_RESULT(cuStreamQuery, rank->stream) == NOT_READY &&
           rondo_comm_error(rank->comm) == RONDO_OK) {
        sleep_milliseconds(1);
    }
}

static void disagree_on_count(struct rank *rank) {
    GPU(cuMemsetD32Async, rank->workspace.base, 7, COUNT + 2, rank->stream);
    const size_t count = rank->rank == 1 ? COUNT + 1 : COUNT;
    /* Rank 1 calls last, so that no call can already know of the mismatch. */
    if (rank->rank != 1) {
        enqueue_sum(rank, count);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        enqueue_sum(rank, count);
    }
    await_error(rank, RONDO_ERROR_MISMATCH, "count of call 1: rank 1 (");
    CHECK_EQUAL(rondo_barrier(rank->comm, rank->stream), RONDO_ERROR_MISMATCH);
    CHECK_OK(rondo_comm_revoke(rank->comm));
    rank_synchronize(rank);
    int32_t beyond;
    workspace_copy(&rank->workspace, &beyond, rank->workspace.base + count * sizeof beyond,
                   sizeof beyond);
    CHECK_EQUAL(beyond, 7);
}

static void a_mismatch_names_its_rank(void) {
    run(3, disagree_on_count, 0);
}

static void a_mismatch_with_each_rank_doing_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(3, disagree_on_count, 0);
}

static void disagree_on_type(struct rank *rank) {
    char *data = rank->workspace.base;
    CHECK_OK(rank->rank == 0 ? rondo_send(rank->comm, data, COUNT, RONDO_INT32, 1, rank->stream)
                             : rondo_recv(rank->comm, data, COUNT, RONDO_FLOAT32, 0, rank->stream));
    await_error(rank, RONDO_ERROR_MISMATCH, "type of transfer 1");
}

static void a_send_and_receive_that_disagree(void) {
    run(2, disagree_on_type, 0);
}

/* Every channel finds the mismatch, but only the first knows the transfer's number. */
static void disagree_on_the_third_transfer(struct rank *rank) {
    char *data = rank->workspace.base;
    const size_t count = 1 << 16;
    for (size_t i = 1; i <= 3; i++) {
        CHECK_OK(rank->rank == 0
                     ? rondo_send(rank->comm, data, count + i / 3, RONDO_INT32, 1, rank->stream)
                     : rondo_recv(rank->comm, data, count, RONDO_INT32, 0, rank->stream));
    }
    await_error(rank, RONDO_ERROR_MISMATCH, "count of transfer 3");
}

static void a_mismatch_on_many_channels_has_its_number(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    for (int round = 0; round < 3; round++) {
        run(2, disagree_on_the_third_transfer, 0);
    }
}

/* Rank 0 knows of the mismatch before its stream comes to the receive, for which nothing is sent.
 */
static void fail_ahead_of_a_receive(struct rank *rank) {
    trial_run(rank, (struct trial_shape){.kind = TRIAL_SHIFT, .count = COUNT, .root = 1});
    void *consumer = NULL;
    atomic_uint *flag = NULL;
    if (rank->rank == 0) {
        GPU(cuEventCreate, &consumer, 0);
        flag = gpu_stream_hold(rank->stream);
        CHECK_OK(rondo_recv(rank->comm, rank->workspace.base, COUNT, RONDO_INT32, 1, rank->stream));
        GPU(cuEventRecord, consumer, rank->stream);
    }
    enqueue_sum(rank, COUNT + (size_t)rank->rank);
    if (flag) {
        await_error(rank, RONDO_ERROR_MISMATCH, "count of call");
        sleep_milliseconds(100);
        *flag = 1;
        sleep_milliseconds(200);
        CHECK_EQUAL(GPU_RESULT(cuEventQuery, consumer), NOT_READY);
        GPU(cuEventDestroy_v2, consumer);
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
}

static void a_receive_that_is_called_off_holds_its_stream(void) {
    run(2, fail_ahead_of_a_receive, 0);
}

static void lose_rank_one(struct rank *rank) {
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = COUNT});
    if (rank->rank != 1) {
        enqueue_sum(rank, COUNT);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        raise(SIGKILL);
    }
    await_error(rank, RONDO_ERROR_PEER, "rank 1 (");
    CHECK_CONTAINS(rondo_last_error(), "died");
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
}

static void a_killed_rank_is_named(void) {
    run(3, lose_rank_one, 1 << 1);
}

/* Rank 0 has arrived and aborted by the time that rank 1 comes, so its fill must stay as it is. */
static void abort_first(struct rank *rank) {
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 5 << 19});
    GPU(cuMemsetD32Async, rank->workspace.base, 7, COUNT, rank->stream);
    if (rank->rank == 0) {
        enqueue_sum(rank, COUNT);
        enqueue_sum(rank, COUNT);
        sleep_milliseconds(50);
        CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        /* Through a proxy, all of rank 0's first call may have been sent, and so complete here. */
        char *spare = rank->workspace.base + COUNT * sizeof(int32_t);
        rondo_all_reduce(rank->comm, spare, spare, COUNT, RONDO_INT32, RONDO_SUM, rank->stream);
        rondo_all_reduce(rank->comm, rank->workspace.base, rank->workspace.base, COUNT, RONDO_INT32,
                         RONDO_SUM, rank->stream);
        await_error(rank, RONDO_ERROR_PEER, "aborted");
    }
    rank_barrier(rank);
    int32_t last;
    workspace_copy(&rank->workspace, &last, rank->workspace.base + (COUNT - 1) * sizeof last,
                   sizeof last);
    CHECK_EQUAL(last, rank->rank == 0 ? -1 : 7);
}

static void an_abort_releases_the_stream_and_guards_the_buffers(void) {
    run(2, abort_first, 0);
}

static void send_and_go(struct rank *rank, rondo_status (*go)(rondo_comm *), const char *words) {
    char message[] = "last words";
    char *data = rank->workspace.base;
    if (rank->rank == 0) {
        workspace_copy(&rank->workspace, data, message, sizeof message);
        CHECK_OK(rondo_send(rank->comm, data, sizeof message, RONDO_INT8, 1, rank->stream));
        rank_synchronize(rank);
        CHECK_OK(go(rank->comm));
        rank->comm = NULL;
        rank_barrier(rank);
        return;
    }
    rank_barrier(rank);
    CHECK_OK(rondo_recv(rank->comm, data, sizeof message, RONDO_INT8, 0, rank->stream));
    rank_synchronize(rank);
    char received[sizeof message];
    workspace_copy(&rank->workspace, received, data, sizeof received);
    CHECK(memcmp(received, message, sizeof message) == 0);
    CHECK_OK(rondo_recv(rank->comm, data, sizeof message, RONDO_INT8, 0, rank->stream));
    await_error(rank, RONDO_ERROR_PEER, words);
}

static void send_and_leave(struct rank *rank) {
    send_and_go(rank, rondo_comm_destroy, "left");
}

static void send_and_abort(struct rank *rank) {
    send_and_go(rank, rondo_comm_abort, "aborted");
}

static void what_was_sent_before_leaving_arrives(void) {
    run(2, send_and_leave, 0);
    run(2, send_and_abort, 0);
}

static void wait_for_an_idler(struct rank *rank) {
    if (rank->rank == 0) {
        enqueue_sum(rank, COUNT);
        await_error(rank, RONDO_ERROR_TIMEOUT, "has not called");
    }
    rank_barrier(rank);
}

static void a_timeout_names_the_late_rank(void) {
    setenv("RONDO_TIMEOUT", "0.3", 1);
    run(2, wait_for_an_idler, 0);
}

static void wait_for_a_stopped_rank(struct rank *rank) {
    int32_t pid = getpid();
    workspace_copy(&rank->workspace, rank->workspace.base, &pid, sizeof pid);
    CHECK_OK(rondo_broadcast(rank->comm, rank->workspace.base, rank->workspace.base, 1, RONDO_INT32,
                             1, rank->stream));
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, &pid, rank->workspace.base, sizeof pid);
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK(kill(pid, SIGSTOP) == 0);
        enqueue_sum(rank, COUNT);
        await_error(rank, RONDO_ERROR_TIMEOUT, "not responding");
        CHECK(kill(pid, SIGCONT) == 0);
    }
    rank_barrier(rank);
}

static void a_timeout_tells_a_stopped_rank(void) {
    setenv("RONDO_TIMEOUT", "1", 1);
    run(2, wait_for_a_stopped_rank, 0);
}

static void both_send_first(struct rank *rank) {
    const int peer = 1 - rank->rank;
    const size_t bytes = 16 << 20; /* more than sockets hold */
    char *data = rank->workspace.base;
    CHECK_OK(rondo_send(rank->comm, data, bytes, RONDO_INT8, peer, rank->stream));
    CHECK_OK(rondo_recv(rank->comm, data + bytes, bytes, RONDO_INT8, peer, rank->stream));
    await_error(rank, RONDO_ERROR_MISMATCH, "deadlock");
    CHECK_CONTAINS(rondo_last_error(), "waits in send 1 (transfer of 16777216 int8) for rank 0");
    CHECK_CONTAINS(rondo_last_error(), "waits in send 1 (transfer of 16777216 int8) for rank 1");
}

static void a_deadlock_shows_its_cycle(void) {
    run(2, both_send_first, 0);
}

static void both_receive_and_one_sums(struct rank *rank) {
    char *inbox = rank->workspace.base + COUNT * sizeof(int32_t);
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_recv(rank->comm, inbox, COUNT, RONDO_INT32, 1 - rank->rank, rank->stream));
    if (rank->rank == 0) {
        enqueue_sum(rank, COUNT);
    }
    CHECK_OK(rondo_group_end());
    await_error(rank, RONDO_ERROR_MISMATCH, "deadlock");
}

static void a_deadlock_of_a_group_with_kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(2, both_receive_and_one_sums, 0);
}

static void wait_in_a_chain(struct rank *rank) {
    sleep_milliseconds(rank->rank == 2 ? 1500 : 0);
    trial_run(rank, (struct trial_shape){.kind = TRIAL_SHIFT, .count = 1 << 20, .root = 1});
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = COUNT});
    CHECK_OK(rondo_comm_error(rank->comm));
}

static void a_late_rank_is_no_deadlock(void) {
    run(3, wait_in_a_chain, 0);
}

static void disagree_without_rank_two(struct rank *rank) {
    if (rank->rank < 2) {
        enqueue_sum(rank, COUNT + (size_t)rank->rank);
    }
    await_error(rank, RONDO_ERROR_MISMATCH, "count of call 1");
    rank_barrier(rank);
}

static void a_mismatch_shows_before_all_have_called(void) {
    run(3, disagree_without_rank_two, 0);
}

static void *capture_sum(struct rank *rank, size_t count) {
    gpu_capture_begin(rank->stream);
    enqueue_sum(rank, count);
    return gpu_capture_end(rank->stream);
}

/* Only the kernels can see this one. */
static void replay_different_graphs(struct rank *rank) {
    void *graphs[] = {capture_sum(rank, COUNT), capture_sum(rank, COUNT + 1)};
    rank_barrier(rank);
    GPU(cuGraphLaunch, graphs[rank->rank == 1], rank->stream);
    await_error(rank, RONDO_ERROR_MISMATCH, "rank 1 (");
    CHECK_CONTAINS(rondo_last_error(), "1001 int32");
    GPU(cuGraphExecDestroy, graphs[0]);
    GPU(cuGraphExecDestroy, graphs[1]);
}

static void a_mismatch_between_replays(void) {
    run(3, replay_different_graphs, 0);
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(3, replay_different_graphs, 0);
}

static void *abort_soon(void *comm) {
    sleep_milliseconds(200);
    CHECK_OK(rondo_comm_abort(comm));
    return NULL;
}

/* The caller is stuck in the driver meanwhile, since a free waits for every stream. */
static void abort_under_a_graph(struct rank *rank) {
    void *graph = capture_sum(rank, COUNT);
    if (rank->rank == 0) {
        struct workspace spare = workspace_new(MEMORY_DEVICE, 1);
        GPU(cuGraphLaunch, graph, rank->stream);
        pthread_t aborter;
        CHECK(pthread_create(&aborter, NULL, abort_soon, rank->comm) == 0);
        rank->comm = NULL;
        workspace_free(&spare);
        rank_synchronize(rank);
        pthread_join(aborter, NULL);
        sleep_milliseconds(100);
        GPU(cuGraphLaunch, graph, rank->stream); /* which must neither hang nor fault */
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    GPU(cuGraphExecDestroy, graph);
}

static void an_abort_from_another_thread_with_a_graph_alive(void) {
    run(2, abort_under_a_graph, 0);
}

/* Rank 0 dies with work enqueued, while its peers' kernels write to its inboxes. */
static void lose_rank_zero_at_work(struct rank *rank) {
    const size_t count = full_or_brief(5 << 20, 1 << 19);
    char *data = rank->workspace.base;
    for (size_t call = 0; rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM,
                                           rank->stream) == RONDO_OK;
         call++) {
        if (rank->rank == 0 && call == full_or_brief(45, 9)) {
            raise(SIGKILL);
        }
        if (call % 8 == 7) {
            await_stream_or_error(rank);
        }
    }
    await_error(rank, RONDO_ERROR_PEER, "rank 0 (");
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
}

static void a_rank_killed_at_work_faults_nobody(void) {
    run(3, lose_rank_zero_at_work, 1 << 0);
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(3, lose_rank_zero_at_work, 1 << 0);
}

/* One rank's messages are inline, and the other's are too large for that. */
static void replay_unlike_sizes(struct rank *rank) {
    void *graphs[] = {capture_sum(rank, COUNT), capture_sum(rank, 1 << 20)};
    rank_barrier(rank);
    GPU(cuGraphLaunch, graphs[rank->rank == 1], rank->stream);
    await_error(rank, RONDO_ERROR_MISMATCH, "1048576 int32");
    GPU(cuGraphExecDestroy, graphs[0]);
    GPU(cuGraphExecDestroy, graphs[1]);
}

static void mismatches_with_kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(3, disagree_on_count, 0);
    run(3, replay_different_graphs, 0);
    run(2, replay_unlike_sizes, 0);
}

/* Rank 0's released stream runs on through calls with other data, before rank 1 makes its first. */
static void abort_with_a_message_sent(struct rank *rank) {
    if (rank->rank == 0) {
        for (int value = 1; value <= 4; value++) {
            GPU(cuMemsetD32Async, rank->workspace.base, value, COUNT, rank->stream);
            enqueue_sum(rank, COUNT);
        }
        sleep_milliseconds(200);
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        char *data = rank->workspace.base;
        GPU(cuMemsetD32Async, data, 10, COUNT, rank->stream);
        rondo_all_reduce(rank->comm, data, data, COUNT, RONDO_INT32, RONDO_SUM, rank->stream);
        await_stream_or_error(rank);
        int32_t sum;
        workspace_copy(&rank->workspace, &sum, data, sizeof sum);
        CHECK(sum == 11 || rondo_comm_error(rank->comm) != RONDO_OK);
        rondo_all_reduce(rank->comm, data, data, COUNT, RONDO_INT32, RONDO_SUM, rank->stream);
        await_error(rank, RONDO_ERROR_PEER, "aborted");
    }
    rank_barrier(rank);
}

static void absences_with_kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(3, lose_rank_one, 1 << 1);
    run(2, abort_with_a_message_sent, 0);
    run(2, abort_under_a_graph, 0);
    a_timeout_names_the_late_rank();
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_mismatch_names_its_rank),
        CASE(a_mismatch_with_each_rank_doing_its_share),
        CASE(a_send_and_receive_that_disagree),
        CASE(a_mismatch_on_many_channels_has_its_number),
        CASE(a_receive_that_is_called_off_holds_its_stream),
        CASE(a_killed_rank_is_named),
        CASE(an_abort_releases_the_stream_and_guards_the_buffers),
        CASE(what_was_sent_before_leaving_arrives),
        CASE(a_timeout_names_the_late_rank),
        CASE(a_timeout_tells_a_stopped_rank),
        CASE(a_deadlock_shows_its_cycle),
        CASE(a_deadlock_of_a_group_with_kernels_that_wait),
        CASE(a_late_rank_is_no_deadlock),
        CASE(a_mismatch_shows_before_all_have_called),
        CASE(a_mismatch_between_replays),
        CASE(an_abort_from_another_thread_with_a_graph_alive),
        CASE(a_rank_killed_at_work_faults_nobody),
        CASE(mismatches_with_kernels_that_wait),
        CASE(absences_with_kernels_that_wait),
    };
    return RUN_CASES(cases, argc, argv);
}

/* On a GPU a call has returned before it fails: the error comes later, and the stream is let go. */
#include "support/gpu.h"
#include "support/trial.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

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

static void disagree_on_count(struct rank *rank) {
    GPU(cuMemsetD32Async, rank->workspace.base, 7, COUNT + 2, rank->stream);
    const size_t count = rank->rank == 1 ? COUNT + 1 : COUNT;
    enqueue_sum(rank, count);
    await_error(rank, RONDO_ERROR_MISMATCH, "count of call 1: rank 1 (");
    CHECK_EQUAL(rondo_barrier(rank->comm, rank->stream), RONDO_ERROR_MISMATCH);
    rank_synchronize(rank); /* which ends although nobody aborts */
    int32_t beyond;
    workspace_copy(&rank->workspace, &beyond, rank->workspace.base + count * sizeof beyond,
                   sizeof beyond);
    CHECK_EQUAL(beyond, 7);
}

static void a_mismatch_names_its_rank(void) {
    run(3, disagree_on_count, 0);
}

static void a_mismatch_with_each_rank_doing_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 1);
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

/* Rank 0 has arrived and aborted by the time that rank 1 comes, so its buffer must stay as it is.
 */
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
        enqueue_sum(rank, COUNT);
        await_error(rank, RONDO_ERROR_PEER, "aborted");
    }
    rank_barrier(rank);
    int32_t last;
    workspace_copy(&rank->workspace, &last, rank->workspace.base + (COUNT - 1) * sizeof last,
                   sizeof last);
    CHECK_EQUAL(last, 7);
}

static void an_abort_releases_the_stream_and_guards_the_buffers(void) {
    run(2, abort_first, 0);
}

static void send_and_leave(struct rank *rank) {
    char message[] = "last words";
    char *data = rank->workspace.base;
    if (rank->rank == 0) {
        workspace_copy(&rank->workspace, data, message, sizeof message);
        CHECK_OK(rondo_send(rank->comm, data, sizeof message, RONDO_INT8, 1, rank->stream));
        CHECK_OK(rondo_comm_destroy(rank->comm));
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
    await_error(rank, RONDO_ERROR_PEER, "left");
}

static void what_was_sent_before_leaving_arrives(void) {
    run(2, send_and_leave, 0);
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

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_mismatch_names_its_rank),
        CASE(a_mismatch_with_each_rank_doing_its_share),
        CASE(a_send_and_receive_that_disagree),
        CASE(a_killed_rank_is_named),
        CASE(an_abort_releases_the_stream_and_guards_the_buffers),
        CASE(what_was_sent_before_leaving_arrives),
        CASE(a_timeout_names_the_late_rank),
    };
    return RUN_CASES(cases, argc, argv);
}

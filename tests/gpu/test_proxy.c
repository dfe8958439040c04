/* Device buffers that travel through the proxy, as they do across hosts. */
#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)
#define LARGE (4 * MIB)

enum {
    NOT_READY = 600
};

static void run(const char *hosts, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 64 * MIB,
                          .body = body});
}

/* These use wide elements, whose reference is quick. */
static struct trial_shape shape_of(enum trial_kind kind, size_t bytes) {
    return (struct trial_shape){
        .kind = kind, .type = RONDO_FLOAT64, .count = bytes / sizeof(double) + 3, .root = 1};
}

static void try_all_sizes(struct rank *rank) {
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trial_run(rank, shape_of((enum trial_kind)kind, 1000));
    }
    try_uneven(rank);
    /* Several tiles each, with blocks on either side. */
    struct trial_shape shape = shape_of(TRIAL_REDUCE_SCATTER, 2 * LARGE / (size_t)rank->size);
    shape.op = REFERENCE_PREMUL_SUM;
    shape.in_place = rank->rank == 1;
    trial_run(rank, shape);
    trial_run(rank, shape_of(TRIAL_ALL_GATHER, 2 * LARGE / (size_t)rank->size));
    if (!UNDER_SANITIZER) {
        trial_run(rank, shape_of(TRIAL_ALL_REDUCE, 4 * LARGE)); /* every slot is used again */
    }
}

static void operations_across_hosts(void) {
    run("001", try_all_sizes);
}

static void check_bytes(const struct rank *rank, const char *data, size_t bytes, int expected) {
    for (size_t at = 0; at < bytes; at += MIB / 4) {
        int8_t value;
        workspace_copy(&rank->workspace, &value, data + at, 1);
        CHECK_EQUAL(value, expected + (int)(at / MIB));
    }
}

static void fill_bytes(const struct rank *rank, char *data, size_t bytes, int first) {
    for (size_t at = 0; at < bytes; at += MIB) {
        GPU(cuMemsetD8Async, data + at, first + (int)(at / MIB), MIB, rank->stream);
    }
}

/* Replays alternate with direct calls, which rank 1 alone makes. */
static void replay_a_star(struct rank *rank) {
    const size_t bytes = 2 * LARGE + MIB;
    char *sent = workspace_take(&rank->workspace, bytes);
    char *shared = workspace_take(&rank->workspace, bytes);
    char *received = workspace_take(&rank->workspace, 3 * bytes);
    void *graph = NULL;
    for (int round = 0; round < 3; round++) {
        fill_bytes(rank, sent, bytes, 10 * round + rank->rank);
        fill_bytes(rank, shared, bytes, rank->rank == 2 ? round : 99);
        const bool calls_directly = round == 1 && rank->rank == 1;
        if (round == 0) {
            gpu_capture_begin(rank->stream);
        }
        if (round == 0 || calls_directly) {
            rondo_group_start();
            rondo_broadcast(rank->comm, shared, shared, bytes, RONDO_INT8, 2, rank->stream);
            for (int peer = 0; peer < rank->size; peer++) {
                if ((peer == 0) != (rank->rank == 0)) {
                    char *place = received + (size_t)peer * bytes;
                    rondo_send(rank->comm, sent, bytes, RONDO_INT8, peer, rank->stream);
                    rondo_recv(rank->comm, place, bytes, RONDO_INT8, peer, rank->stream);
                }
            }
            CHECK_OK(rondo_group_end());
        }
        if (round == 0) {
            graph = gpu_capture_end(rank->stream);
        }
        if (round == 2) {
            sleep_milliseconds(600); /* in which a proxy without a graph would end */
        }
        if (!calls_directly) {
            GPU(cuGraphLaunch, graph, rank->stream);
        }
        rank_synchronize(rank);
        check_bytes(rank, shared, bytes, round);
        for (int peer = 0; peer < rank->size; peer++) {
            if ((peer == 0) != (rank->rank == 0)) {
                check_bytes(rank, received + (size_t)peer * bytes, bytes, 10 * round + peer);
            }
        }
    }
    GPU(cuGraphExecDestroy, graph);
    CHECK_EVENTUALLY(count_threads_named("rondo-proxy") == 0);
}

static void replays_among_direct_calls(void) {
    run("011", replay_a_star);
}

static void disagree_by_one(struct rank *rank) {
    char *data = rank->workspace.base;
    const size_t count = 2 * LARGE + (size_t)rank->rank;
    GPU(cuMemsetD8Async, data, 1, count, rank->stream);
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT8, RONDO_SUM, rank->stream));
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "all_reduce of 8388609 int8");
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
    check_bytes(rank, data, MIB, 1);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
    check_bytes(rank, data, MIB, -1);
    CHECK_EVENTUALLY(count_threads_named("rondo-proxy") == 0);
}

static void a_signature_has_the_whole_count(void) {
    setenv("RONDO_HOLD_STREAMS", "100", 1);
    run("01", disagree_by_one);
}

/* Rank 0 has finished by then, so after a capture nothing shows that it has made the call. */
static void break_a_chain(struct rank *rank) {
    gpu_capture_begin(rank->stream);
    CHECK_OK(rondo_barrier(rank->comm, rank->stream));
    void *graph = gpu_capture_end(rank->stream);
    GPU(cuGraphLaunch, graph, rank->stream);
    rank_synchronize(rank);
    GPU(cuGraphExecDestroy, graph);
    char *data = rank->workspace.base;
    if (rank->rank != 1) {
        CHECK_OK(rondo_broadcast(rank->comm, data, data, 8, RONDO_INT32, 0, rank->stream));
    }
    if (rank->rank == 3) {
        CHECK_OK(rondo_comm_set_timeout(rank->comm, 1));
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
        CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_TIMEOUT, "(root 0)) for rank 2 (");
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
}

static void a_rank_that_has_finished_is_not_blamed(void) {
    setenv("RONDO_ALGO", "broadcast:chain", 1);
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    setenv("RONDO_HOLD_STREAMS", "100", 1);
    run("0123", break_a_chain);
}

static void sum_on_many_ranks(struct rank *driver) {
    enum {
        SIZE = 65
    };
    static const int devices[SIZE] = {0};
    rondo_comm *comms[SIZE];
    CHECK_OK(rondo_comm_create_all(comms, SIZE, devices));
    int32_t *values = (int32_t *)driver->workspace.base;
    GPU(cuMemsetD32Async, values, 3, SIZE, driver->stream);
    rondo_group_start();
    for (int i = 0; i < SIZE; i++) {
        rondo_all_reduce(comms[i], &values[i], &values[i], 1, RONDO_INT32, RONDO_SUM,
                         driver->stream);
    }
    CHECK_OK(rondo_group_end());
    rank_synchronize(driver);
    for (int i = 0; i < SIZE; i++) {
        int32_t sum;
        workspace_copy(&driver->workspace, &sum, &values[i], sizeof sum);
        CHECK_EQUAL(sum, 3 * SIZE);
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void more_ranks_than_inboxes_can_serve(void) {
    if (UNDER_SANITIZER) {
        test_skip("hundreds of threads are too slow under a sanitizer");
    }
    unsetenv("RONDO_GPU_SCHEDULE");
    run_job(&(struct job){
        .size = 1, .memory = MEMORY_DEVICE, .without_comm = true, .body = sum_on_many_ranks});
}

enum {
    BATCHED_RANKS = 66, /* the fewest whose transfers can need more queues than a kernel has */
    MOST_TRANSFERS = 16
};

/*
 * Rank 1 has 130 queues, and so runs in batches. Rank 0 has 129, and its last send to rank 1 does
 * not fit its first kernel. That kernel waits for a send in rank 1's last batch.
 */
static int count_transfers(int sender, int receiver) {
    if (sender == 0 && receiver == 1) {
        return MOST_TRANSFERS;
    }
    if (sender == 1 || receiver == 1) {
        return sender != receiver;
    }
    return (sender == 0 || receiver == 0) && sender + receiver != 2;
}

static int32_t value_of(int sender, int receiver, int index) {
    return 1 + (sender * BATCHED_RANKS + receiver) * MOST_TRANSFERS + index;
}

static void mix_batches_with_a_long_queue(struct rank *rank) {
    int32_t values[BATCHED_RANKS][MOST_TRANSFERS];
    for (int peer = 0; peer < rank->size; peer++) {
        for (int i = 0; i < MOST_TRANSFERS; i++) {
            values[peer][i] = value_of(rank->rank, peer, i);
        }
    }
    int32_t *sent = (int32_t *)workspace_take(&rank->workspace, sizeof values);
    int32_t *received = (int32_t *)workspace_take(&rank->workspace, sizeof values);
    workspace_copy(&rank->workspace, sent, values, sizeof values);
    rondo_group_start();
    for (int peer = 0; peer < rank->size; peer++) {
        const int start = peer * MOST_TRANSFERS;
        for (int i = 0; i < count_transfers(rank->rank, peer); i++) {
            rondo_send(rank->comm, sent + start + i, 1, RONDO_INT32, peer, rank->stream);
        }
        for (int i = 0; i < count_transfers(peer, rank->rank); i++) {
            rondo_recv(rank->comm, received + start + i, 1, RONDO_INT32, peer, rank->stream);
        }
    }
    CHECK_OK(rondo_group_end());
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, values, received, sizeof values);
    for (int peer = 0; peer < rank->size; peer++) {
        for (int i = 0; i < count_transfers(peer, rank->rank); i++) {
            CHECK_EQUAL(values[peer][i], value_of(peer, rank->rank, i));
        }
    }
}

static void all_ranks_take_a_group_in_one_order(void) {
    if (UNDER_SANITIZER || !gpu_is_simulated()) {
        test_skip("so many processes are too slow under a sanitizer, and too large for a GPU");
    }
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run_job(&(struct job){.size = BATCHED_RANKS,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = MIB,
                          .body = mix_batches_with_a_long_queue});
}

static void choose_differently(struct rank *rank) {
    setenv("RONDO_GPU_SCHEDULE", rank->rank == 1 ? "proxy" : "auto", 1);
    CHECK_FAILS(rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, rank->device, NULL),
                RONDO_ERROR_MISMATCH, "RONDO_GPU_SCHEDULE");
}

static void ranks_must_choose_the_same_path(void) {
    run_job(&(struct job){.size = 2,
                          .hosts = "00",
                          .memory = MEMORY_DEVICE,
                          .without_comm = true,
                          .body = choose_differently});
}

static void rest_between_calls(struct rank *rank) {
    int32_t *data = (int32_t *)rank->workspace.base;
    for (int round = 0; round < 2; round++) {
        CHECK_EVENTUALLY(count_threads_named("rondo-proxy") == 0);
        /* Rank 0's call cannot end before the barrier, so its proxy must be there. */
        if (rank->rank == 1) {
            rank_barrier(rank);
        }
        CHECK_OK(rondo_all_reduce(rank->comm, data, data, 1, RONDO_INT32, RONDO_SUM, rank->stream));
        if (rank->rank == 0) {
            CHECK_EQUAL(count_threads_named("rondo-proxy"), 1);
            rank_barrier(rank);
        }
        rank_synchronize(rank); /* the trial uses the same memory */
        trial_run(rank, shape_of(TRIAL_ALL_REDUCE, 8));
    }
}

static void an_idle_proxy_ends(void) {
    run("01", rest_between_calls);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(operations_across_hosts),
        CASE(replays_among_direct_calls),
        CASE(a_signature_has_the_whole_count),
        CASE(more_ranks_than_inboxes_can_serve),
        CASE(ranks_must_choose_the_same_path),
        CASE(an_idle_proxy_ends),
        CASE(a_rank_that_has_finished_is_not_blamed),
        CASE(all_ranks_take_a_group_in_one_order),
    };
    return RUN_CASES(cases, argc, argv);
}

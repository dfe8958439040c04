/* Ranks of one context offer their buffers for use in place. Some faults need many channels. */
#include "algo/algo.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>

enum {
    SMALL = 100,
    LARGE = GPU_SMALLEST_OFFER / sizeof(uint64_t)
};

/* With few hardware queues, as under MPS, a call would not return before its sibling's. */
static void run(int size, void (*body)(struct rank *)) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    run_job(&(struct job){.size = size,
                          .threads_per_process = size,
                          .shares_one_gpu = true,
                          .memory = MEMORY_DEVICE,
                          .body = body});
}

/* ---- Collectives ---- */

/* A queue offers only once in a kernel, so rank 1 declines the second call, and rank 0 does not. */
static void try_around_the_smallest_offer(struct rank *rank) {
    struct trial_shape shape = {.type = RONDO_UINT64, .count = LARGE - 1};
    trial_run(rank, shape);
    struct trial trials[2];
    for (size_t i = 0; i < LENGTH(trials); i++) {
        shape.count = LARGE + i;
        shape.misalignment = rank->rank == 1;
        shape.seed = i + 1;
        trials[i] = trial_prepare(rank, shape);
    }
    CHECK_OK(rank->rank == 1 ? rondo_group_start() : RONDO_OK);
    CHECK_OK(trial_issue(&trials[0], rank->stream));
    CHECK_OK(trial_issue(&trials[1], rank->stream));
    CHECK_OK(rank->rank == 1 ? rondo_group_end() : RONDO_OK);
    rank_synchronize(rank);
    trial_verify(&trials[0]);
    trial_verify(&trials[1]);
    rank_barrier(rank);
}

static void around_the_smallest_offer(void) {
    run(2, try_around_the_smallest_offer);
}

/* At these sizes the plan over links has more channels than the one in place. */
static void try_small_calls(struct rank *rank) {
    for (uint64_t seed = 0; seed < 4; seed++) {
        trial_run(rank, (struct trial_shape){
                            .type = RONDO_FLOAT32, .count = 4096, .in_place = true, .seed = seed});
    }
    try_each_kind_once(rank, 4099);
    rank_barrier(rank);
}

static void small_calls_that_are_forced_to_offer(void) {
    setenv("RONDO_ALGO", "mapped", 1);
    run(4, try_small_calls);
}

/* ---- Transfers ---- */

/* Between ranks 0 and 1. Its 32-bit words all hold `value`. */
struct transfer {
    int sender;
    size_t count;
    uint32_t value;
    uint32_t *data;
};

static struct transfer transfer_of(struct rank *rank, int sender, size_t count, uint32_t value) {
    struct transfer transfer = {.sender = sender, .count = count, .value = value};
    transfer.data = (uint32_t *)workspace_take(&rank->workspace, count * sizeof(uint64_t));
    GPU(cuMemsetD32Async, transfer.data, rank->rank == sender ? value : 0, 2 * count, rank->stream);
    rank_synchronize(rank);
    return transfer;
}

static void issue(const struct rank *rank, struct transfer transfer) {
    const int peer = 1 - rank->rank;
    CHECK_OK(rank->rank == transfer.sender ? rondo_send(rank->comm, transfer.data, transfer.count,
                                                        RONDO_UINT64, peer, rank->stream)
                                           : rondo_recv(rank->comm, transfer.data, transfer.count,
                                                        RONDO_UINT64, peer, rank->stream));
}

/* After an error the stream would stay held. */
static void verify(const struct rank *rank, struct transfer transfer) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK ||
                     GPU_RESULT(cuStreamQuery, rank->stream) == 0);
    CHECK_OK(rondo_comm_error(rank->comm));
    uint32_t *found = malloc(2 * transfer.count * sizeof *found);
    CHECK(found);
    workspace_copy(&rank->workspace, found, transfer.data, transfer.count * sizeof(uint64_t));
    for (size_t i = 0; i < 2 * transfer.count; i++) {
        CHECK_THAT(found[i] == transfer.value, "word %zu is %u", i, found[i]);
    }
    free(found);
}

/* Each large send has a send in the opposite direction before it, still buffered, or beside it. */
static void send_both_ways(struct rank *rank) {
    const struct transfer small[] = {transfer_of(rank, 1, SMALL, 1),
                                     transfer_of(rank, 1, SMALL, 2)};
    const struct transfer large[] = {transfer_of(rank, 0, LARGE, 3), transfer_of(rank, 0, LARGE, 4),
                                     transfer_of(rank, 0, LARGE + 1, 5),
                                     transfer_of(rank, 1, LARGE + LARGE / 2, 6)};
    rank_barrier(rank);
    if (rank->rank < 2) {
        issue(rank, small[0]);
        issue(rank, large[0]);

        issue(rank, rank->rank == 1 ? small[1] : large[1]);
        issue(rank, rank->rank == 1 ? large[1] : small[1]);

        CHECK_OK(rondo_group_start());
        issue(rank, large[2]);
        issue(rank, large[3]);
        CHECK_OK(rondo_group_end());
        for (size_t i = 0; i < LENGTH(large); i++) {
            verify(rank, small[i % 2]);
            verify(rank, large[i]);
        }
    }
    rank_barrier(rank);
}

/* With two ranks the two directions share their channels, and with three they do not. */
static void a_send_in_place_leaves_the_opposite_link_alone(void) {
    run(2, send_both_ways);
    run(3, send_both_ways);
}

/* ---- A rank that offers looks only at answers, and one whose call is small only at links ---- */

static void expect_mismatch(const struct rank *rank) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "524288 uint64");
    rank_barrier(rank);
    CHECK_OK(rondo_comm_revoke(rank->comm));
    rank_synchronize(rank);
    rank_barrier(rank);
}

static void disagree_on_a_transfer(struct rank *rank, int sender) {
    const struct transfer transfer = transfer_of(rank, sender, rank->rank == 0 ? SMALL : LARGE, 1);
    rank_barrier(rank);
    issue(rank, transfer);
    expect_mismatch(rank);
}

static void send_too_little(struct rank *rank) {
    disagree_on_a_transfer(rank, 0);
}

static void send_too_much(struct rank *rank) {
    disagree_on_a_transfer(rank, 1);
}

/* Only kernels can compare replays. The root has the small count, and waits for nobody. */
static void replay_unlike_broadcasts(struct rank *rank) {
    char *data = rank->workspace.base;
    void *graph = NULL;
    for (int turn = 0; turn < rank->size; turn++) {
        rank_barrier(rank);
        if (turn == rank->rank) {
            gpu_capture_begin(rank->stream);
            CHECK_OK(rondo_broadcast(rank->comm, data, data, rank->rank == 0 ? SMALL : LARGE,
                                     RONDO_UINT64, 0, rank->stream));
            graph = gpu_capture_end(rank->stream);
        }
    }
    rank_barrier(rank);
    GPU(cuGraphLaunch, graph, rank->stream);
    expect_mismatch(rank);
    GPU(cuGraphExecDestroy, graph);
}

static void a_mismatch_between_a_small_call_and_an_offer(void) {
    run(2, send_too_little);
    run(2, send_too_much);
    run(2, replay_unlike_broadcasts);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(around_the_smallest_offer),
        CASE(small_calls_that_are_forced_to_offer),
        CASE(a_send_in_place_leaves_the_opposite_link_alone),
        CASE(a_mismatch_between_a_small_call_and_an_offer),
    };
    return RUN_CASES(cases, argc, argv);
}

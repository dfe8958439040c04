/* The overlaps that the host resolves, but a device refuses. */
#include "support/expect.h"
#include "support/gpu.h"

enum {
    COUNT = 1000
};

static rondo_status pass_on_own_copy(const struct rank *rank, int32_t *data) {
    const int peer = 1 - rank->rank;
    rondo_group_start();
    rondo_send(rank->comm, data, COUNT, RONDO_INT32, rank->rank, rank->stream);
    rondo_recv(rank->comm, data + COUNT, COUNT, RONDO_INT32, rank->rank, rank->stream);
    rondo_send(rank->comm, data + COUNT, COUNT, RONDO_INT32, peer, rank->stream);
    rondo_recv(rank->comm, data + 2 * (size_t)COUNT, COUNT, RONDO_INT32, peer, rank->stream);
    return rondo_group_end();
}

/* Rank 0 sends on the first communicator, and rank 1 on the second. */
static rondo_status swap(const struct rank *rank, rondo_comm *second, int32_t *data,
                         rondo_stream receive_stream) {
    rondo_comm *const comms[] = {rank->comm, second};
    const int peer = 1 - rank->rank;
    rondo_group_start();
    rondo_send(comms[rank->rank], data, COUNT, RONDO_INT32, peer, rank->stream);
    rondo_recv(comms[peer], data, COUNT, RONDO_INT32, peer, receive_stream);
    return rondo_group_end();
}

static void overlap_in_many_ways(struct rank *rank) {
    int32_t *data = (int32_t *)workspace_take(&rank->workspace, sizeof *data * 3 * COUNT);
    rondo_comm *second;
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &second, NULL));
    CHECK_FAILS(rondo_all_to_all(rank->comm, data, data + 1, COUNT, RONDO_INT32, rank->stream),
                RONDO_ERROR_ARGUMENT, "overlap, but not as in place");
    CHECK_FAILS(pass_on_own_copy(rank, data), RONDO_ERROR_ARGUMENT,
                "overlaps the input (sendbuff) of send");
    CHECK_FAILS(swap(rank, second, data, gpu_stream_new()), RONDO_ERROR_ARGUMENT,
                "on another communicator");

    GPU(cuMemsetD32Async, data, rank->rank, COUNT, rank->stream);
    CHECK_OK(swap(rank, second, data, rank->stream));
    rank_synchronize(rank);
    int32_t last;
    workspace_copy(&rank->workspace, &last, data + COUNT - 1, sizeof last);
    CHECK_EQUAL(last, 1 - rank->rank);
    CHECK_OK(rondo_comm_destroy(second));
}

static void overlaps_without_a_remedy_are_refused(void) {
    run_job(&(struct job){.size = 2, .body = overlap_in_many_ways, .memory = MEMORY_DEVICE});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(overlaps_without_a_remedy_are_refused)};
    return RUN_CASES(cases, argc, argv);
}

/* On a device, an exchange in place is accepted, and other overlaps are refused. */
#include "support/expect.h"

enum {
    COUNT = 1000
};

static rondo_status shift(const struct rank *rank, const int32_t *input, int32_t *output) {
    const int peer = 1 - rank->rank;
    rondo_group_start();
    rondo_send(rank->comm, input, COUNT, RONDO_INT32, peer, rank->stream);
    rondo_recv(rank->comm, output, COUNT, RONDO_INT32, peer, rank->stream);
    return rondo_group_end();
}

/* As nccl-tests' alltoallv does in place: both kinds of block are packed from one address. */
static rondo_status exchange_unevenly(const struct rank *rank, int32_t *data) {
    const int32_t *input = data;
    rondo_group_start();
    for (int peer = 0; peer < rank->size; peer++) {
        const size_t sent = 100 + 300 * (size_t)rank->rank + 10 * (size_t)peer;
        const size_t received = 100 + 300 * (size_t)peer + 10 * (size_t)rank->rank;
        rondo_send(rank->comm, input, sent, RONDO_INT32, peer, rank->stream);
        rondo_recv(rank->comm, data, received, RONDO_INT32, peer, rank->stream);
        input += sent;
        data += received;
    }
    return rondo_group_end();
}

static void overlap_in_many_ways(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    const size_t counts[] = {COUNT, COUNT};
    int32_t *a = (int32_t *)workspace_take(&rank->workspace, sizeof *a * 3 * COUNT);

    CHECK_FAILS(rondo_all_to_all(comm, a, a + 1, COUNT, RONDO_INT32, rank->stream),
                RONDO_ERROR_ARGUMENT, "overlap, but not as in place");
    CHECK_FAILS(
        rondo_all_to_all_v(comm, a, counts, NULL, a + 1, counts, NULL, RONDO_INT32, rank->stream),
        RONDO_ERROR_ARGUMENT, "of all_to_all_v");
    CHECK_FAILS(rondo_all_gather_v(comm, a + 1, a, counts, NULL, RONDO_INT32, rank->stream),
                RONDO_ERROR_ARGUMENT, "of all_gather_v");
    CHECK_FAILS(shift(rank, a, a + 1), RONDO_ERROR_ARGUMENT,
                "overlaps the input (sendbuff) of send");

    CHECK_OK(rondo_all_to_all(comm, a, a, COUNT, RONDO_INT32, rank->stream));
    CHECK_OK(rondo_all_to_all_v(comm, a, counts, NULL, a, counts, NULL, RONDO_INT32, rank->stream));
    CHECK_OK(rondo_all_gather_v(comm, a + (size_t)rank->rank * COUNT, a, counts, NULL, RONDO_INT32,
                                rank->stream));
    CHECK_OK(shift(rank, a, a));
    CHECK_OK(exchange_unevenly(rank, a));
    rank_synchronize(rank);
    CHECK_OK(rondo_comm_error(comm));
}

static void only_exchanges_in_place_are_accepted(void) {
    run_job(&(struct job){.size = 2, .body = overlap_in_many_ways, .memory = MEMORY_DEVICE});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(only_exchanges_in_place_are_accepted)};
    return RUN_CASES(cases, argc, argv);
}

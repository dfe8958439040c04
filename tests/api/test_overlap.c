/* Buffers that overlap give the right result, or are refused before anything is sent. */
#include "support/keyed.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_RANKS = 8,
    LARGE = 150001 /* several batches of tiles, and enough to be lent */
};

static const size_t counts_to_try[] = {1, 300, 20000, LARGE};

static int32_t value_of(int rank, size_t index) {
    return rank * 10000000 + (int32_t)index;
}

static int32_t *take(struct rank *rank, size_t count) {
    int32_t *data = (int32_t *)workspace_take(&rank->workspace, count * sizeof *data);
    for (size_t i = 0; i < count; i++) {
        data[i] = value_of(rank->rank, i);
    }
    return data;
}

static void check_block(const int32_t *block, size_t count, int from_rank, size_t from_index) {
    for (size_t i = 0; i < count; i++) {
        CHECK_THAT(block[i] == value_of(from_rank, from_index + i),
                   "element %zu of %zu from rank %d is %d", i, count, from_rank, block[i]);
    }
}

static rondo_status end_group(bool as_request) {
    if (!as_request) {
        return rondo_group_end();
    }
    rondo_request *request;
    const rondo_status status = rondo_group_end_async(&request);
    return status == RONDO_OK ? finish(request) : status;
}

/* ---- All-to-all ---- */

enum way {
    BLOCKING,
    AS_REQUEST,
    BY_KEY,
    WAY_COUNT
};

static void exchange(struct rank *rank, enum way way, const int32_t *input, int32_t *output,
                     size_t count) {
    const rondo_key key = RONDO_KEY_INIT("even");
    rondo_request *request;
    if (way == BY_KEY) {
        CHECK_OK(rondo_keyed_all_to_all(keyed_of(rank), &key, input, output, count, RONDO_INT32,
                                        NULL, &request));
        CHECK_OK(finish(request));
    } else if (way == AS_REQUEST) {
        rondo_group_start();
        rondo_all_to_all(rank->comm, input, output, count, RONDO_INT32, NULL);
        CHECK_OK(end_group(true));
    } else {
        CHECK_OK(rondo_all_to_all(rank->comm, input, output, count, RONDO_INT32, NULL));
    }
}

/* First all are in place. Then each rank is in place, apart, or off by an element either way. */
static void exchange_evenly(struct rank *rank) {
    for (size_t round = 0; round < 2 * LENGTH(counts_to_try); round++) {
        const size_t count = counts_to_try[round / 2];
        const size_t whole = (size_t)rank->size * count;
        const ptrdiff_t shifts[] = {0, (ptrdiff_t)whole, 1, -1};
        for (enum way way = 0; way < WAY_COUNT; way++) {
            rank->workspace.used = 0;
            int32_t *input = take(rank, 2 * whole + 1) + 1;
            int32_t *output = input + (round % 2 ? shifts[(rank->rank + way) % 4] : 0);
            exchange(rank, way, input, output, count);
            for (int peer = 0; peer < rank->size; peer++) {
                check_block(output + (size_t)peer * count, count, peer,
                            1 + (size_t)rank->rank * count);
            }
        }
    }
}

static void all_to_all_on_one_host(void) {
    for (int size = 1; size <= 4; size++) {
        run_job(&(struct job){.size = size,
                              .body = exchange_evenly,
                              .memory = size == 3 ? MEMORY_MALLOC : MEMORY_SHARED});
    }
}

static void all_to_all_across_hosts(void) {
    setenv("RONDO_ALGO", "direct", 1);
    run_job(&(struct job){.size = 3, .body = exchange_evenly, .hosts = "012"});
    setenv("RONDO_ALGO", "relay", 1);
    run_job(&(struct job){
        .size = 5, .body = exchange_evenly, .hosts = "00112", .memory = MEMORY_SHARED});
}

static size_t uneven_count(int from, int to, size_t unit) {
    return (size_t)((2 * from + 3 * to + 1) % 4) * unit / 2;
}

static void exchange_unevenly_in_place(struct rank *rank, enum way way, size_t unit) {
    size_t sent[MOST_RANKS];
    size_t received[MOST_RANKS];
    for (int peer = 0; peer < rank->size; peer++) {
        sent[peer] = uneven_count(rank->rank, peer, unit);
        received[peer] = uneven_count(peer, rank->rank, unit);
    }
    rank->workspace.used = 0;
    int32_t *data = take(rank, 2 * (size_t)rank->size * unit);
    if (way == BY_KEY) {
        const rondo_key key = RONDO_KEY_INIT("uneven");
        rondo_request *request;
        CHECK_OK(rondo_keyed_all_to_all_v(keyed_of(rank), &key, data, sent, NULL, data, received,
                                          NULL, RONDO_INT32, NULL, &request));
        CHECK_OK(finish(request));
    } else {
        rondo_group_start();
        rondo_all_to_all_v(rank->comm, data, sent, NULL, data, received, NULL, RONDO_INT32, NULL);
        CHECK_OK(end_group(way == AS_REQUEST));
    }
    for (int peer = 0; peer < rank->size; data += received[peer++]) {
        size_t start = 0;
        for (int before = 0; before < rank->rank; before++) {
            start += uneven_count(peer, before, unit);
        }
        check_block(data, received[peer], peer, start);
    }
}

static void gather_from_the_front(struct rank *rank, size_t count) {
    const size_t counts[MOST_RANKS] = {count, count, count, count};
    rank->workspace.used = 0;
    int32_t *data = take(rank, (size_t)rank->size * count);
    CHECK_OK(rondo_all_gather_v(rank->comm, data, data, counts, NULL, RONDO_INT32, NULL));
    for (int peer = 0; peer < rank->size; peer++) {
        check_block(data + (size_t)peer * count, count, peer, 0);
    }
}

static void shift_one_buffer(struct rank *rank, size_t count, bool receives_first) {
    const int left = (rank->rank + rank->size - 1) % rank->size;
    rank->workspace.used = 0;
    int32_t *data = take(rank, count);
    rondo_group_start();
    if (receives_first) {
        rondo_recv(rank->comm, data, count, RONDO_INT32, left, NULL);
    }
    rondo_send(rank->comm, data, count, RONDO_INT32, (rank->rank + 1) % rank->size, NULL);
    if (!receives_first) {
        rondo_recv(rank->comm, data, count, RONDO_INT32, left, NULL);
    }
    CHECK_OK(end_group(receives_first));
    check_block(data, count, left, 0);
}

static void transfer_over_one_buffer(struct rank *rank) {
    for (size_t i = 0; i < LENGTH(counts_to_try); i++) {
        for (enum way way = 0; way < WAY_COUNT; way++) {
            exchange_unevenly_in_place(rank, way, counts_to_try[i]);
        }
        gather_from_the_front(rank, counts_to_try[i]);
        shift_one_buffer(rank, counts_to_try[i], false);
        shift_one_buffer(rank, counts_to_try[i], true);
    }
}

static void sends_read_what_was_there_before(void) {
    run_job(&(struct job){.size = 1, .body = transfer_over_one_buffer});
    run_job(&(struct job){.size = 4, .body = transfer_over_one_buffer, .memory = MEMORY_SHARED});
    run_job(&(struct job){.size = 3, .body = transfer_over_one_buffer, .hosts = "011"});
}

/* ---- What is refused ---- */

static void be_refused(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    rondo_comm *other;
    CHECK_OK(rondo_comm_split(comm, 0, 0, &other, NULL));
    const int peer = (rank->rank + 1) % rank->size;
    const size_t counts[] = {4, 4, 4};
    const size_t touching[] = {0, 4, 7};
    int32_t *a = take(rank, 12);
    int32_t *b = take(rank, 12);

    CHECK_FAILS(rondo_all_to_all_v(comm, a, counts, NULL, b, counts, touching, RONDO_INT32, NULL),
                RONDO_ERROR_ARGUMENT, "output (recvbuff) of all_to_all_v from rank 2 (16 bytes");
    CHECK_FAILS(rondo_all_gather_v(comm, b + 4, b, counts, touching, RONDO_INT32, NULL),
                RONDO_ERROR_ARGUMENT, "output (recvbuff) of all_gather_v from rank 1");
    const rondo_key key = RONDO_KEY_INIT("touching");
    rondo_request *request;
    CHECK_FAILS(rondo_keyed_all_gather_v(keyed_of(rank), &key, a, b, counts, touching, RONDO_INT32,
                                         NULL, &request),
                RONDO_ERROR_ARGUMENT, "overlaps");

    rondo_group_start();
    rondo_all_reduce(comm, a, a, 12, RONDO_INT32, RONDO_SUM, NULL);
    rondo_send(comm, a + 11, 1, RONDO_INT32, peer, NULL);
    CHECK_FAILS(end_group(false), RONDO_ERROR_ARGUMENT, "overlaps the input (sendbuff) of send");

    rondo_group_start();
    rondo_all_reduce(comm, a, b, 12, RONDO_INT32, RONDO_SUM, NULL);
    rondo_broadcast(other, b, b, 12, RONDO_INT32, 0, NULL);
    CHECK_FAILS(end_group(true), RONDO_ERROR_ARGUMENT, "on another communicator");

    rondo_group_start();
    rondo_all_to_all_v(comm, a, counts, NULL, b, counts, NULL, RONDO_INT32, NULL);
    rondo_all_to_all_v(comm, b, counts, NULL, a, counts, NULL, RONDO_INT32, NULL);
    CHECK_FAILS(end_group(false), RONDO_ERROR_ARGUMENT, "separate buffers or separate groups");

    check_block(a, 12, rank->rank, 0);
    check_block(b, 12, rank->rank, 0);
    shift_one_buffer(rank, 3, false);
    check_usable(comm);
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "touching", NULL)));
    CHECK_OK(rondo_comm_destroy(other));
}

static void refusals_leave_everything_as_it_was(void) {
    run_job(&(struct job){.size = 3, .body = be_refused});
}

/* ---- Overlaps that harm nothing ---- */

static void reduce_then_broadcast_the_sum(struct rank *rank, size_t count, bool as_request) {
    int32_t *a = take(rank, count);
    int32_t *b = take(rank, count);
    rondo_group_start();
    rondo_all_reduce(rank->comm, a, a, count, RONDO_INT32, RONDO_MAX, NULL);
    rondo_broadcast(rank->comm, a, b, count, RONDO_INT32, 0, NULL);
    CHECK_OK(end_group(as_request));
    check_block(b, count, 1, 0);
}

static void share_a_source(struct rank *rank, rondo_comm *other, size_t count, bool as_request) {
    int32_t *a = take(rank, count);
    int32_t *b = rank->rank == 0 ? a : take(rank, count);
    int32_t *c = rank->rank == 0 ? a : take(rank, count);
    rondo_group_start();
    rondo_broadcast(rank->comm, a, a, count, RONDO_INT32, 0, NULL);
    rondo_broadcast(other, b, b, count, RONDO_INT32, 0, NULL);
    if (rank->rank == 0) {
        rondo_send(rank->comm, c, count, RONDO_INT32, 1, NULL);
    } else {
        rondo_recv(rank->comm, c, count, RONDO_INT32, 0, NULL);
    }
    CHECK_OK(end_group(as_request));
    check_block(a, count, 0, 0);
    check_block(b, count, 0, 0);
    check_block(c, count, 0, 0);
}

static void copy_then_reduce(struct rank *rank, rondo_comm *alone, size_t count, bool as_request) {
    int32_t *a = take(rank, count);
    int32_t *b = take(rank, count + 1) + 1;
    rondo_group_start();
    rondo_send(rank->comm, a, count, RONDO_INT32, rank->rank, NULL);
    rondo_recv(rank->comm, b, count, RONDO_INT32, rank->rank, NULL);
    rondo_all_reduce(rank->comm, b, b, count, RONDO_INT32, RONDO_MAX, NULL);
    rondo_all_reduce(rank->comm, a, a, count, RONDO_INT32, RONDO_MIN, NULL);
    rondo_all_reduce(alone, a, a, count, RONDO_INT32, RONDO_SUM, NULL);
    CHECK_OK(end_group(as_request));
    check_block(a, count, 0, 0);
    check_block(b, count, 1, 0);
}

static void copy_then_send(struct rank *rank, size_t count, bool as_request) {
    const int peer = 1 - rank->rank;
    int32_t *a = take(rank, count + 1) + 1;
    int32_t *b = take(rank, count);
    int32_t *c = take(rank, count);
    rondo_group_start();
    rondo_send(rank->comm, a, count, RONDO_INT32, rank->rank, NULL);
    rondo_recv(rank->comm, b, count, RONDO_INT32, rank->rank, NULL);
    rondo_send(rank->comm, b, count, RONDO_INT32, peer, NULL);
    rondo_recv(rank->comm, c, count, RONDO_INT32, peer, NULL);
    CHECK_OK(end_group(as_request));
    check_block(c, count, peer, 1);
}

static void overlap_harmlessly(struct rank *rank) {
    rondo_comm *other;
    rondo_comm *alone;
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &other, NULL));
    CHECK_OK(rondo_comm_split(rank->comm, rank->rank, 0, &alone, NULL));
    for (size_t round = 0; round < 2 * LENGTH(counts_to_try); round++) {
        rank->workspace.used = 0;
        reduce_then_broadcast_the_sum(rank, counts_to_try[round / 2], round % 2);
        share_a_source(rank, other, counts_to_try[round / 2], round % 2);
        copy_then_send(rank, counts_to_try[round / 2], round % 2);
        copy_then_reduce(rank, alone, counts_to_try[round / 2], round % 2);
    }
    CHECK_OK(rondo_comm_destroy(other));
    CHECK_OK(rondo_comm_destroy(alone));
}

static void harmless_overlaps_are_accepted(void) {
    run_job(&(struct job){.size = 2, .body = overlap_harmlessly, .memory = MEMORY_SHARED});
}

static void the_ranks_of_one_thread_may_share_a_result(void) {
    rondo_comm *comms[3];
    CHECK_OK(rondo_comm_create_all(
        comms, 3, (int[]){RONDO_DEVICE_HOST, RONDO_DEVICE_HOST, RONDO_DEVICE_HOST}));
    int32_t values[3] = {1, 2, 3};
    int32_t sum = 0;
    int32_t copy = 7;
    rondo_group_start();
    for (int rank = 0; rank < 3; rank++) {
        rondo_all_gather(comms[rank], &values[rank], values, 1, RONDO_INT32, NULL);
        rondo_broadcast(comms[rank], &copy, &copy, 1, RONDO_INT32, 1, NULL);
    }
    CHECK_OK(rondo_group_end());
    rondo_group_start();
    for (int rank = 0; rank < 3; rank++) {
        rondo_all_reduce(comms[rank], &values[rank], &sum, 1, RONDO_INT32, RONDO_SUM, NULL);
    }
    CHECK_OK(rondo_group_end());
    CHECK(sum == 6 && copy == 7);

    rondo_group_start();
    for (int rank = 0; rank < 3; rank++) {
        rondo_all_reduce(comms[rank], &sum, &sum, 1, RONDO_INT32, RONDO_SUM, NULL);
    }
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "overlaps");
    for (int rank = 0; rank < 3; rank++) {
        CHECK_OK(rondo_comm_destroy(comms[rank]));
    }
}

/* Comparing every pair of these would run into the harness's deadline. */
static void queue_many(struct rank *rank) {
    const size_t count = 100000;
    int32_t *data = take(rank, count + 1);
    rondo_group_start();
    for (size_t i = 0; i < count; i++) {
        rondo_send(rank->comm, data, count, RONDO_INT32, 1 - rank->rank, NULL);
        rondo_recv(rank->comm, data + i, 1, RONDO_INT32, 1 - rank->rank, NULL);
    }
    rondo_all_reduce(rank->comm, data + count - 1, data + count, 1, RONDO_INT32, RONDO_SUM, NULL);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "input (sendbuff) of all_reduce");
}

static void a_huge_group_is_checked(void) {
    run_job(&(struct job){.size = 2, .body = queue_many});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(all_to_all_on_one_host),           CASE(all_to_all_across_hosts),
        CASE(sends_read_what_was_there_before), CASE(refusals_leave_everything_as_it_was),
        CASE(harmless_overlaps_are_accepted),   CASE(the_ranks_of_one_thread_may_share_a_result),
        CASE(a_huge_group_is_checked),
    };
    return RUN_CASES(cases, argc, argv);
}

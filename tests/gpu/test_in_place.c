/* Exchanges that overwrite what they send, however they are spelled. */
#include "support/expect.h"
#include "support/gpu.h"

#include <stdlib.h>

#define MIB ((size_t)1 << 20)

enum {
    RANKS = 3,
    SMALL = 1001,
    BLOCKS = 2 * RANKS /* in the buffer, which leaves room for uneven ones */
};

/* One buffer, which a call changes, and what it should hold afterwards. */
struct exchange {
    const struct rank *rank;
    size_t count; /* of a block */
    int32_t *data;
    int32_t *expected;
};

typedef void exchange_function(struct exchange *exchange);

static int32_t first_value(int rank, size_t index) {
    return (int32_t)(index * RANKS) + rank;
}

static size_t bytes_of(const struct exchange *exchange) {
    return BLOCKS * exchange->count * sizeof(int32_t);
}

static void fill(struct exchange *exchange) {
    for (size_t i = 0; i < BLOCKS * exchange->count; i++) {
        exchange->expected[i] = first_value(exchange->rank->rank, i);
    }
    workspace_copy(&exchange->rank->workspace, exchange->data, exchange->expected,
                   bytes_of(exchange));
}

static struct exchange prepare(const struct rank *rank, size_t count) {
    struct exchange exchange = {
        .rank = rank, .count = count, .data = (int32_t *)rank->workspace.base};
    exchange.expected = malloc(bytes_of(&exchange));
    CHECK(exchange.expected);
    fill(&exchange);
    return exchange;
}

static void expect(struct exchange *exchange, size_t to, int sender, size_t from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        exchange->expected[to + i] = first_value(sender, from + i);
    }
}

static void verify(const struct exchange *exchange) {
    int32_t *found = malloc(bytes_of(exchange));
    CHECK(found);
    rank_synchronize(exchange->rank);
    workspace_copy(&exchange->rank->workspace, found, exchange->data, bytes_of(exchange));
    for (size_t i = 0; i < BLOCKS * exchange->count; i++) {
        CHECK_THAT(found[i] == exchange->expected[i], "element %zu is %d, not %d", i, found[i],
                   exchange->expected[i]);
    }
    free(found);
}

static int next_rank(const struct rank *rank) {
    return (rank->rank + 1) % RANKS;
}

static int previous_rank(const struct rank *rank) {
    return (rank->rank + RANKS - 1) % RANKS;
}

/* ---- The spellings ---- */

static void expect_all_to_all(struct exchange *exchange) {
    const size_t count = exchange->count;
    for (int peer = 0; peer < RANKS; peer++) {
        expect(exchange, (size_t)peer * count, peer, (size_t)exchange->rank->rank * count, count);
    }
}

static void all_to_all(struct exchange *exchange) {
    const struct rank *rank = exchange->rank;
    CHECK_OK(rondo_all_to_all(rank->comm, exchange->data, exchange->data, exchange->count,
                              RONDO_INT32, rank->stream));
    expect_all_to_all(exchange);
}

static void sends_and_receives(struct exchange *exchange) {
    const struct rank *rank = exchange->rank;
    CHECK_OK(rondo_group_start());
    for (int peer = 0; peer < RANKS; peer++) {
        int32_t *block = exchange->data + (size_t)peer * exchange->count;
        CHECK_OK(rondo_recv(rank->comm, block, exchange->count, RONDO_INT32, peer, rank->stream));
        CHECK_OK(rondo_send(rank->comm, block, exchange->count, RONDO_INT32, peer, rank->stream));
    }
    CHECK_OK(rondo_group_end());
    expect_all_to_all(exchange);
}

static size_t uneven_count(const struct exchange *exchange, int sender, int receiver) {
    return exchange->count * (size_t)(1 + 3 * sender + receiver) / 5;
}

/* As in nccl-tests, both kinds of block are packed from one address. */
static void uneven_all_to_all(struct exchange *exchange) {
    const struct rank *rank = exchange->rank;
    size_t sent[RANKS];
    size_t received[RANKS];
    size_t to = 0;
    for (int peer = 0; peer < RANKS; peer++) {
        sent[peer] = uneven_count(exchange, rank->rank, peer);
        received[peer] = uneven_count(exchange, peer, rank->rank);
        size_t from = 0;
        for (int earlier = 0; earlier < rank->rank; earlier++) {
            from += uneven_count(exchange, peer, earlier);
        }
        expect(exchange, to, peer, from, received[peer]);
        to += received[peer];
    }
    CHECK_OK(rondo_all_to_all_v(rank->comm, exchange->data, sent, NULL, exchange->data, received,
                                NULL, RONDO_INT32, rank->stream));
}

static void all_gather_from_an_odd_place(struct exchange *exchange) {
    const struct rank *rank = exchange->rank;
    const size_t count = exchange->count;
    const size_t counts[RANKS] = {count, count, count};
    CHECK_OK(rondo_all_gather_v(rank->comm, exchange->data + 1, exchange->data, counts, NULL,
                                RONDO_INT32, rank->stream));
    for (int peer = 0; peer < RANKS; peer++) {
        expect(exchange, (size_t)peer * count, peer, 1, count);
    }
}

static void a_send_and_then_a_broadcast(struct exchange *exchange) {
    const struct rank *rank = exchange->rank;
    const size_t count = exchange->count;
    int32_t *data = exchange->data;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_send(rank->comm, data, count, RONDO_INT32, next_rank(rank), rank->stream));
    CHECK_OK(rondo_broadcast(rank->comm, data, data, count, RONDO_INT32, 1, rank->stream));
    CHECK_OK(rondo_recv(rank->comm, data + count, count, RONDO_INT32, previous_rank(rank),
                        rank->stream));
    CHECK_OK(rondo_group_end());
    expect(exchange, 0, 1, 0, count);
    expect(exchange, count, previous_rank(rank), 0, count);
}

static exchange_function *const spellings[] = {all_to_all, sends_and_receives, uneven_all_to_all,
                                               all_gather_from_an_odd_place,
                                               a_send_and_then_a_broadcast};

/* ---- The cases ---- */

static void run(int threads_per_process, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = RANKS,
                          .threads_per_process = threads_per_process,
                          .shares_one_gpu = threads_per_process > 1,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 64 * MIB,
                          .body = body});
}

static void exchange_once(const struct rank *rank, exchange_function *spelling, size_t count) {
    struct exchange exchange = prepare(rank, count);
    spelling(&exchange);
    verify(&exchange);
    free(exchange.expected);
}

/* The large count takes several tiles. */
static void try_each_spelling(struct rank *rank) {
    for (size_t i = 0; i < LENGTH(spellings); i++) {
        exchange_once(rank, spellings[i], SMALL);
        exchange_once(rank, spellings[i], full_or_brief(2 * MIB, MIB / 16) + 1);
    }
}

static void among_processes(void) {
    run(1, try_each_spelling);
}

/* Out of place, the last would be large enough for peers to use its buffer directly. */
static void try_a_larger_one_too(struct rank *rank) {
    try_each_spelling(rank);
    exchange_once(rank, all_to_all, MIB / RANKS + 1);
}

static void within_one_context(void) {
    run(RANKS, try_a_larger_one_too);
}

static void replay_each_spelling(struct rank *rank) {
    for (size_t i = 0; i < LENGTH(spellings); i++) {
        struct exchange exchange = prepare(rank, SMALL);
        gpu_capture_begin(rank->stream);
        spellings[i](&exchange);
        void *graph = gpu_capture_end(rank->stream);
        for (int replay = 0; replay < 2; replay++) {
            free(prepare(rank, SMALL).expected);
            GPU(cuGraphLaunch, graph, rank->stream);
            verify(&exchange);
        }
        GPU(cuGraphExecDestroy, graph);
        free(exchange.expected);
    }
}

static void in_a_graph(void) {
    run(1, replay_each_spelling);
}

static rondo_status shift(const struct exchange *exchange, rondo_stream send_stream,
                          rondo_stream receive_stream) {
    const struct rank *rank = exchange->rank;
    rondo_group_start();
    rondo_send(rank->comm, exchange->data, exchange->count, RONDO_INT32, next_rank(rank),
               send_stream);
    rondo_recv(rank->comm, exchange->data, exchange->count, RONDO_INT32, previous_rank(rank),
               receive_stream);
    return rondo_group_end();
}

/* The first shift's stream is held, so a copy for the second that did not wait would be stale. */
static void shift_on_other_streams(struct rank *rank) {
    rondo_stream first = gpu_stream_new();
    rondo_stream second = gpu_stream_new();
    struct exchange exchange = prepare(rank, SMALL);
    atomic_uint *flag = gpu_stream_hold(first);
    CHECK_OK(shift(&exchange, first, first));
    CHECK_OK(shift(&exchange, second, rank->stream));
    sleep_milliseconds(50);
    *flag = 1;
    expect(&exchange, 0, next_rank(rank), 0, SMALL);
    verify(&exchange);
    free(exchange.expected);
}

static void the_copy_follows_earlier_operations(void) {
    run(1, shift_on_other_streams);
}

static void exchange_without_memory(struct rank *rank) {
    if (!gpu_is_simulated() || count_gpus() < RANKS) {
        test_skip("it fills a simulated GPU for each rank");
    }
    struct exchange exchange = prepare(rank, SMALL);
    const size_t free_bytes = gpu_free_bytes();
    char *rest = NULL;
    GPU(cuMemAlloc_v2, &rest, free_bytes - SMALL);
    CHECK_FAILS(shift(&exchange, rank->stream, rank->stream), RONDO_ERROR_CUDA,
                "a copy of what a group sends and also overwrites: out of memory");
    GPU(cuMemFree_v2, rest);

    CHECK_OK(shift(&exchange, rank->stream, rank->stream));
    expect(&exchange, 0, previous_rank(rank), 0, SMALL);
    verify(&exchange);
    CHECK_EQUAL(gpu_free_bytes(), free_bytes);
    free(exchange.expected);
    rank_barrier(rank);
}

static void the_copy_needs_memory_and_gives_it_back(void) {
    run(1, exchange_without_memory);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(among_processes),
        CASE(within_one_context),
        CASE(in_a_graph),
        CASE(the_copy_follows_earlier_operations),
        CASE(the_copy_needs_memory_and_gives_it_back),
    };
    return RUN_CASES(cases, argc, argv);
}

/* All-to-alls that cross the network as one message from each host to each rank. */
#include "sim/jobs.h"
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"
#include "support/trial.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    LARGEST_PART = 8192,
    BLOCK_BYTES = 5 * LARGEST_PART, /* which takes two channels */
    MOST_RANKS = 16
};

static const struct cluster four_by_four = {.hosts = 4, .gpus = 4};
static const struct cluster three_and_two = {.hosts = 2, .gpus = 3, .missing_ranks = 1, .sms = 8};
static const struct cluster two_by_two = {.hosts = 2, .gpus = 2};

/* ---- An exchange, in which every pair has a size and bytes of its own ---- */

struct exchange {
    const struct rank *rank;
    int round;
    size_t most_bytes;
    char *input;
    char *output;
};

static size_t size_of(const struct exchange *exchange, int sender, int receiver) {
    return exchange->most_bytes >> (unsigned)(sender * 5 + receiver * 3 + exchange->round) % 15;
}

static char byte_of(const struct exchange *exchange, int sender, int receiver, size_t at) {
    return (char)((size_t)(exchange->round * 101 + sender * 17 + receiver * 7) + at % 251);
}

static void fill(const struct exchange *exchange) {
    static char block[BLOCK_BYTES];
    const struct rank *rank = exchange->rank;
    for (int peer = 0; peer < rank->size; peer++) {
        const size_t bytes = size_of(exchange, rank->rank, peer);
        for (size_t at = 0; at < bytes; at++) {
            block[at] = byte_of(exchange, rank->rank, peer, at);
        }
        workspace_copy(&rank->workspace, exchange->input + (size_t)peer * BLOCK_BYTES, block,
                       bytes);
    }
}

static struct exchange prepare(struct rank *rank, int round, size_t most_bytes) {
    const size_t bytes = (size_t)rank->size * BLOCK_BYTES;
    const struct exchange exchange = {rank, round, most_bytes,
                                      workspace_take(&rank->workspace, bytes),
                                      workspace_take(&rank->workspace, bytes)};
    fill(&exchange);
    return exchange;
}

static void send_to(const struct exchange *exchange, int peer) {
    const struct rank *rank = exchange->rank;
    CHECK_OK(rondo_send(rank->comm, exchange->input + (size_t)peer * BLOCK_BYTES,
                        size_of(exchange, rank->rank, peer), RONDO_INT8, peer, rank->stream));
}

static void receive_from(const struct exchange *exchange, int peer) {
    const struct rank *rank = exchange->rank;
    CHECK_OK(rondo_recv(rank->comm, exchange->output + (size_t)peer * BLOCK_BYTES,
                        size_of(exchange, peer, rank->rank), RONDO_INT8, peer, rank->stream));
}

static void issue(const struct exchange *exchange) {
    rondo_group_start();
    for (int peer = 0; peer < exchange->rank->size; peer++) {
        send_to(exchange, peer);
        receive_from(exchange, peer);
    }
    CHECK_OK(rondo_group_end());
}

static void verify(const struct exchange *exchange) {
    static char block[BLOCK_BYTES];
    const struct rank *rank = exchange->rank;
    rank_synchronize(rank);
    for (int peer = 0; peer < rank->size; peer++) {
        const size_t bytes = size_of(exchange, peer, rank->rank);
        workspace_copy(&rank->workspace, block, exchange->output + (size_t)peer * BLOCK_BYTES,
                       bytes);
        for (size_t at = 0; at < bytes; at++) {
            CHECK_EQUAL(block[at], byte_of(exchange, peer, rank->rank, at));
        }
    }
}

/* ---- Counts of messages ---- */

static void exchange_as_a_collective(struct rank *rank) {
    trial_run(rank,
              (struct trial_shape){.kind = TRIAL_ALL_TO_ALL, .type = RONDO_INT32, .count = 16});
    rank_barrier(rank);
}

static void a_small_all_to_all_takes_48_messages(void) {
    CHECK_EQUAL(count_sent(job_on(four_by_four, exchange_as_a_collective)).messages, 48);
}

/* A host waits only a second for a late rank, so the graph is launched when all are ready. */
static void exchange_once(struct rank *rank) {
    const struct exchange exchange = prepare(rank, 0, LARGEST_PART);
    gpu_capture_begin(rank->stream);
    issue(&exchange);
    void *graph = gpu_capture_end(rank->stream);
    rank_barrier(rank);
    GPU(cuGraphLaunch, graph, rank->stream);
    verify(&exchange);
    GPU(cuGraphExecDestroy, graph);
}

static void check_48_messages(struct cluster cluster) {
    if (UNDER_SANITIZER) {
        test_skip("a sanitizer makes some of 16 ranks late too often");
    }
    CHECK_EQUAL(count_sent(job_on(cluster, exchange_once)).messages, 48);
}

static void so_does_a_group_of_small_sends(void) {
    on_each_network(check_48_messages, four_by_four, TCP | GPUDIRECT);
}

static void without_pxn_each_send_is_a_message(void) {
    CHECK_EQUAL(count_sent(job_on(two_by_two, exchange_once)).messages, 4);
    setenv("NCCL_PXN_DISABLE", "1", 1);
    CHECK_EQUAL(count_sent(job_on(two_by_two, exchange_once)).messages, 8);
}

/* ---- Order ---- */

enum {
    ROUNDS = 24
};

/* Nothing waits between the rounds, so a bundle can overtake what has gone alone. */
static void mix_small_and_large(struct rank *rank) {
    struct exchange exchanges[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const bool is_large = round % 3 == 1;
        exchanges[round] = prepare(rank, round, is_large ? BLOCK_BYTES : LARGEST_PART >> round % 7);
    }
    for (int round = 0; round < ROUNDS; round++) {
        issue(&exchanges[round]);
    }
    for (int round = 0; round < ROUNDS; round++) {
        verify(&exchanges[round]);
    }
}

static void check_mixture(struct cluster cluster) {
    struct job job = job_on(cluster, mix_small_and_large);
    job.workspace_bytes = (size_t)ROUNDS * 2 * MOST_RANKS * BLOCK_BYTES;
    const uint64_t without_relays = ROUNDS * 2 * 3 * 2;
    CHECK(count_sent(job).messages < without_relays);
}

static void relayed_and_direct_sends_keep_their_order(void) {
    on_each_network(check_mixture, three_and_two, TCP | GPUDIRECT);
}

/* ---- Ranks that spell it otherwise ---- */

/* The first host relays, and has left by the time that the others come to receive. */
static void receive_late_and_one_by_one(struct rank *rank) {
    const struct exchange exchange = prepare(rank, 1, 100);
    const bool is_on_first_host = rank->rank < two_by_two.gpus;
    rank_barrier(rank);
    if (is_on_first_host) {
        issue(&exchange);
        verify(&exchange);
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    for (int peer = 0; !is_on_first_host && peer < rank->size; peer++) {
        if (peer != rank->rank) {
            send_to(&exchange, peer);
        }
    }
    rank_barrier(rank);
    if (is_on_first_host) {
        return;
    }
    rondo_group_start();
    send_to(&exchange, rank->rank);
    receive_from(&exchange, rank->rank);
    CHECK_OK(rondo_group_end());
    for (int peer = rank->size - 1; peer >= 0; peer--) {
        if (peer != rank->rank) {
            receive_from(&exchange, peer);
        }
    }
    verify(&exchange);
}

static void a_receiver_may_spell_it_otherwise(void) {
    CHECK_EQUAL(count_sent(job_on(two_by_two, receive_late_and_one_by_one)).messages, 2 + 4);
}

/* Rank 1 needs rank 0's send to the other host before it does anything. */
static void wait_for_the_roots_send(struct rank *rank) {
    const struct exchange exchange = prepare(rank, 2, 100);
    if (rank->rank == 0) {
        issue(&exchange);
    } else if (rank->rank > 1) {
        receive_from(&exchange, 0);
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        receive_from(&exchange, 0);
    }
    if (rank->rank == 0) {
        verify(&exchange);
    } else {
        send_to(&exchange, 0);
        rank_synchronize(rank);
    }
}

static void a_send_does_not_need_a_third_rank(void) {
    run_on(two_by_two, wait_for_the_roots_send);
}

/* Rank 0 is from then on one group ahead of rank 1, which a collective keeps from catching up. */
static void count_groups_differently(struct rank *rank) {
    const struct exchange exchanges[] = {prepare(rank, 4, 100), prepare(rank, 5, 100)};
    rank_barrier(rank);
    if (rank->rank == 1) {
        rondo_group_start();
    }
    issue(&exchanges[0]);
    issue(&exchanges[1]);
    if (rank->rank == 1) {
        CHECK_OK(rondo_group_end());
    }
    for (int round = 0; round < 3; round++) {
        CHECK_OK(rondo_barrier(rank->comm, rank->stream));
        issue(&exchanges[0]);
    }
    verify(&exchanges[0]);
    verify(&exchanges[1]);
}

static void a_host_that_waits_in_vain_stops_relaying(void) {
    setenv("NCCL_DEBUG", "INFO", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    run_on(two_by_two, count_groups_differently);
    CHECK_EQUAL(occurrences(capture_end(capture), "rank 0 relays no more grouped sends"), 1);
}

/* ---- Faults ---- */

static void expect_failure(struct rank *rank, rondo_status status, const char *text) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), status, text);
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
}

/* The others have one round more than it can have taken part in. */
static void lose_a_relay(struct rank *rank) {
    const struct exchange exchange = prepare(rank, 3, 1000);
    for (int round = 0; round < 4 + (rank->rank != 1); round++) {
        issue(&exchange);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        raise(SIGKILL);
    }
    expect_failure(rank, RONDO_ERROR_PEER, "rank 1 (");
}

static void check_death(struct cluster cluster) {
    struct job job = job_on(cluster, lose_a_relay);
    job.dying_ranks = 1U << 1;
    run_job(&job);
}

static void a_dead_relay_is_named(void) {
    setenv("RONDO_HOLD_STREAMS", "600", 1);
    on_each_network(check_death, two_by_two, TCP | GPUDIRECT);
}

static void expect_another_size(struct rank *rank) {
    const struct exchange exchange = prepare(rank, 0, 0);
    rank_barrier(rank);
    rondo_group_start();
    for (int peer = 0; peer < rank->size; peer++) {
        send_to(&exchange, peer);
        const size_t bytes = rank->rank == 3 && peer == 0 ? BLOCK_BYTES : 0;
        CHECK_OK(rondo_recv(rank->comm, exchange.output, bytes, RONDO_INT8, peer, rank->stream));
    }
    CHECK_OK(rondo_group_end());
    if (rank->rank == 3) {
        expect_failure(rank, RONDO_ERROR_MISMATCH, "sent a transfer of 0 int8, but rank 3 (");
    }
    rank_barrier(rank);
    if (rank->comm) {
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
    }
}

static void a_part_has_its_signature(void) {
    setenv("RONDO_HOLD_STREAMS", "600", 1);
    CHECK(count_sent(job_on(two_by_two, expect_another_size)).messages <= 4);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_small_all_to_all_takes_48_messages),
        CASE(so_does_a_group_of_small_sends),
        CASE(without_pxn_each_send_is_a_message),
        CASE(relayed_and_direct_sends_keep_their_order),
        CASE(a_receiver_may_spell_it_otherwise),
        CASE(a_send_does_not_need_a_third_rank),
        CASE(a_host_that_waits_in_vain_stops_relaying),
        CASE(a_dead_relay_is_named),
        CASE(a_part_has_its_signature),
    };
    return RUN_CASES(cases, argc, argv);
}

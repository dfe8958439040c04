/* Sends and receives with tags: how they match, and how they fail. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/plugins.h"
#include "support/reference.h"
#include "support/scale.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SMALL = 100,
    LARGE = 600 << 10,                /* several slots, and enough for zero-copy */
    LONGER_THAN_A_REPORT_TAKES = 3000 /* milliseconds */
};

/* A message whose bytes follow from its sender and its number. */
struct message {
    unsigned char *data;
    size_t bytes;
    int source;
    rondo_request *request;
};

/* Each message is a stretch of this. Sanitizers check whole copies much faster than single bytes.
 */
static unsigned char noise[LARGE + 4096];

static const unsigned char *bytes_of(int sender, int number) {
    return noise + (size_t)number * 8 + sender;
}

static struct message blank(struct rank *rank, size_t bytes) {
    struct message message = {(unsigned char *)workspace_take(&rank->workspace, bytes), bytes, -2,
                              NULL};
    memset(message.data, 0xee, bytes);
    return message;
}

static struct message filled(struct rank *rank, size_t bytes, int number) {
    struct message message = blank(rank, bytes);
    memcpy(message.data, bytes_of(rank->rank, number), bytes);
    return message;
}

static void check_message(const struct message *message, int sender, int number) {
    CHECK_EQUAL(message->source, sender);
    CHECK_THAT(memcmp(message->data, bytes_of(sender, number), message->bytes) == 0,
               "message %d from rank %d is wrong", number, sender);
}

static rondo_status send(const struct rank *rank, const struct message *message, int peer,
                         uint32_t tag) {
    return rondo_send_tagged(rank->comm, message->data, message->bytes, RONDO_UINT8, peer, tag);
}

static rondo_status receive(const struct rank *rank, struct message *message, int peer,
                            uint32_t tag) {
    return rondo_recv_tagged(rank->comm, message->data, message->bytes, RONDO_UINT8, peer, tag,
                             &message->source);
}

static void start_send(const struct rank *rank, struct message *message, int peer, uint32_t tag) {
    rondo_group_start();
    send(rank, message, peer, tag);
    CHECK_OK(rondo_group_end_async(&message->request));
}

static void start_receive(const struct rank *rank, struct message *message, int peer,
                          uint32_t tag) {
    rondo_group_start();
    receive(rank, message, peer, tag);
    CHECK_OK(rondo_group_end_async(&message->request));
}

static rondo_status finish(struct message *message) {
    const rondo_status status = rondo_request_wait(message->request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(message->request);
    return status;
}

static void run(int size, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size, .body = body});
}

/* ---- Matching ---- */

enum {
    SHUFFLED = 24, /* more than a link holds */
    SHUFFLED_TAGS = 8
};

static size_t size_of(int number) {
    static const size_t sizes[] = {0, 40, 41, 4096, 16383, 16384, LARGE + 3};
    return sizes[number % (int)LENGTH(sizes)];
}

/* Message n has tag n % 8. Tags are received last to first, and each one's messages in order. */
static void exchange_shuffled(struct rank *rank) {
    const int next = (rank->rank + 1) % rank->size;
    const int previous = (rank->rank + rank->size - 1) % rank->size;
    struct message sent[SHUFFLED];
    for (int number = 0; number < SHUFFLED; number++) {
        sent[number] = filled(rank, size_of(number), number);
        start_send(rank, &sent[number], next, UINT32_MAX - (uint32_t)number % SHUFFLED_TAGS);
    }
    check_usable(rank->comm);
    for (int tag = SHUFFLED_TAGS - 1; tag >= 0; tag--) {
        for (int number = tag; number < SHUFFLED; number += SHUFFLED_TAGS) {
            struct message received = blank(rank, size_of(number));
            CHECK_OK(receive(rank, &received, previous, UINT32_MAX - (uint32_t)tag));
            check_message(&received, previous, number);
        }
    }
    for (int number = 0; number < SHUFFLED; number++) {
        CHECK_OK(finish(&sent[number]));
    }
}

static void tags_match_in_any_order(void) {
    run(1, exchange_shuffled);
    run(3, exchange_shuffled);
    run_job(&(struct job){.size = 2, .body = exchange_shuffled, .memory = MEMORY_SHARED});
}

static void tags_match_through_a_plugin(void) {
    use_strict_plugin(12);
    run_job(&(struct job){.size = 2, .body = exchange_shuffled, .hosts = "01"});
}

static void exchange_in_one_group(struct rank *rank) {
    const int peer = rank->size - 1 - rank->rank; /* the middle rank's is itself */
    struct message sent[SHUFFLED];
    struct message received[SHUFFLED];
    rondo_group_start();
    for (int number = 0; number < SHUFFLED; number++) {
        sent[number] = filled(rank, size_of(number), number);
        received[number] = blank(rank, size_of(number));
        CHECK_OK(receive(rank, &received[number], peer, 5));
        CHECK_OK(send(rank, &sent[number], peer, 5));
    }
    struct message swapped = filled(rank, LARGE, 0);
    CHECK_OK(receive(rank, &swapped, peer, 6));
    CHECK_OK(send(rank, &swapped, peer, 6));
    CHECK_OK(rondo_group_end());
    for (int number = 0; number < SHUFFLED; number++) {
        check_message(&received[number], peer, number);
    }
    check_message(&swapped, peer, 0);
}

static void a_group_keeps_its_order_and_may_swap_in_place(void) {
    run(3, exchange_in_one_group);
}

static void serve_all(struct rank *rank) {
    enum {
        ROUNDS = 6
    };
    for (int number = 0; number < 2 * ROUNDS; number++) {
        const uint32_t tag = number >= ROUNDS;
        const size_t bytes = tag ? LARGE : SMALL;
        rank->workspace.used = 0;
        if (rank->rank != 0) {
            const struct message message = filled(rank, bytes, number);
            CHECK_OK(send(rank, &message, 0, tag));
        }
    }
    for (uint32_t tag = 0; rank->rank == 0 && tag < 2; tag++) {
        int counts[4] = {0};
        for (int turn = 0; turn < ROUNDS * (rank->size - 1); turn++) {
            rank->workspace.used = 0;
            struct message message = blank(rank, tag ? LARGE : SMALL);
            CHECK_OK(receive(rank, &message, RONDO_ANY_RANK, tag));
            CHECK(message.source > 0 && message.source < rank->size);
            check_message(&message, message.source, (int)tag * ROUNDS + counts[message.source]++);
        }
    }
}

/* The senders leave as they finish. */
static void a_receive_from_any_rank_tells_its_source(void) {
    run(4, serve_all);
}

enum {
    MIXED_RANKS = 4,
    MIXED_TAGS = 7,   /* each has its size */
    MIXED_COPIES = 2, /* of each tag, from every rank to every rank */
    MIXED_CALLS = 2 * MIXED_RANKS * MIXED_TAGS * MIXED_COPIES
};

struct mixed_call {
    bool is_send;
    int peer;
    uint32_t tag;
    struct message message;
};

static void shuffle_calls(struct mixed_call *calls, unsigned seed) {
    for (int i = 0; i < MIXED_CALLS; i++) {
        const int place = rand_r(&seed) % (i + 1);
        calls[i] = calls[place];
        calls[place] = (struct mixed_call){.is_send = i % 2,
                                           .peer = i / 2 % MIXED_RANKS,
                                           .tag = (uint32_t)(i / 2 / MIXED_RANKS % MIXED_TAGS)};
    }
}

/* Even tags are received from any rank. Collectives run among the transfers. */
static void start_mixed_calls(struct rank *rank, struct mixed_call *calls) {
    int sent[MIXED_RANKS][MIXED_TAGS] = {0};
    for (struct mixed_call *call = calls; call < calls + MIXED_CALLS; call++) {
        const size_t bytes = size_of((int)call->tag);
        if (call->is_send) {
            call->message = filled(rank, bytes, sent[call->peer][call->tag]++);
            start_send(rank, &call->message, call->peer, call->tag);
        } else {
            call->message = blank(rank, bytes);
            start_receive(rank, &call->message, call->tag % 2 ? call->peer : RONDO_ANY_RANK,
                          call->tag);
        }
        if ((call - calls) % 40 == 0) {
            check_usable(rank->comm);
        }
    }
}

static void mix_at_random(struct rank *rank) {
    for (unsigned round = 0; round < (scale_is_long() ? 200 : 2); round++) {
        struct mixed_call calls[MIXED_CALLS] = {0};
        shuffle_calls(calls, round * MIXED_RANKS + (unsigned)rank->rank);
        rank->workspace.used = 0;
        start_mixed_calls(rank, calls);
        int received[MIXED_RANKS][MIXED_TAGS] = {0};
        for (struct mixed_call *call = calls; call < calls + MIXED_CALLS; call++) {
            CHECK_OK(finish(&call->message));
            if (!call->is_send) {
                const int source = call->tag % 2 ? call->peer : call->message.source;
                CHECK(source >= 0 && source < MIXED_RANKS);
                check_message(&call->message, source, received[source][call->tag]++);
            }
        }
        rank_barrier(rank);
        test_report_progress();
    }
}

static void calls_in_a_random_order_keep_each_tag_in_order(void) {
    struct job job = {.size = MIXED_RANKS, .body = mix_at_random};
    run_job(&job);
    job.memory = MEMORY_SHARED;
    run_job(&job);
}

static void take_turns(struct rank *rank) {
    struct message message = filled(rank, SMALL, 0);
    for (int turn = 0; rank->rank != 0 && turn < 4; turn++) {
        CHECK_OK(send(rank, &message, 0, 0));
    }
    rank_barrier(rank);
    for (int turn = 0, last = 0; rank->rank == 0 && turn < 8; turn++) {
        CHECK_OK(receive(rank, &message, RONDO_ANY_RANK, 0));
        CHECK(turn == 0 || turn % 2 == 0 || message.source != last);
        last = message.source;
    }
}

static void no_sender_is_starved(void) {
    run_job(&(struct job){.size = 3, .body = take_turns, .hosts = "000"});
}

static void mix_with_untagged(struct rank *rank) {
    const int peer = 1 - rank->rank;
    struct message tagged = blank(rank, SMALL);
    start_receive(rank, &tagged, RONDO_ANY_RANK, 0);
    const struct message first = filled(rank, SMALL, 1);
    struct message plain = blank(rank, SMALL);
    CHECK_OK(rondo_send(rank->comm, first.data, SMALL, RONDO_UINT8, peer, NULL));
    CHECK_OK(rondo_recv(rank->comm, plain.data, SMALL, RONDO_UINT8, peer, NULL));
    plain.source = peer;
    check_message(&plain, peer, 1);
    const struct message second = filled(rank, SMALL, 2);
    CHECK_OK(send(rank, &second, peer, 0));
    CHECK_OK(finish(&tagged));
    check_message(&tagged, peer, 2);
}

static void tagged_and_untagged_transfers_never_meet(void) {
    run(2, mix_with_untagged);
}

static void give_bad_arguments(struct rank *rank) {
    struct message message = blank(rank, SMALL);
    CHECK_FAILS(send(rank, &message, RONDO_ANY_RANK, 0), RONDO_ERROR_ARGUMENT, "peer is -1");
    CHECK_FAILS(receive(rank, &message, -2, 0), RONDO_ERROR_ARGUMENT, "peer is -2");
    CHECK_FAILS(receive(rank, &message, 1, 0), RONDO_ERROR_ARGUMENT, "peer is 1");
    CHECK_FAILS(rondo_recv(rank->comm, message.data, 1, RONDO_INT8, RONDO_ANY_RANK, NULL),
                RONDO_ERROR_ARGUMENT, "peer is -1");
    rondo_group_start();
    receive(rank, &message, RONDO_ANY_RANK, 0);
    receive(rank, &message, 0, 1);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "of recv from any rank");
    CHECK_FAILS(rondo_request_cancel(NULL), RONDO_ERROR_ARGUMENT, "request is NULL");
    start_receive(rank, &message, 0, 0);
    CHECK_FAILS(rondo_request_set_timeout(message.request, -1), RONDO_ERROR_ARGUMENT, "is -1 s");
    rondo_request_free(message.request);
    check_usable(rank->comm);
}

static void bad_arguments_are_refused(void) {
    run(1, give_bad_arguments);
}

/* ---- Canceling ---- */

static void cancel_receives(struct rank *rank) {
    const int peer = 1 - rank->rank;
    struct message unwanted = blank(rank, SMALL);
    struct message wanted = blank(rank, SMALL);
    struct message forgotten = blank(rank, LARGE);
    start_receive(rank, &unwanted, peer, 1);
    start_receive(rank, &wanted, peer, 1);
    start_receive(rank, &forgotten, RONDO_ANY_RANK, 2);
    sleep_milliseconds(200);
    const double since = test_clock_milliseconds();
    CHECK_OK(rondo_request_cancel(unwanted.request));
    CHECK_FAILS(finish(&unwanted), RONDO_ERROR_CANCELED,
                "recv with tag 1 (transfer of 100 uint8) was canceled");
    CHECK_ELAPSED(since, 0, 1);
    rank_barrier(rank);

    struct message sent = filled(rank, SMALL, 0);
    start_send(rank, &sent, peer, 1);
    CHECK_OK(rondo_request_cancel(sent.request));
    CHECK_OK(finish(&sent));
    CHECK_OK(finish(&wanted));
    check_message(&wanted, peer, 0);
    CHECK(unwanted.source == -2 && unwanted.data[0] == 0xee);

    CHECK_OK(rondo_comm_finalize(rank->comm));
    CHECK_FAILS(finish(&forgotten), RONDO_ERROR_CANCELED, "was finalized or destroyed");
    rank_barrier(rank);
}

static void a_receive_can_be_canceled(void) {
    run(2, cancel_receives);
}

static void outlast_the_peer(struct rank *rank) {
    if (rank->rank == 1) {
        return;
    }
    const struct capture capture = capture_begin(STDERR_FILENO);
    struct message idle = blank(rank, SMALL);
    start_receive(rank, &idle, 1, 0);
    CHECK_EVENTUALLY(rondo_request_test(idle.request) != RONDO_IN_PROGRESS);
    CHECK_FAILS(finish(&idle), RONDO_ERROR_PEER, "destroyed the communicator and left");
    CHECK_OK(rondo_comm_error(rank->comm));
    CHECK(strcmp(capture_end(capture), "") == 0);
}

static void an_idle_receive_outlasts_its_peer_quietly(void) {
    run(2, outlast_the_peer);
}

static void abort_with_work(struct rank *rank) {
    struct message sent = filled(rank, LARGE, 0);
    struct message received = blank(rank, LARGE);
    if (rank->rank == 0) {
        start_send(rank, &sent, 1, 0);
        start_receive(rank, &received, RONDO_ANY_RANK, 0);
        CHECK_OK(rondo_comm_abort(rank->comm));
        CHECK_FAILS(finish(&sent), RONDO_ERROR_ABORTED, "aborted");
        CHECK_FAILS(finish(&received), RONDO_ERROR_ABORTED, "aborted");
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        CHECK_FAILS(receive(rank, &received, 0, 0), RONDO_ERROR_PEER, "aborted the communicator");
    }
}

static void an_abort_ends_tagged_transfers(void) {
    run(2, abort_with_work);
}

/* ---- Failures ---- */

static void disagree(struct rank *rank) {
    const size_t bytes = *(const size_t *)rank->argument;
    struct message message = filled(rank, bytes, 0);
    const int sender = share_pid(rank, 0);
    if (rank->rank == 1) {
        message.bytes--;
        CHECK_EQUAL(receive(rank, &message, RONDO_ANY_RANK, 7), RONDO_ERROR_MISMATCH);
        CHECK(message.source == -2 && memcmp(message.data, bytes_of(1, 0), bytes) == 0);
    } else {
        CHECK_EQUAL(send(rank, &message, 1, 7), bytes == SMALL ? RONDO_OK : RONDO_ERROR_MISMATCH);
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) == RONDO_ERROR_MISMATCH);
    }
    char expected[256];
    snprintf(expected, sizeof expected,
             "mismatch in the count of a transfer with tag 7: %s sent a transfer of %zu uint8",
             name_of_rank(0, sender), bytes);
    CHECK_CONTAINS(rondo_last_error(), expected);
    rank_barrier(rank);
}

static void a_mismatch_is_named(void) {
    run_job(&(struct job){.size = 2, .body = disagree, .argument = &(size_t){SMALL}});
    run_job(&(struct job){.size = 2, .body = disagree, .argument = &(size_t){LARGE}});
}

static void lose_the_last(struct rank *rank) {
    const int victim = share_pid(rank, 2);
    struct message small = filled(rank, SMALL, 0);
    if (rank->rank == 2) {
        CHECK_OK(send(rank, &small, 0, 1));
        sleep_milliseconds(100);
        raise(SIGKILL);
    }
    struct message large = filled(rank, LARGE, 0);
    if (rank->rank == 1) {
        CHECK_OK(receive(rank, &small, 0, 4));
        CHECK_OK(send(rank, &large, 0, 3));
        return;
    }
    struct message from_any = blank(rank, LARGE);
    struct message never = blank(rank, SMALL);
    start_receive(rank, &from_any, RONDO_ANY_RANK, 3);
    start_send(rank, &large, 2, 0);
    CHECK_FAILS(receive(rank, &never, 2, 2), RONDO_ERROR_PEER, name_of_rank(2, victim));
    CHECK_CONTAINS(rondo_last_error(), "rank 0 needed it for recv with tag 2");
    CHECK_FAILS(finish(&large), RONDO_ERROR_PEER, "died");
    CHECK_FAILS(send(rank, &small, 2, 0), RONDO_ERROR_PEER, "died");

    CHECK_OK(receive(rank, &small, 2, 1));
    check_message(&small, 2, 0);
    CHECK_OK(send(rank, &small, 1, 4));
    CHECK_OK(finish(&from_any));
    check_message(&from_any, 1, 0);
    CHECK_FAILS(receive(rank, &never, RONDO_ANY_RANK, 3), RONDO_ERROR_PEER,
                name_of_rank(2, victim));
}

static void a_death_fails_only_what_needs_the_dead(void) {
    run_job(&(struct job){.size = 3, .body = lose_the_last, .dying_ranks = 1 << 2});
}

/* Rank 0 reads the buffers in place, and rank 2 spoils them as soon as it may. */
static void lose_a_sender_midway(struct rank *rank) {
    struct message messages[12];
    for (int number = 0; number < (int)LENGTH(messages) && rank->rank != 1; number++) {
        messages[number] = rank->rank == 2 ? filled(rank, LARGE, number) : blank(rank, LARGE);
    }
    rank_barrier(rank);
    for (size_t i = 0; i < LENGTH(messages) && rank->rank != 1; i++) {
        (rank->rank == 2 ? start_send : start_receive)(rank, &messages[i], 2 - rank->rank, 0);
    }
    if (rank->rank == 2) {
        CHECK_OK(rondo_request_wait(messages[1].request, RONDO_NO_TIMEOUT, 0));
        CHECK_OK(rondo_comm_abort(rank->comm));
        for (size_t i = 0; i < LENGTH(messages); i++) {
            memset(messages[i].data, 0, LARGE);
            finish(&messages[i]);
        }
        return;
    }
    for (int number = 0; number < (int)LENGTH(messages) && rank->rank == 0; number++) {
        const rondo_status status = finish(&messages[number]);
        if (status == RONDO_OK) {
            check_message(&messages[number], 2, number);
        } else {
            CHECK_FAILS(status, RONDO_ERROR_PEER, "aborted the communicator");
        }
    }
    struct message small = filled(rank, SMALL, 0);
    CHECK_OK(rank->rank == 0 ? send(rank, &small, 1, 0) : receive(rank, &small, 0, 0));
}

static void a_sender_that_is_lost_midway_spoils_nothing(void) {
    for (int round = 0; round < (scale_is_long() ? 300 : 4); round++) {
        run_job(&(struct job){.size = 3, .body = lose_a_sender_midway, .memory = MEMORY_SHARED});
        test_report_progress();
    }
}

static void wait_for_other_tags(struct rank *rank) {
    struct message message = filled(rank, LARGE, 0);
    CHECK_FAILS(rank->rank == 0 ? send(rank, &message, 1, 1)
                                : receive(rank, &message, RONDO_ANY_RANK, 2),
                RONDO_ERROR_MISMATCH, "deadlock: ");
    CHECK_CONTAINS(rondo_last_error(), "waits in send with tag 1 (transfer of 614400 uint8) for");
    CHECK_CONTAINS(rondo_last_error(), "waits in recv from any rank with tag 2");
}

static void tags_that_never_meet_are_a_deadlock(void) {
    run(2, wait_for_other_tags);
}

/* Ranks 0 and 1 wait for each other, but rank 2 can still get them going. */
static void wait_for_a_latecomer(struct rank *rank) {
    struct message message = filled(rank, SMALL, 0);
    if (rank->rank == 0) {
        CHECK_OK(receive(rank, &message, RONDO_ANY_RANK, 0));
        CHECK_OK(send(rank, &message, 1, 0));
    } else if (rank->rank == 1) {
        CHECK_OK(receive(rank, &message, 0, 0));
    } else {
        sleep_milliseconds(LONGER_THAN_A_REPORT_TAKES);
        CHECK_OK(send(rank, &message, 0, 0));
    }
}

static void a_wait_for_any_rank_is_no_deadlock_while_one_runs(void) {
    run(3, wait_for_a_latecomer);
}

/* ---- Timeouts ---- */

static void post_early(struct rank *rank) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    struct message message = blank(rank, SMALL);
    CHECK_OK(rondo_comm_set_timeout(rank->comm, 1));
    start_receive(rank, &message, 1 - rank->rank, 0);
    CHECK_EQUAL(rondo_request_wait(message.request, 3, 0), RONDO_IN_PROGRESS);
    rank_barrier(rank);
    check_usable(rank->comm);
    CHECK(strcmp(capture_end(capture), "") == 0);
    if (rank->rank == 0) {
        const double since = test_clock_milliseconds();
        CHECK_FAILS(rondo_request_wait(message.request, RONDO_NO_TIMEOUT, 0), RONDO_ERROR_TIMEOUT,
                    " s in recv with tag 0 (transfer of 100 uint8) for rank 1");
        CHECK_ELAPSED(since, 1000, 1110);
    }
    rank_barrier(rank);
    rondo_request_free(message.request);
}

static void the_clock_starts_with_the_wait(void) {
    setenv("RONDO_WARN_AFTER", "2", 1);
    run(2, post_early);
}

static void hear_only_other_tags(struct rank *rank) {
    struct message message = filled(rank, SMALL, 0);
    if (rank->rank == 1) {
        while (send(rank, &message, 0, 1) == RONDO_OK) {
            sleep_milliseconds(100);
        }
        return;
    }
    start_receive(rank, &message, 1, 0);
    const double since = test_clock_milliseconds();
    CHECK_OK(rondo_request_set_timeout(message.request, 1));
    CHECK_EQUAL(rondo_request_wait(message.request, 60, 0), RONDO_ERROR_TIMEOUT);
    CHECK_ELAPSED(since, 1000, 1110);
    rondo_request_free(message.request);
}

static void other_traffic_does_not_put_off_a_timeout(void) {
    run(2, hear_only_other_tags);
}

static void time_one_barrier(struct rank *rank) {
    static const int job_ranks[] = {9, 4, 7, 6, 0};
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = "experts";
    config.job_ranks = job_ranks;
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, RONDO_DEVICE_HOST,
                               &config));
    rondo_request *request = NULL;
    if (rank->rank == 0 || rank->rank == 2) {
        CHECK_OK(rondo_comm_set_timeout(rank->comm, rank->rank == 0 ? 0.5 : 0));
        rondo_group_start();
        rondo_barrier(rank->comm, NULL);
        CHECK_OK(rondo_group_end_async(&request));
    }
    if (rank->rank == 0) {
        const double since = test_clock_milliseconds();
        CHECK_OK(rondo_request_set_timeout(request, 2));
        CHECK_FAILS(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0), RONDO_ERROR_TIMEOUT,
                    "in all, ranks 1, 3, 4 (ranks 4, 6, 0 of the job) have not called");
        CHECK_ELAPSED(since, 2000, 2110);
        CHECK_CONTAINS(rondo_last_error(), "rank 0 (rank 9 of the job) has waited 2.");
        CHECK_CONTAINS(rondo_last_error(), " of group \"experts\" (rank ");
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rondo_request_free(request);
}

static void the_timeout_of_one_call_names_all_who_are_late(void) {
    run_job(&(struct job){.size = 5, .body = time_one_barrier, .without_comm = true});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(tags_match_in_any_order),
        CASE(tags_match_through_a_plugin),
        CASE(a_group_keeps_its_order_and_may_swap_in_place),
        CASE(a_receive_from_any_rank_tells_its_source),
        CASE(calls_in_a_random_order_keep_each_tag_in_order),
        CASE(no_sender_is_starved),
        CASE(tagged_and_untagged_transfers_never_meet),
        CASE(bad_arguments_are_refused),
        CASE_ON_CLOCK(a_receive_can_be_canceled),
        CASE(an_idle_receive_outlasts_its_peer_quietly),
        CASE(an_abort_ends_tagged_transfers),
        CASE(a_mismatch_is_named),
        CASE(a_death_fails_only_what_needs_the_dead),
        CASE(a_sender_that_is_lost_midway_spoils_nothing),
        CASE_ON_CLOCK(tags_that_never_meet_are_a_deadlock),
        CASE_ON_CLOCK(a_wait_for_any_rank_is_no_deadlock_while_one_runs),
        CASE_ON_CLOCK(the_clock_starts_with_the_wait),
        CASE_ON_CLOCK(other_traffic_does_not_put_off_a_timeout),
        CASE_ON_CLOCK(the_timeout_of_one_call_names_all_who_are_late),
    };
    reference_fill(noise, sizeof noise, RONDO_UINT8, 1);
    return RUN_CASES(cases, argc, argv);
}

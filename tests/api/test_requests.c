/* Asynchronous host operations: their results, their order, their failures and their thread. */
#include "support/clock.h"
#include "support/expect.h"
#include "support/process.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    LARGE_COUNT = 1 << 20,
    LONGER_THAN_A_VERDICT_MS = 1200
};

static rondo_request *end_group(void) {
    rondo_request *request;
    CHECK_OK(rondo_group_end_async(&request));
    return request;
}

static rondo_request *start_sum(rondo_comm *comm, int32_t *data, size_t count) {
    rondo_group_start();
    CHECK_OK(rondo_all_reduce(comm, data, data, count, RONDO_INT32, RONDO_SUM, NULL));
    return end_group();
}

static rondo_request *start_send(rondo_comm *comm, const int32_t *data, size_t count, int peer) {
    rondo_group_start();
    CHECK_OK(rondo_send(comm, data, count, RONDO_INT32, peer, NULL));
    return end_group();
}

static rondo_request *start_receive(rondo_comm *comm, int32_t *data, size_t count, int peer) {
    rondo_group_start();
    CHECK_OK(rondo_recv(comm, data, count, RONDO_INT32, peer, NULL));
    return end_group();
}

static rondo_status finish(rondo_request *request) {
    const rondo_status status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(request);
    return status;
}

static int32_t *fill(int32_t *data, size_t count, int first) {
    for (size_t i = 0; i < count; i++) {
        data[i] = first + (int32_t)i;
    }
    return data;
}

static int32_t *buffer_of(const struct rank *rank, int index) {
    return (int32_t *)rank->workspace.base + (size_t)index * LARGE_COUNT;
}

static void check_sum(const int32_t *data, size_t count, int size) {
    for (size_t i = 0; i < count; i++) {
        CHECK_EQUAL(data[i], size * (int)i + size * (size - 1) / 2);
    }
}

static void run(int size, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size, .body = body, .workspace_bytes = 16 << 20});
}

/* What a callback saw. */
struct callback_record {
    atomic_int calls;
    rondo_status status;
    bool had_text;
};

static void record_callback(rondo_status status, void *context) {
    struct callback_record *seen = context;
    seen->status = status;
    seen->had_text = status != RONDO_OK && rondo_last_error()[0];
    atomic_fetch_add(&seen->calls, 1);
}

/* ---- Results and order ---- */

/* A network plugin may start threads as links are used, and they take their starter's name. */
static void use_every_link(struct rank *rank) {
    for (size_t count = 1; count <= LARGE_COUNT; count *= 32) {
        for (int turn = 0; turn < 4; turn++) {
            int32_t *data = buffer_of(rank, 0);
            CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, NULL));
        }
    }
}

static void sum_unattended(struct rank *rank) {
    use_every_link(rank);
    CHECK_EQUAL(count_threads_named("rondo-proxy"), 0);
    for (size_t count = 1; count <= LARGE_COUNT; count *= 32) {
        int32_t *data = fill(buffer_of(rank, 0), count, rank->rank);
        struct callback_record seen = {0};
        rondo_request *request = start_sum(rank->comm, data, count);
        CHECK_OK(rondo_request_set_callback(request, record_callback, &seen));
        rondo_request_free(request);
        CHECK_EVENTUALLY(atomic_load(&seen.calls) == 1);
        CHECK_OK(seen.status);
        check_sum(data, count, rank->size);
    }
    CHECK_EQUAL(count_threads_named("rondo-proxy"), 1);
    CHECK_EVENTUALLY(thread_stays_asleep("rondo-proxy"));
}

static void the_proxy_works_while_nobody_waits(void) {
    setenv("RONDO_ALGO", "ring", 1); /* in which every rank must pass data on */
    run(3, sum_unattended);
}

/* Only rank 0 waits, and there is no callback, so the other ranks' proxies must do the work. */
static void sum_after_pauses(struct rank *rank) {
    /* They find the proxy dozing, asleep, about to end, and gone. */
    static const int pauses[] = {0, 5, 100, 257, 258, 259, 260, 261, 262, 263, 1000};
    const size_t count = 20000 / sizeof(int32_t);
    for (size_t i = 0; i < sizeof pauses / sizeof *pauses; i++) {
        sleep_milliseconds(pauses[i]);
        const double start = test_clock_milliseconds();
        int32_t *data = fill(buffer_of(rank, 0), count, rank->rank);
        rondo_request *request = start_sum(rank->comm, data, count);
        if (rank->rank == 0) {
            CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
            CHECK_ELAPSED(start, 0, 50);
        }
        rank_barrier(rank);
        CHECK_OK(finish(request));
        check_sum(data, count, rank->size);
    }
}

static void a_small_request_wakes_or_starts_the_proxy(void) {
    setenv("RONDO_ALGO", "ring", 1);
    run(3, sum_after_pauses);
}

static void leave_communicators_idle(struct rank *rank) {
    enum {
        COMMS = 12
    };
    rondo_comm *comms[COMMS];
    rondo_request *requests[COMMS];
    int32_t values[COMMS];
    for (int i = 0; i < COMMS; i++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &comms[i], NULL));
    }
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COMMS; i++) {
            requests[i] = start_receive(comms[i], &values[i], 1, 1 - rank->rank);
        }
        sleep_milliseconds(1000);
        CHECK_EQUAL(count_threads_named("rondo-proxy"), COMMS);
        rank_barrier(rank);
        for (int32_t i = 0; i < COMMS; i++) {
            CHECK_OK(
                rondo_send(comms[i], &(int32_t){round + i}, 1, RONDO_INT32, 1 - rank->rank, NULL));
            CHECK_OK(finish(requests[i]));
            CHECK_EQUAL(values[i], round + i);
        }
        sleep_milliseconds(1000);
        CHECK_EQUAL(count_threads_named("rondo-proxy"), 0);
    }
    for (int i = 0; i < COMMS; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void a_proxy_has_a_thread_only_while_it_has_work(void) {
    run(2, leave_communicators_idle);
}

static void mix_requests_and_calls(struct rank *rank) {
    enum {
        REQUESTS = 700
    };
    static rondo_request *requests[REQUESTS];
    int32_t *large = fill(buffer_of(rank, 0), LARGE_COUNT, rank->rank);
    rondo_request *first = start_sum(rank->comm, large, LARGE_COUNT);
    /* Each depends on the one before, and the ranks differ in which of them block. */
    int32_t value = rank->rank;
    int32_t expected = 1;
    for (int i = 0; i < REQUESTS; i++) {
        const rondo_op op = i % 50 == 0 ? RONDO_SUM : RONDO_MAX;
        const bool blocks = i % 300 == 290 + rank->rank;
        expected *= op == RONDO_SUM && i > 0 ? 2 : 1;
        rondo_group_start();
        CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, op, NULL));
        CHECK_OK(blocks ? rondo_group_end() : rondo_group_end_async(&requests[i]));
    }
    CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_EQUAL(value, 2 * expected);
    for (int i = 0; i < REQUESTS; i++) {
        CHECK(!requests[i] || rondo_request_test(requests[i]) == RONDO_OK);
        rondo_request_free(requests[i]);
    }
    CHECK_OK(finish(first));
    check_sum(large, LARGE_COUNT, rank->size);
}

static void requests_and_blocking_calls_keep_their_order(void) {
    run(2, mix_requests_and_calls);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = mix_requests_and_calls});
}

static void receive_first(struct rank *rank) {
    enum {
        RECEIVES = 600
    };
    static rondo_request *requests[RECEIVES];
    const int peer = 1 - rank->rank;
    int32_t *received = buffer_of(rank, 0);
    int32_t *small = buffer_of(rank, 2);
    rondo_request *large = start_receive(rank->comm, received, LARGE_COUNT, peer);
    for (int i = 0; i < RECEIVES; i++) {
        requests[i] = start_receive(rank->comm, &small[i], 1, peer);
    }
    check_usable(rank->comm);
    CHECK_EQUAL(rondo_request_test(large), RONDO_IN_PROGRESS);
    /* Both wait for each other, but each may still send. */
    CHECK_EQUAL(rondo_request_wait(large, LONGER_THAN_A_VERDICT_MS / 1e3, 0), RONDO_IN_PROGRESS);
    rank_barrier(rank);

    const int32_t *sent = fill(buffer_of(rank, 1), LARGE_COUNT, rank->rank);
    rondo_request *send = start_send(rank->comm, sent, LARGE_COUNT, peer);
    for (int32_t i = 0; i < RECEIVES; i++) {
        CHECK_OK(rondo_send(rank->comm, &i, 1, RONDO_INT32, peer, NULL));
    }
    for (int i = RECEIVES; i-- > 0;) {
        CHECK_OK(finish(requests[i]));
        CHECK_EQUAL(small[i], i);
    }
    CHECK_OK(finish(send));
    CHECK_OK(finish(large));
    for (int i = 0; i < LARGE_COUNT; i++) {
        CHECK_EQUAL(received[i], peer + i);
    }
}

static void receives_hold_nothing_up(void) {
    run(2, receive_first);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = receive_first});
}

static void one_request_spans_communicators(void) {
    const int descriptors = count_descriptors();
    const int devices[3] = {RONDO_DEVICE_HOST, RONDO_DEVICE_HOST, RONDO_DEVICE_HOST};
    rondo_comm *comms[3];
    CHECK_OK(rondo_comm_create_all(comms, 3, devices));
    int32_t data[3][5];
    int32_t copy = -1;
    rondo_group_start();
    for (int i = 0; i < 3; i++) {
        fill(data[i], 5, i);
        rondo_all_reduce(comms[i], data[i], data[i], 5, RONDO_INT32, RONDO_SUM, NULL);
    }
    rondo_send(comms[1], &(int32_t){7}, 1, RONDO_INT32, 1, NULL);
    rondo_recv(comms[1], &copy, 1, RONDO_INT32, 1, NULL);
    rondo_request *request = end_group();
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
    CHECK_OK(rondo_request_test(request));
    CHECK_EQUAL(copy, 7);
    for (int i = 0; i < 3; i++) {
        check_sum(data[i], 5, 3);
    }
    check_nothing_is_held(descriptors);
    rondo_request_free(request);
}

static void *wait_for(void *request) {
    CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    return NULL;
}

static void race_waiters_and_callbacks(struct rank *rank) {
    for (int round = 0; round < 200; round++) {
        const size_t count = round % 4 ? 3 : 40000;
        int32_t *data = fill(buffer_of(rank, 0), count, rank->rank);
        rondo_request *request = start_sum(rank->comm, data, count);
        pthread_t other;
        CHECK_EQUAL(pthread_create(&other, NULL, wait_for, request), 0);
        struct callback_record seen = {0};
        CHECK_OK(rondo_request_set_callback(request, record_callback, &seen));
        wait_for(request);
        check_sum(data, count, rank->size);
        pthread_join(other, NULL);
        CHECK_EVENTUALLY(atomic_load(&seen.calls) == 1);
        rondo_request_free(request);
    }
}

static void several_threads_wait(void) {
    run(2, race_waiters_and_callbacks);
}

static void make_a_request(rondo_status status, void *calls) {
    CHECK_OK(status);
    rondo_group_start();
    CHECK_OK(finish(end_group()));
    atomic_fetch_add((atomic_int *)calls, 1);
}

static void wait_in_a_group(struct rank *rank) {
    for (int round = 0; round < 200; round++) {
        atomic_int calls = 0;
        rondo_request *request = start_sum(rank->comm, buffer_of(rank, 0), 3);
        CHECK_OK(rondo_request_set_callback(request, make_a_request, &calls));
        rondo_group_start();
        CHECK_OK(finish(request));
        CHECK_OK(rondo_group_end());
        while (atomic_load(&calls) == 0) {
            usleep(10);
        }
    }
}

static void a_callback_joins_no_waiters_group(void) {
    run(2, wait_in_a_group);
}

/* ---- Failures ---- */

static void disagree(struct rank *rank) {
    struct callback_record seen = {0};
    rondo_request *request = start_sum(rank->comm, buffer_of(rank, 0), rank->rank == 2 ? 9 : 8);
    CHECK_OK(rondo_request_set_callback(request, record_callback, &seen));
    CHECK_EVENTUALLY(atomic_load(&seen.calls) == 1);
    CHECK(seen.status == RONDO_ERROR_MISMATCH && seen.had_text);
    rondo_report_error(RONDO_ERROR_USAGE, "something else");
    CHECK_FAILS(finish(request), RONDO_ERROR_MISMATCH, "mismatch in the count of call 1: rank 2");
    CHECK_EQUAL(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH);
}

static void a_mismatch_fails_request_and_communicator(void) {
    run(3, disagree);
}

static void outlive_a_peer(struct rank *rank) {
    const int pid = share_pid(rank, 1);
    rondo_request *requests[2] = {NULL};
    for (int i = 0; rank->rank == 0 && i < 2; i++) {
        requests[i] = start_receive(rank->comm, buffer_of(rank, i), 1, 1);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        raise(SIGKILL);
    }
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(finish(requests[1]), RONDO_ERROR_PEER, name_of_rank(1, pid));
    CHECK_FAILS(finish(requests[0]), RONDO_ERROR_PEER, name_of_rank(1, pid));
}

static void a_death_fails_every_request(void) {
    run_job(&(struct job){.size = 2, .body = outlive_a_peer, .dying_ranks = 2});
}

static void wait_for_each_other(struct rank *rank) {
    rondo_request *request = start_receive(rank->comm, buffer_of(rank, 0), 1, 1 - rank->rank);
    while (rank->rank == 0 &&
           rondo_request_wait(request, 0.1, RONDO_WAIT_AGAIN) == RONDO_IN_PROGRESS) {
    }
    CHECK_FAILS(finish(request), RONDO_ERROR_MISMATCH, "deadlock: ");
}

static void a_deadlock_of_waits_is_reported(void) {
    run(2, wait_for_each_other);
}

static void stall(struct rank *rank) {
    if (rank->rank == 0) {
        rondo_request *request = start_sum(rank->comm, buffer_of(rank, 0), 1);
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
        CHECK_FAILS(finish(request), RONDO_ERROR_TIMEOUT, "alive but has not called");
    }
    rank_barrier(rank);
}

static void a_stall_times_out_with_nobody_waiting(void) {
    setenv("RONDO_TIMEOUT", "0.5", 1);
    run(2, stall);
}

/* Rank 1 makes no call. Only the second request has a timeout. */
static void stall_with_two_timeouts(struct rank *rank) {
    if (rank->rank == 0) {
        double seconds;
        const bool share_a_queue = rank->argument != NULL;
        rondo_request *patient = share_a_queue
                                     ? start_sum(rank->comm, buffer_of(rank, 0), 1)
                                     : start_receive(rank->comm, buffer_of(rank, 0), 1, 1);
        CHECK_OK(rondo_comm_set_timeout(rank->comm, 0.2));
        CHECK_OK(rondo_comm_timeout(rank->comm, &seconds));
        CHECK(seconds == 0.2);
        CHECK_FAILS(rondo_comm_timeout(rank->comm, NULL), RONDO_ERROR_ARGUMENT, "seconds is NULL");
        CHECK_EQUAL(rondo_request_wait(patient, 0.4, 0), RONDO_IN_PROGRESS);
        rondo_request *hasty = start_sum(rank->comm, buffer_of(rank, 0), 1);
        rondo_comm_set_timeout(rank->comm, 0);
        CHECK_FAILS(finish(hasty), RONDO_ERROR_TIMEOUT, "all_reduce");
        CHECK_EQUAL(finish(patient), RONDO_ERROR_TIMEOUT);
    }
    rank_barrier(rank);
}

static void a_request_keeps_its_timeout(void) {
    run(2, stall_with_two_timeouts);
    run_job(&(struct job){.size = 2, .body = stall_with_two_timeouts, .argument = "one queue"});
}

static void end_early(struct rank *rank) {
    struct callback_record seen = {0};
    rondo_request *request = start_receive(rank->comm, buffer_of(rank, 0), 1, 2);
    CHECK_OK(rondo_request_set_callback(request, record_callback, &seen));
    if (rank->rank == 0) {
        CHECK_OK(rondo_comm_abort(rank->comm));
        CHECK_FAILS(rondo_request_test(request), RONDO_ERROR_ABORTED, "aborted");
    } else {
        CHECK_OK(rondo_comm_revoke(rank->comm));
        CHECK(rondo_request_test(request) > RONDO_IN_PROGRESS);
        CHECK_OK(rondo_comm_destroy(rank->comm));
    }
    rank->comm = NULL;
    CHECK_EQUAL(atomic_load(&seen.calls), 1);
    CHECK_EVENTUALLY(count_threads_named("rondo-proxy") == 0);
    rondo_request_free(request);
}

static void end_early_unless_awaited(struct rank *rank) {
    if (rank->rank < 2) {
        end_early(rank);
    }
    rank_barrier(rank);
}

static void abort_and_revoke_fail_requests(void) {
    run(3, end_early_unless_awaited);
}

static void abort_the_communicator(rondo_status status, void *comm) {
    CHECK_OK(status);
    CHECK_OK(rondo_comm_abort(comm));
}

static void abort_in_a_callback(struct rank *rank) {
    int32_t *data = buffer_of(rank, 0);
    if (rank->rank == 1) {
        rank_barrier(rank);
        CHECK_OK(rondo_send(rank->comm, data, 1, RONDO_INT32, 0, NULL));
    } else {
        rondo_request *first = start_receive(rank->comm, data, 1, 1);
        rondo_request *second = start_receive(rank->comm, data, 1, 1);
        CHECK_OK(rondo_request_set_callback(first, abort_the_communicator, rank->comm));
        rank_barrier(rank);
        CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_ABORTED, "aborted");
        CHECK_OK(finish(first));
        CHECK_FAILS(finish(second), RONDO_ERROR_ABORTED, "aborted");
        rank->comm = NULL;
        CHECK_EVENTUALLY(count_library_threads() == 0);
    }
    rank_barrier(rank);
}

static void a_callback_may_abort(void) {
    run(2, abort_in_a_callback);
}

static void fork_meanwhile(struct rank *rank) {
    int32_t *data = fill(buffer_of(rank, 0), 4, rank->rank);
    if (rank->rank == 1) {
        rank_barrier(rank);
    }
    rondo_request *request = start_sum(rank->comm, data, 4);
    if (rank->rank == 0) {
        const pid_t child = fork();
        if (child == 0) {
            const bool is_refused = finish(request) == RONDO_ERROR_USAGE;
            _exit(is_refused && rondo_comm_destroy(rank->comm) == RONDO_OK ? 0 : 1);
        }
        int outcome;
        CHECK(waitpid(child, &outcome, 0) == child && outcome == 0);
        rank_barrier(rank);
    }
    CHECK_OK(finish(request));
    check_sum(data, 4, rank->size);
}

static void a_forked_child_leaves_requests_alone(void) {
    run(2, fork_meanwhile);
}

static void misuse(struct rank *rank) {
    rondo_request *request;
    CHECK_FAILS(rondo_group_end_async(&request), RONDO_ERROR_USAGE, "no open group");
    rondo_group_start();
    CHECK_FAILS(rondo_group_end_async(NULL), RONDO_ERROR_ARGUMENT, "request is NULL");
    rondo_group_start();
    rondo_group_start();
    CHECK_FAILS(rondo_group_end_async(&request), RONDO_ERROR_USAGE, "outermost");
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "outermost");
    rondo_group_start();
    rondo_send(rank->comm, NULL, 1, RONDO_INT8, 0, NULL);
    CHECK_FAILS(rondo_group_end_async(&request), RONDO_ERROR_ARGUMENT, "input (sendbuff) is NULL");
    CHECK(request == NULL);
    CHECK_FAILS(rondo_request_test(NULL), RONDO_ERROR_ARGUMENT, "request is NULL");

    struct callback_record seen = {0};
    rondo_group_start();
    request = end_group();
    CHECK_FAILS(rondo_request_wait(request, NAN, 0), RONDO_ERROR_ARGUMENT, "seconds");
    CHECK_FAILS(rondo_request_wait(request, 1, 2), RONDO_ERROR_ARGUMENT, "flags");
    CHECK_FAILS(rondo_request_set_callback(request, NULL, NULL), RONDO_ERROR_ARGUMENT, "callback");
    CHECK_OK(rondo_request_set_callback(request, record_callback, &seen));
    CHECK_FAILS(rondo_request_set_callback(request, record_callback, &seen), RONDO_ERROR_USAGE,
                "already");
    CHECK_EQUAL(atomic_load(&seen.calls), 1);
    CHECK_OK(finish(request));
    check_usable(rank->comm);
}

static void bad_arguments_are_refused(void) {
    run(1, misuse);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {CASE_ON_CLOCK(the_proxy_works_while_nobody_waits),
                                      CASE_ON_CLOCK(a_small_request_wakes_or_starts_the_proxy),
                                      CASE_ON_CLOCK(a_proxy_has_a_thread_only_while_it_has_work),
                                      CASE(requests_and_blocking_calls_keep_their_order),
                                      CASE(receives_hold_nothing_up),
                                      CASE(one_request_spans_communicators),
                                      CASE(several_threads_wait),
                                      CASE(a_callback_joins_no_waiters_group),
                                      CASE(a_mismatch_fails_request_and_communicator),
                                      CASE(a_death_fails_every_request),
                                      CASE(a_deadlock_of_waits_is_reported),
                                      CASE(a_stall_times_out_with_nobody_waiting),
                                      CASE(a_request_keeps_its_timeout),
                                      CASE(abort_and_revoke_fail_requests),
                                      CASE(a_callback_may_abort),
                                      CASE(a_forked_child_leaves_requests_alone),
                                      CASE(bad_arguments_are_refused)};
    return RUN_CASES(cases, argc, argv);
}

/* Ranks that die, leave, abort or are late. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/process.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ABSENT = 1,
    LARGE_BYTES = 4 << 20
};

static rondo_status sum(struct rank *rank) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(rank->comm, data, data, LARGE_BYTES, RONDO_INT8, RONDO_SUM, NULL);
}

static rondo_status exchange_in_a_group(struct rank *rank) {
    char *data = rank->workspace.base;
    const int peer = rank->rank == ABSENT ? 0 : ABSENT;
    rondo_group_start();
    rondo_send(rank->comm, data, LARGE_BYTES, RONDO_INT8, peer, NULL);
    rondo_recv(rank->comm, data + LARGE_BYTES, LARGE_BYTES, RONDO_INT8, peer, NULL);
    return rondo_group_end();
}

static rondo_status split(struct rank *rank) {
    rondo_comm *child;
    const rondo_status status = rondo_comm_split(rank->comm, 0, 0, &child, NULL);
    rondo_comm_destroy(child);
    return status;
}

typedef rondo_status blocking_call(struct rank *rank);

static blocking_call *const blocking_calls[] = {sum, exchange_in_a_group, split};

/* A call on a thread of its own, which the rank's thread can watch. */
struct waiter {
    struct rank *rank;
    blocking_call *call;
    pthread_t thread;
    atomic_int thread_id;
    rondo_status status;
    char text[1024];
};

static void *wait_in_call(void *argument) {
    struct waiter *waiter = argument;
    atomic_store(&waiter->thread_id, gettid());
    waiter->status = waiter->call(waiter->rank);
    snprintf(waiter->text, sizeof waiter->text, "%s", rondo_last_error());
    return NULL;
}

static bool stays_asleep(int thread_id) {
    for (int look = 0; look < 10; look++) {
        if (state_of(thread_id) != 'S') {
            return false;
        }
        sleep_milliseconds(2);
    }
    return true;
}

/* Returns once the call has gone to sleep, which one that spins or yields never does. */
static void waiter_start(struct waiter *waiter, struct rank *rank, blocking_call *call) {
    *waiter = (struct waiter){.rank = rank, .call = call};
    CHECK(pthread_create(&waiter->thread, NULL, wait_in_call, waiter) == 0);
    CHECK_EVENTUALLY(atomic_load(&waiter->thread_id) != 0);
    CHECK_EVENTUALLY(stays_asleep(atomic_load(&waiter->thread_id)));
}

static rondo_status waiter_finish(struct waiter *waiter) {
    pthread_join(waiter->thread, NULL);
    return waiter->status;
}

static void run_with_each_call(struct job job) {
    for (size_t i = 0; i < LENGTH(blocking_calls); i++) {
        job.argument = (const void *)&blocking_calls[i];
        run_job(&job);
    }
}

static blocking_call *call_of(const struct rank *rank) {
    return *(blocking_call *const *)rank->argument;
}

static void come_late(struct rank *rank) {
    if (rank->rank == ABSENT) {
        rank_barrier(rank);
        CHECK_OK(call_of(rank)(rank));
        return;
    }
    struct waiter waiter;
    waiter_start(&waiter, rank, call_of(rank));
    rank_barrier(rank);
    CHECK_OK(waiter_finish(&waiter));
}

static void a_waiting_rank_sleeps(void) {
    run_with_each_call((struct job){.size = 2, .body = come_late});
}

/* ---- Deaths and departures ---- */

/* Its child keeps every descriptor and mapping, as a data loader's worker would. */
static void die_leaving_a_child(void) {
    if (fork() == 0) {
        pause(); /* until the harness ends it */
    }
    raise(SIGKILL);
}

static void die_while_others_wait(struct rank *rank) {
    const int pid = share_pid(rank, ABSENT);
    if (rank->rank == ABSENT) {
        rank_barrier(rank);
        die_leaving_a_child();
    }
    struct waiter waiter;
    waiter_start(&waiter, rank, call_of(rank));
    const struct capture capture = capture_begin(STDERR_FILENO);
    rank_barrier(rank);
    const rondo_status status = waiter_finish(&waiter);
    const rondo_status later_status = rondo_barrier(rank->comm, NULL);
    const char *printed = capture_end(capture);
    CHECK_EQUAL(status, RONDO_ERROR_PEER);
    CHECK_EQUAL(later_status, RONDO_ERROR_PEER);
    CHECK_CONTAINS(waiter.text, name_of_rank(ABSENT, pid));
    CHECK_CONTAINS(waiter.text, "died");
    CHECK_THAT(occurrences(printed, waiter.text) == 1, "stderr got: %s", printed);
}

static void a_killed_rank_is_named(void) {
    struct job job = {.size = 4, .dying_ranks = 1 << ABSENT, .body = die_while_others_wait};
    run_with_each_call(job);

    /* Here some ranks never hear from it directly. */
    setenv("RONDO_ALGO", "ring", 1);
    setenv("RONDO_LOG", "error", 1);
    run_with_each_call(job);
}

static void die_in_mid_stream(struct rank *rank) {
    const int pid = share_pid(rank, ABSENT);
    if (rank->rank == ABSENT) {
        timer_t timer;
        struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
        CHECK(timer_create(CLOCK_MONOTONIC, &death, &timer) == 0);
        CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 30000000}, NULL) ==
              0);
    }
    while (sum(rank) == RONDO_OK) {
    }
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_PEER, name_of_rank(ABSENT, pid));
}

static void a_rank_killed_inside_a_call_is_named(void) {
    struct job job = {.size = 3, .dying_ranks = 1 << ABSENT, .body = die_in_mid_stream};
    run_job(&job);
    job.memory = MEMORY_SHARED;
    run_job(&job);
}

static void send_and_go(struct rank *rank) {
    const bool dies = *(const bool *)rank->argument;
    const int pid = share_pid(rank, ABSENT);
    int values[1000];
    for (size_t i = 0; i < LENGTH(values); i++) {
        values[i] = rank->rank == ABSENT ? (int)i : -1;
    }
    if (rank->rank == ABSENT) {
        CHECK_OK(rondo_broadcast(rank->comm, values, values, 2, RONDO_INT32, ABSENT, NULL));
        CHECK_OK(rondo_send(rank->comm, values + 2, LENGTH(values) - 2, RONDO_INT32, 0, NULL));
        CHECK(!dies || raise(SIGKILL));
        return;
    }
    CHECK_EVENTUALLY(kill(pid, 0) != 0);
    sleep_milliseconds(1000); /* by when the library knows */

    /* What it sent still arrives, and what does not need it still works. */
    CHECK_OK(rondo_broadcast(rank->comm, values, values, 2, RONDO_INT32, ABSENT, NULL));
    if (rank->rank == 0) {
        CHECK_OK(rondo_recv(rank->comm, values + 2, LENGTH(values) - 2, RONDO_INT32, ABSENT, NULL));
        CHECK_OK(rondo_send(rank->comm, values, LENGTH(values), RONDO_INT32, 2, NULL));
    } else {
        CHECK_OK(rondo_recv(rank->comm, values, LENGTH(values), RONDO_INT32, 0, NULL));
    }
    for (size_t i = 0; i < LENGTH(values); i++) {
        CHECK_EQUAL(values[i], i);
    }
    CHECK_OK(rondo_comm_error(rank->comm));
    CHECK_FAILS(rondo_recv(rank->comm, values, 1, RONDO_INT32, ABSENT, NULL), RONDO_ERROR_PEER,
                name_of_rank(ABSENT, pid));
    CHECK_CONTAINS(rondo_last_error(), dies ? "died" : "left");
}

static void a_rank_that_sent_and_went(void) {
    run_job(&(struct job){.size = 3, .body = send_and_go, .argument = &(bool){false}});
    run_job(&(struct job){
        .size = 3, .dying_ranks = 1 << ABSENT, .body = send_and_go, .argument = &(bool){true}});
}

/* ---- Abort ---- */

static void abort_a_blocked_call(struct rank *rank) {
    const int pid = share_pid(rank, 0);
    if (rank->rank == ABSENT) {
        rank_barrier(rank);
        CHECK_FAILS(sum(rank), RONDO_ERROR_PEER, name_of_rank(0, pid));
        CHECK_CONTAINS(rondo_last_error(), "aborted");
        return;
    }
    struct waiter waiter;
    waiter_start(&waiter, rank, call_of(rank));
    CHECK_OK(rondo_comm_error(rank->comm));
    CHECK_OK(rondo_comm_abort(rank->comm));
    CHECK_EQUAL(waiter_finish(&waiter), RONDO_ERROR_ABORTED);
    CHECK_CONTAINS(waiter.text, "aborted");
    rank->comm = NULL;
    CHECK_EVENTUALLY(count_library_threads() == 0);
    rank_barrier(rank);
}

static void abort_from_another_thread(void) {
    struct job job = {.size = 2, .body = abort_a_blocked_call};
    run_with_each_call(job);
    job.memory = MEMORY_SHARED;
    run_with_each_call(job);
}

/* The sender takes its buffer back, so what the receiver then reads there is not the message. */
static void abort_a_lent_send(struct rank *rank) {
    if (rank->rank == ABSENT) {
        rank_barrier(rank);
        CHECK_FAILS(rondo_recv(rank->comm, rank->workspace.base, LARGE_BYTES, RONDO_INT8, 0, NULL),
                    RONDO_ERROR_PEER, "aborted");
        return;
    }
    struct waiter waiter;
    waiter_start(&waiter, rank, exchange_in_a_group);
    CHECK_OK(rondo_comm_abort(rank->comm));
    CHECK_EQUAL(waiter_finish(&waiter), RONDO_ERROR_ABORTED);
    rank->comm = NULL;
    memset(rank->workspace.base, 0xff, LARGE_BYTES);
    rank_barrier(rank);
}

static void an_aborted_send_is_not_delivered(void) {
    run_job(&(struct job){
        .size = 2, .hosts = "00", .memory = MEMORY_SHARED, .body = abort_a_lent_send});
}

/* ---- Lateness ---- */

static void outlast_the_timeout(struct rank *rank) {
    const int pid = share_pid(rank, ABSENT);
    const bool splits = call_of(rank) == split;
    if (rank->rank != ABSENT) {
        CHECK_FAILS(call_of(rank)(rank), RONDO_ERROR_TIMEOUT, name_of_rank(ABSENT, pid));
        CHECK_CONTAINS(rondo_last_error(), splits ? "waiting for" : "has not called");
        CHECK_CONTAINS(rondo_last_error(), splits ? "RONDO_INIT_TIMEOUT" : "(RONDO_TIMEOUT)");
        CHECK_EQUAL(rondo_comm_error(rank->comm), RONDO_ERROR_TIMEOUT);
    }
    rank_barrier(rank);
}

static void a_timeout_names_the_late_rank(void) {
    setenv("RONDO_TIMEOUT", "0.5", 1);
    setenv("RONDO_INIT_TIMEOUT", "1.5", 1);
    setenv("RONDO_ALGO", "ring", 1);
    run_with_each_call((struct job){.size = 4, .body = outlast_the_timeout});
}

static bool stderr_has(const char *part) {
    return strstr(text_of_file("/proc/self/fd/2"), part);
}

/* The late rank comes only once the warning is out, and the call then succeeds. */
static void be_warned_about(struct rank *rank) {
    const bool stops = *(const bool *)rank->argument;
    const int pid = share_pid(rank, ABSENT);
    if (rank->rank == ABSENT) {
        rank_barrier(rank);
        CHECK_OK(sum(rank));
        return;
    }
    if (stops) {
        kill(pid, SIGSTOP);
        CHECK_EVENTUALLY(state_of(pid) == 'T');
    }
    const struct capture capture = capture_begin(STDERR_FILENO);
    struct waiter waiter;
    waiter_start(&waiter, rank, sum);
    CHECK_EVENTUALLY(stderr_has("\n"));
    const char *printed = capture_end(capture);
    kill(pid, SIGCONT);
    rank_barrier(rank);
    CHECK_OK(waiter_finish(&waiter));
    CHECK_CONTAINS(printed, name_of_rank(ABSENT, pid));
    CHECK_CONTAINS(printed, "call 2 (all_reduce");
    CHECK_CONTAINS(printed, stops ? "not responding" : "alive but has not called");
}

static void a_warning_tells_late_from_stopped(void) {
    setenv("RONDO_WARN_AFTER", "0.1", 1);
    run_job(&(struct job){.size = 2, .body = be_warned_about, .argument = &(bool){false}});
    setenv("RONDO_WARN_AFTER", "1", 1);
    run_job(&(struct job){.size = 2, .body = be_warned_about, .argument = &(bool){true}});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_waiting_rank_sleeps),
        CASE(a_killed_rank_is_named),
        CASE(a_rank_killed_inside_a_call_is_named),
        CASE_ON_CLOCK(a_rank_that_sent_and_went),
        CASE(abort_from_another_thread),
        CASE(an_aborted_send_is_not_delivered),
        CASE_ON_CLOCK(a_timeout_names_the_late_rank),
        CASE_ON_CLOCK(a_warning_tells_late_from_stopped),
    };
    return RUN_CASES(cases, argc, argv);
}

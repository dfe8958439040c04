/*
 * The times that the manual promises, on the test clock. The figures are written out here, so that
 * a change of the library's own cannot move them.
 */
#include "support/capture.h"
#include "support/expect.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    RANKS = 4,
    CULPRIT = 1,
    LARGE_BYTES = 16 << 20, /* more than a TCP connection holds */
    HOUR = 3600
};

/* In milliseconds. */
enum {
    DEATH_IS_REPORTED_WITHIN = 100,
    FAULT_IS_REPORTED_WITHIN = 1000,
    FIRST_WARNING_AFTER = 60000
};

#define ONE_HOST NULL

struct fault {
    void (*body)(struct rank *rank);
    rondo_status (*call)(struct rank *rank);
    const char *hosts;
    int delay; /* for which the job first idles or waits */
};

/*
 * The library looks for some faults at intervals, which may grow while nothing happens. So each
 * fault comes after several delays.
 */
static void provoke(struct fault fault, const char *hosts, uint64_t dying_ranks) {
    static const int delays[] = {0, 13, 127, 600711};
    fault.hosts = hosts;
    for (size_t i = 0; i < LENGTH(delays); i++) {
        fault.delay = delays[i];
        run_job(&(struct job){.size = RANKS,
                              .hosts = hosts,
                              .body = fault.body,
                              .argument = &fault,
                              .dying_ranks = dying_ranks});
    }
}

static void pass_delay(const struct fault *fault) {
    if (fault->delay >= 1000) {
        test_clock_fast_forward(fault->delay / 1000);
    }
    sleep_milliseconds(fault->delay % 1000);
}

static rondo_status sum(struct rank *rank) {
    int value = 1;
    return rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL);
}

static rondo_status receive_from(struct rank *rank, int peer) {
    return rondo_recv(rank->comm, rank->workspace.base, 1, RONDO_INT8, peer, NULL);
}

/* ---- Deaths ---- */

static rondo_status receive_from_the_culprit(struct rank *rank) {
    return receive_from(rank, CULPRIT);
}

static rondo_status sum_as_a_request(struct rank *rank) {
    int value = 1;
    rondo_request *request;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_OK(rondo_group_end_async(&request));
    const rondo_status status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(request);
    return status;
}

static struct {
    double time_of_death;
    pthread_barrier_t survivors;
} * shared;

static void die_while_others_wait(struct rank *rank) {
    const struct fault *fault = rank->argument;
    const int pid = share_pid(rank, CULPRIT);
    if (rank->rank == CULPRIT) {
        pass_delay(fault);
        shared->time_of_death = test_clock_milliseconds();
        raise(SIGKILL);
    }
    CHECK_FAILS(fault->call(rank), RONDO_ERROR_PEER, name_of_rank(CULPRIT, pid));
    const bool is_near =
        fault->hosts ? fault->hosts[rank->rank] == fault->hosts[CULPRIT] : !hosts_are_spread();
    const int limit = is_near ? DEATH_IS_REPORTED_WITHIN : FAULT_IS_REPORTED_WITHIN;
    CHECK_ELAPSED(shared->time_of_death, 0, limit);
    pthread_barrier_wait(&shared->survivors); /* leaving would tell the others */
}

static void provoke_deaths(const char *hosts) {
    static rondo_status (*const calls[])(struct rank *) = {sum, receive_from_the_culprit,
                                                           sum_as_a_request};
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->survivors, &attributes, RANKS - 1);
    for (size_t i = 0; i < LENGTH(calls); i++) {
        provoke((struct fault){.body = die_while_others_wait, .call = calls[i]}, hosts,
                1 << CULPRIT);
    }
}

static void a_death_on_this_host_within_100_ms(void) {
    provoke_deaths(ONE_HOST);
    setenv("RONDO_ALGO", "ring", 1); /* some ranks never hear from the culprit directly */
    provoke_deaths(ONE_HOST);
}

static void a_death_on_this_host_within_100_ms_in_a_job_across_hosts(void) {
    provoke_deaths("0011");
}

static void a_death_on_another_host_within_a_second(void) {
    provoke_deaths("0122");
}

/* ---- Mismatches and deadlocks ---- */

/* Each rank only sends, so its call succeeds and no message is ever read. */
static rondo_status broadcast_from_each(struct rank *rank) {
    int value = 0;
    return rondo_broadcast(rank->comm, &value, &value, 1, RONDO_INT32, rank->rank, NULL);
}

/* Each rank only receives, so no message is ever sent. */
static rondo_status broadcast_from_none(struct rank *rank) {
    int value = 0;
    const int root = rank->rank == CULPRIT ? 0 : CULPRIT;
    return rondo_broadcast(rank->comm, &value, &value, 1, RONDO_INT32, root, NULL);
}

static rondo_status receive_from_the_next(struct rank *rank) {
    return receive_from(rank, (rank->rank + 1) % rank->size);
}

static rondo_status send_much_to_the_next(struct rank *rank) {
    return rondo_send(rank->comm, rank->workspace.base, LARGE_BYTES, RONDO_INT8,
                      (rank->rank + 1) % rank->size, NULL);
}

static void fail_together(struct rank *rank, const char *part) {
    const struct fault *fault = rank->argument;
    check_usable(rank->comm);
    pass_delay(fault);
    rank_barrier(rank);
    const double began = test_clock_milliseconds();
    if (fault->call(rank) == RONDO_OK) {
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    }
    CHECK_ELAPSED(began, 0, FAULT_IS_REPORTED_WITHIN);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, part);
    rank_barrier(rank);
}

static void disagree(struct rank *rank) {
    fail_together(rank, "root");
}

static void provoke_mismatches(const char *hosts) {
    struct fault fault = {.body = disagree};
    fault.call = broadcast_from_each;
    provoke(fault, hosts, 0);
    fault.call = broadcast_from_none;
    provoke(fault, hosts, 0);
}

static void messages_that_never_meet_within_a_second(void) {
    provoke_mismatches(ONE_HOST);
}

static void messages_that_never_meet_across_hosts_within_a_second(void) {
    provoke_mismatches("0122");
}

static void wait_in_a_cycle(struct rank *rank) {
    fail_together(rank, "deadlock: ");
}

static void provoke_deadlocks(const char *hosts) {
    struct fault fault = {.body = wait_in_a_cycle};
    fault.call = receive_from_the_next;
    provoke(fault, hosts, 0);
    fault.call = send_much_to_the_next;
    provoke(fault, hosts, 0);
}

static void a_deadlock_within_a_second(void) {
    provoke_deadlocks(ONE_HOST);
}

static void a_deadlock_across_hosts_within_a_second(void) {
    provoke_deadlocks("0122");
}

/* ---- A late rank ---- */

static void run_pairs(void (*body)(struct rank *rank)) {
    run_job(&(struct job){.size = 2, .body = body});
    run_job(&(struct job){.size = 2, .body = body, .hosts = "01"});
}

static const char *standard_error_of(int pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/2", pid);
    return text_of_file(path);
}

static void come_after_the_warning(struct rank *rank) {
    if (rank->rank != CULPRIT) {
        const struct capture capture = capture_begin(STDERR_FILENO);
        share_pid(rank, 0);
        const rondo_status status = sum(rank);
        capture_end(capture);
        CHECK_OK(status);
        return;
    }
    const int waiting_pid = share_pid(rank, 0);
    const double began = test_clock_milliseconds();
    test_clock_fast_forward(FIRST_WARNING_AFTER / 1000 - 1);
    CHECK_EVENTUALLY(strchr(standard_error_of(waiting_pid), '\n'));
    CHECK_ELAPSED(began, FIRST_WARNING_AFTER, FIRST_WARNING_AFTER + 1000);
    CHECK_CONTAINS(standard_error_of(waiting_pid), name_of_rank(CULPRIT, getpid()));
    CHECK_OK(sum(rank));
}

static void the_first_warning_comes_after_a_minute(void) {
    run_pairs(come_after_the_warning);
}

static void outlast_the_timeout(struct rank *rank) {
    const int pid = share_pid(rank, CULPRIT);
    const double began = test_clock_milliseconds();
    if (rank->rank == CULPRIT) {
        test_clock_fast_forward(29);
    } else {
        CHECK_FAILS(sum(rank), RONDO_ERROR_TIMEOUT, name_of_rank(CULPRIT, pid));
        CHECK_ELAPSED(began, 30000, 31000);
    }
    rank_barrier(rank);
}

static void a_timeout_comes_on_time(void) {
    setenv("RONDO_TIMEOUT", "30", 1);
    run_pairs(outlast_the_timeout);
}

static void come_an_hour_late(struct rank *rank) {
    check_usable(rank->comm);
    rank_barrier(rank);
    const double began = test_clock_milliseconds();
    if (rank->rank == CULPRIT) {
        test_clock_fast_forward(HOUR);
    }
    check_usable(rank->comm);
    CHECK_ELAPSED(began, HOUR * 1000, 2 * HOUR * 1000);
}

static void there_is_no_deadline_by_default(void) {
    run_pairs(come_an_hour_late);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(a_death_on_this_host_within_100_ms),
        CASE_ON_CLOCK(a_death_on_this_host_within_100_ms_in_a_job_across_hosts),
        CASE_ON_CLOCK(a_death_on_another_host_within_a_second),
        CASE_ON_CLOCK(messages_that_never_meet_within_a_second),
        CASE_ON_CLOCK(messages_that_never_meet_across_hosts_within_a_second),
        CASE_ON_CLOCK(a_deadlock_within_a_second),
        CASE_ON_CLOCK(a_deadlock_across_hosts_within_a_second),
        CASE_ON_CLOCK(the_first_warning_comes_after_a_minute),
        CASE_ON_CLOCK(a_timeout_comes_on_time),
        CASE_ON_CLOCK(there_is_no_deadline_by_default),
    };
    return RUN_CASES(cases, argc, argv);
}

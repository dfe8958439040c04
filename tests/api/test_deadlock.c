/* A cycle of waits is an error that shows it. A chain of waits that has an end is none. */
#include "support/expect.h"
#include "support/process.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LARGE_BYTES = 16 << 20, /* more than a TCP connection holds */
    MOST_RANKS = 4,
    LONGER_THAN_A_REPORT_TAKES = 2000 /* milliseconds */
};

static rondo_status send_to(const struct rank *rank, int peer) {
    return rondo_send(rank->comm, rank->workspace.base, LARGE_BYTES, RONDO_INT8, peer, NULL);
}

static rondo_status receive_from(const struct rank *rank, int peer) {
    char *data = rank->workspace.base + LARGE_BYTES;
    return rondo_recv(rank->comm, data, LARGE_BYTES, RONDO_INT8, peer, NULL);
}

static rondo_status send_or_barrier(const struct rank *rank, int peer) {
    return rank->rank == 0 ? send_to(rank, peer) : rondo_barrier(rank->comm, NULL);
}

static rondo_status send_twice_in_a_group(const struct rank *rank, int peer) {
    rondo_group_start();
    send_to(rank, peer);
    send_to(rank, peer);
    return rondo_group_end();
}

struct cycle {
    int length; /* any further ranks wait for rank 0, from outside the cycle */
    rondo_status (*call)(const struct rank *rank, int peer);
    const char *names[2]; /* of rank 0's call, and of the others' */
};

static void wait_in_a_cycle(struct rank *rank) {
    const struct cycle *cycle = rank->argument;
    int pids[MOST_RANKS] = {0};
    for (int i = 0; i < rank->size; i++) {
        pids[i] = share_pid(rank, i);
    }
    const bool is_outside = rank->rank >= cycle->length;
    CHECK_FAILS(is_outside ? receive_from(rank, 0)
                           : cycle->call(rank, (rank->rank + 1) % cycle->length),
                RONDO_ERROR_MISMATCH, "deadlock: ");
    const char *text = rondo_last_error();
    for (int i = 0; i < cycle->length; i++) {
        char part[256];
        snprintf(part, sizeof part, "%s waits in %s for rank %d", name_of_rank(i, pids[i]),
                 cycle->names[i > 0], (i + 1) % cycle->length);
        CHECK_CONTAINS(text, part);
    }
    CHECK(!is_outside || !strstr(text, name_of_rank(rank->rank, getpid())));
}

static void run_cycle(int size, struct cycle cycle) {
    struct job job = {.size = size, .body = wait_in_a_cycle, .argument = &cycle};
    run_job(&job);
    job.memory = MEMORY_SHARED;
    run_job(&job);
}

#define FIRST_SEND "send 1 (transfer of 16777216 int8)"
#define FIRST_RECEIVE "recv 1 (transfer of 16777216 int8)"

static void two_large_sends(void) {
    run_cycle(2, (struct cycle){2, send_to, {FIRST_SEND, FIRST_SEND}});
}

static void two_receives(void) {
    run_cycle(2, (struct cycle){2, receive_from, {FIRST_RECEIVE, FIRST_RECEIVE}});
}

static void a_ring_of_three_and_a_bystander(void) {
    run_cycle(4, (struct cycle){3, send_to, {FIRST_SEND, FIRST_SEND}});
}

static void a_send_against_a_collective(void) {
    run_cycle(2, (struct cycle){2, send_or_barrier, {FIRST_SEND, "call 3 (barrier)"}});
}

static void groups_that_only_send(void) {
    run_cycle(3, (struct cycle){3, send_twice_in_a_group, {FIRST_SEND, FIRST_SEND}});
}

/* ---- Chains. Each rank waits for the next, and the last is late or stopped. ---- */

static void hold_up_the_last(const struct rank *rank, int last_pid) {
    const bool stops = *(const bool *)rank->argument;
    if (stops && rank->rank == 0) {
        kill(last_pid, SIGSTOP);
        CHECK_EVENTUALLY(state_of(last_pid) == 'T');
    }
}

static void *continue_later(void *pid) {
    sleep_milliseconds(LONGER_THAN_A_REPORT_TAKES);
    kill(*(int *)pid, SIGCONT);
    return NULL;
}

static void wait_in_a_chain(struct rank *rank) {
    const int last = rank->size - 1;
    int last_pid = share_pid(rank, last);
    hold_up_the_last(rank, last_pid);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, continue_later, &last_pid) == 0);
    if (rank->rank == last) {
        sleep_milliseconds(LONGER_THAN_A_REPORT_TAKES);
    } else {
        CHECK_OK(receive_from(rank, rank->rank + 1));
    }
    CHECK_OK(rank->rank > 0 ? send_to(rank, rank->rank - 1) : RONDO_OK);
    pthread_join(thread, NULL);
    check_usable(rank->comm);
}

static void a_chain_that_ends_is_no_deadlock(void) {
    run_job(&(struct job){.size = 4, .body = wait_in_a_chain, .argument = &(bool){false}});
    run_job(&(struct job){.size = 4, .body = wait_in_a_chain, .argument = &(bool){true}});
}

/* Rank 0's group waits for rank 1, which waits too, and for the late rank 2. */
static void wait_for_two_at_once(struct rank *rank) {
    if (rank->rank == 0) {
        int value = 0;
        rondo_group_start();
        rondo_recv(rank->comm, &value, 1, RONDO_INT32, 1, NULL);
        receive_from(rank, 2);
        CHECK_OK(rondo_group_end());
        CHECK_EQUAL(value, 1);
    } else if (rank->rank == 1) {
        CHECK_OK(receive_from(rank, 2));
        CHECK_OK(rondo_send(rank->comm, &rank->rank, 1, RONDO_INT32, 0, NULL));
    } else {
        sleep_milliseconds(LONGER_THAN_A_REPORT_TAKES);
        CHECK_OK(send_to(rank, 0));
        CHECK_OK(send_to(rank, 1));
    }
}

static void a_group_that_waits_for_a_late_rank_is_no_deadlock(void) {
    run_job(&(struct job){.size = 3, .body = wait_for_two_at_once});
}

/* Rank 1 is stopped inside its receive, so the cycle may be one that has already been broken. */
static void stop_inside_a_wait(struct rank *rank) {
    int pid = share_pid(rank, 1);
    int value = rank->rank;
    if (rank->rank == 1) {
        CHECK_OK(rondo_recv(rank->comm, &value, 1, RONDO_INT32, 0, NULL));
        CHECK_OK(rondo_send(rank->comm, &value, 1, RONDO_INT32, 0, NULL));
        return;
    }
    sleep_milliseconds(200); /* for it to post that it waits */
    hold_up_the_last(rank, pid);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, continue_later, &pid) == 0);
    CHECK_OK(rondo_send(rank->comm, &value, 1, RONDO_INT32, 1, NULL));
    CHECK_OK(rondo_recv(rank->comm, &value, 1, RONDO_INT32, 1, NULL));
    pthread_join(thread, NULL);
}

static void a_rank_stopped_while_it_waits_is_no_deadlock(void) {
    run_job(&(struct job){.size = 2, .body = stop_inside_a_wait, .argument = &(bool){true}});
}

/* Only rank 0 has a timeout, and it does not wait for the last rank itself. */
static void time_out_in_a_chain(struct rank *rank) {
    setenv("RONDO_TIMEOUT", rank->rank == 0 ? "2" : "0", 1);
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    const int last = rank->size - 1;
    const int first_pid = share_pid(rank, 0);
    const int last_pid = share_pid(rank, last);
    hold_up_the_last(rank, last_pid);
    if (rank->rank == 0) {
        char part[256];
        snprintf(part, sizeof part, "the chain of waits ends at %s, which is %s",
                 name_of_rank(last, last_pid),
                 *(const bool *)rank->argument ? "not responding" : "alive");
        CHECK_FAILS(receive_from(rank, 1), RONDO_ERROR_TIMEOUT, part);
        kill(last_pid, SIGCONT);
    } else if (rank->rank < last) {
        CHECK_EQUAL(receive_from(rank, rank->rank + 1), RONDO_ERROR_PEER);
    } else {
        CHECK_EVENTUALLY(kill(first_pid, 0) != 0);
    }
}

static void a_timeout_names_the_end_of_the_chain(void) {
    struct job job = {.size = 4, .without_comm = true, .body = time_out_in_a_chain};
    job.argument = &(bool){false};
    run_job(&job);
    job.argument = &(bool){true};
    run_job(&job);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(two_large_sends),
        CASE_ON_CLOCK(two_receives),
        CASE_ON_CLOCK(a_ring_of_three_and_a_bystander),
        CASE_ON_CLOCK(a_send_against_a_collective),
        CASE_ON_CLOCK(groups_that_only_send),
        CASE_ON_CLOCK(a_chain_that_ends_is_no_deadlock),
        CASE_ON_CLOCK(a_group_that_waits_for_a_late_rank_is_no_deadlock),
        CASE_ON_CLOCK(a_rank_stopped_while_it_waits_is_no_deadlock),
        CASE_ON_CLOCK(a_timeout_names_the_end_of_the_chain),
    };
    return RUN_CASES(cases, argc, argv);
}

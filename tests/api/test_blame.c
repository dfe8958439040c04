/* An error names the first culprit, even if it comes by way of a rank that has left because of it.
 */
#include "support/capture.h"
#include "support/keyed.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The one that passes the error on has the lowest number, so it is the first to be looked at. */
enum {
    PASSER,
    BYSTANDER,
    CULPRIT,
    RANKS
};

enum way_out {
    DESTROYS,
    ABORTS,
    EXITS,
    WAYS_OUT
};

static void go(struct rank *rank) {
    const enum way_out way = *(const enum way_out *)rank->argument;
    if (way == EXITS) {
        _exit(0);
    }
    CHECK_OK(way == ABORTS ? rondo_comm_abort(rank->comm) : rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
}

static void await_lost_ranks(const struct rank *rank, int expected) {
    int lost[RANKS];
    int count = 0;
    CHECK_EVENTUALLY(rondo_comm_lost_ranks(rank->comm, lost, &count) == RONDO_OK &&
                     count == expected);
}

static void run_every_way(void (*body)(struct rank *rank)) {
    static const char *const layouts[] = {NULL, "012"};
    for (size_t layout = 0; layout < LENGTH(layouts); layout++) {
        for (enum way_out way = 0; way < WAYS_OUT; way++) {
            run_job(&(struct job){.size = RANKS,
                                  .body = body,
                                  .argument = &way,
                                  .hosts = layouts[layout],
                                  .dying_ranks = 1 << CULPRIT});
        }
    }
}

/* Gives the culprit's pid to the others. It dies once they have it. */
static int lose_the_culprit(struct rank *rank) {
    const int pid = share_pid(rank, CULPRIT);
    rank_barrier(rank);
    if (rank->rank == CULPRIT) {
        raise(SIGKILL);
    }
    return pid;
}

static void submit_a_first_key_late(struct rank *rank) {
    const int pid = lose_the_culprit(rank);
    if (rank->rank == BYSTANDER) {
        await_lost_ranks(rank, 2);
    }
    CHECK_FAILS(finish(submit_barrier(keyed_of(rank), "k", NULL)), RONDO_ERROR_PEER,
                name_of_rank(CULPRIT, pid));
    CHECK_THAT(!strstr(rondo_last_error(), "rank 0"), "%s", rondo_last_error());
    if (rank->rank == PASSER) {
        go(rank);
    }
}

static void a_key_that_comes_after_both_have_gone(void) {
    run_every_way(submit_a_first_key_late);
}

static void receive_from_one_whose_key_fails(struct rank *rank) {
    const int pid = lose_the_culprit(rank);
    char byte;
    if (rank->rank == PASSER) {
        /* After a reset the death may be known already, and then the submission is refused. */
        rondo_request *request;
        const rondo_status status =
            rondo_keyed_barrier(keyed_of(rank), &(rondo_key)RONDO_KEY_INIT("k"), NULL, &request);
        CHECK_EQUAL(status == RONDO_OK ? finish(request) : status, RONDO_ERROR_PEER);
        go(rank);
        return;
    }
    CHECK_FAILS(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, PASSER, NULL), RONDO_ERROR_PEER,
                ". After that error, rank 0 (");
    CHECK(strstr(rondo_last_error(), name_of_rank(CULPRIT, pid)) == rondo_last_error());
}

static void a_plain_call_after_a_keyed_error(void) {
    run_every_way(receive_from_one_whose_key_fails);
}

static void receive_from_one_whose_subgroup_fails(struct rank *rank) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = "pair";
    rondo_comm *pair;
    CHECK_OK(rondo_comm_split(rank->comm, rank->rank == BYSTANDER ? RONDO_NO_COLOR : 0, 0, &pair,
                              &config));
    const int pid = lose_the_culprit(rank);
    char byte;
    CHECK_FAILS(rank->rank == PASSER ? rondo_barrier(pair, NULL)
                                     : rondo_recv(rank->comm, &byte, 1, RONDO_INT8, PASSER, NULL),
                RONDO_ERROR_PEER, name_of_rank(1, pid));
    CHECK_CONTAINS(rondo_last_error(), ") of group \"pair\" (rank 2 of the job) died");
    if (rank->rank == PASSER) {
        go(rank);
        CHECK_OK(rondo_comm_destroy(pair));
    }
}

static void a_plain_call_after_an_error_in_a_subgroup(void) {
    run_every_way(receive_from_one_whose_subgroup_fails);
}

static void get_over_a_keyed_error(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    CHECK_OK(finish(submit_barrier(keyed, "met", NULL)));
    if (rank->rank == BYSTANDER) {
        rank_barrier(rank);
        CHECK_OK(rondo_keyed_abort(keyed, "on purpose"));
    } else {
        rondo_request *request = submit_barrier(keyed, "k", NULL);
        rank_barrier(rank);
        CHECK_FAILS(finish(request), RONDO_ERROR_PEER, "on purpose");
    }
    CHECK_OK(rondo_keyed_reset(keyed));
}

static void leave_after_a_reset(struct rank *rank) {
    char byte;
    get_over_a_keyed_error(rank);
    if (rank->rank == BYSTANDER) {
        CHECK_FAILS(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, PASSER, NULL), RONDO_ERROR_PEER,
                    "destroyed the communicator and left");
        CHECK_THAT(!strstr(rondo_last_error(), "on purpose"), "%s", rondo_last_error());
    }
}

static void an_error_that_is_over_is_not_blamed(void) {
    run_job(&(struct job){.size = 2, .body = leave_after_a_reset});
    run_job(&(struct job){.size = 2, .body = leave_after_a_reset, .hosts = "01"});
}

static void fail_again_after_resets(struct rank *rank) {
    get_over_a_keyed_error(rank);
    get_over_a_keyed_error(rank);
    receive_from_one_whose_key_fails(rank);
}

static void a_later_error_is_blamed_like_the_first(void) {
    run_every_way(fail_again_after_resets);
}

static void disagree_in_a_nested_subgroup(struct rank *rank) {
    rondo_comm *reversed;
    rondo_comm *pair;
    CHECK_OK(rondo_comm_split(rank->comm, 0, -rank->rank, &reversed, NULL));
    CHECK_OK(rondo_comm_split(reversed, rank->rank == 0 ? RONDO_NO_COLOR : 0, 0, &pair, NULL));
    int32_t data[2] = {0};
    if (pair) {
        CHECK_FAILS(
            rondo_all_reduce(pair, data, data, (size_t)rank->rank, RONDO_INT32, RONDO_SUM, NULL),
            RONDO_ERROR_MISMATCH, "of a subgroup (rank 2 of the job) called all_reduce of 2");
    }
    CHECK_OK(rondo_comm_destroy(pair));
    CHECK_OK(rondo_comm_destroy(reversed));
}

static void a_subgroup_gives_the_numbers_in_the_job(void) {
    run_job(&(struct job){.size = RANKS, .body = disagree_in_a_nested_subgroup});
}

/* ---- A program that ends a wait by a timeout of its own ---- */

struct watchdog {
    rondo_status (*give_up)(rondo_comm *comm);
    int timeout_ms;
    rondo_comm *comm;
};

static void *give_up_later(void *argument) {
    const struct watchdog *watchdog = argument;
    sleep_milliseconds(watchdog->timeout_ms);
    CHECK_OK(watchdog->give_up(watchdog->comm));
    return NULL;
}

static void wait_for_one_that_gives_up(struct rank *rank) {
    struct watchdog watchdog = *(const struct watchdog *)rank->argument;
    const bool is_long = watchdog.timeout_ms > 1000;
    const int pid = share_pid(rank, CULPRIT);
    char byte;
    if (rank->rank == PASSER) {
        const struct capture capture = capture_begin(STDERR_FILENO);
        pthread_t thread;
        watchdog.comm = rank->comm;
        CHECK(pthread_create(&thread, NULL, give_up_later, &watchdog) == 0);
        CHECK(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, CULPRIT, NULL) != RONDO_OK);
        pthread_join(thread, NULL);
        CHECK_EQUAL(occurrences(capture_end(capture), name_of_rank(CULPRIT, pid)), is_long);
    } else if (rank->rank == BYSTANDER) {
        CHECK_FAILS(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, PASSER, NULL), RONDO_ERROR_PEER,
                    "ed the communicator");
        CHECK_EQUAL(occurrences(rondo_last_error(), name_of_rank(CULPRIT, pid)), is_long);
    }
    rank_barrier(rank);
}

static void giving_up_on_a_long_wait_names_the_late_rank(void) {
    static const struct watchdog watchdogs[] = {{rondo_comm_abort, 1100, NULL},
                                                {rondo_comm_revoke, 1100, NULL},
                                                {rondo_comm_abort, 900, NULL}};
    for (size_t i = 0; i < LENGTH(watchdogs); i++) {
        struct job job = {
            .size = RANKS, .body = wait_for_one_that_gives_up, .argument = &watchdogs[i]};
        run_job(&job);
        job.hosts = "012";
        run_job(&job);
    }
}

static void give_up_on_start_up(struct rank *rank) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.nonblocking = true;
    const struct capture capture = capture_begin(STDERR_FILENO);
    rondo_comm *comm;
    CHECK_EQUAL(rondo_comm_create(&comm, &rank->id, 0, 2, RONDO_DEVICE_HOST, &config),
                RONDO_IN_PROGRESS);
    sleep_milliseconds(1100);
    CHECK_OK(rondo_comm_abort(comm));
    CHECK_CONTAINS(capture_end(capture), "in start-up for rank 1, which has not arrived");
}

static void giving_up_on_start_up_names_the_missing_rank(void) {
    run_job(&(struct job){.size = 1, .body = give_up_on_start_up, .without_comm = true});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_key_that_comes_after_both_have_gone),
        CASE(a_plain_call_after_a_keyed_error),
        CASE(a_plain_call_after_an_error_in_a_subgroup),
        CASE(an_error_that_is_over_is_not_blamed),
        CASE(a_later_error_is_blamed_like_the_first),
        CASE(a_subgroup_gives_the_numbers_in_the_job),
        CASE_ON_CLOCK(giving_up_on_a_long_wait_names_the_late_rank),
        CASE_ON_CLOCK(giving_up_on_start_up_names_the_missing_rank),
    };
    return RUN_CASES(cases, argc, argv);
}

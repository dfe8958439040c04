/* Every life-cycle call in every state of a communicator, against a table that is written out. */
#include "support/expect.h"

#include <stdatomic.h>
#include <stdlib.h>

enum state {
    SAME, /* in the table: the call leaves the state alone */
    CREATING,
    CREATE_FAILED,
    READY,
    SUSPENDED,
    FAILED,
    REVOKED,
    SHRUNK,
    FINALIZED,
    FINALIZED_FAILED,
    FINALIZED_REVOKED,
    CLOSED,
    STATE_COUNT
};

enum call {
    GET_ERROR,
    GET_RANK,
    SET_TIMEOUT,
    BARRIER,
    SPLIT,
    GROW,
    SHRINK,
    SHRINK_AND_REVOKE,
    REVOKE,
    FINALIZE,
    SUSPEND,
    RESUME,
    DESTROY,
    ABORT,
    CALL_COUNT
};

#define OK RONDO_OK
#define WAIT RONDO_IN_PROGRESS
#define ARG RONDO_ERROR_ARGUMENT
#define USE RONDO_ERROR_USAGE
#define LATE RONDO_ERROR_TIMEOUT /* how the set-up is made to fail */
#define MIS RONDO_ERROR_MISMATCH /* how a ready communicator is */
#define GONE RONDO_ERROR_ABORTED

/* clang-format off */
static const rondo_status results[STATE_COUNT][CALL_COUNT] = {
    /*                    error rank  t/out barr. split grow  shr.  s+rev rev.  final susp. res.  destroy abort */
    [CREATING] =          {WAIT, ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  ARG,  OK, OK},
    [CREATE_FAILED] =     {LATE, LATE, LATE, LATE, LATE, LATE, LATE, LATE, LATE, LATE, LATE, LATE, OK, OK},
    [READY] =             {OK,   OK,   OK,   OK,   OK,   OK,   OK,   OK,   OK,   OK,   OK,   USE,  OK, OK},
    [SUSPENDED] =         {OK,   OK,   OK,   USE,  OK,   OK,   OK,   OK,   OK,   OK,   USE,  OK,   OK, OK},
    [FAILED] =            {MIS,  OK,   MIS,  MIS,  MIS,  MIS,  OK,   OK,   OK,   MIS,  MIS,  MIS,  OK, OK},
    [REVOKED] =           {OK,   OK,   USE,  USE,  OK,   OK,   OK,   OK,   OK,   ARG,  USE,  USE,  OK, OK},
    [SHRUNK] =            {OK,   OK,   USE,  USE,  OK,   OK,   OK,   OK,   OK,   OK,   USE,  USE,  OK, OK},
    [FINALIZED] =         {OK,   OK,   OK,   USE,  USE,  USE,  USE,  USE,  OK,   ARG,  USE,  USE,  OK, OK},
    [FINALIZED_FAILED] =  {MIS,  OK,   MIS,  MIS,  USE,  USE,  USE,  USE,  OK,   MIS,  MIS,  MIS,  OK, OK},
    [FINALIZED_REVOKED] = {OK,   OK,   USE,  USE,  USE,  USE,  USE,  USE,  OK,   ARG,  USE,  USE,  OK, OK},
    [CLOSED] =            {GONE, GONE, GONE, GONE, GONE, GONE, GONE, GONE, OK,   GONE, GONE, GONE, OK, OK},
};
/* clang-format on */

/* Besides these, a destroy or an abort always closes it. */
static const enum state moves[STATE_COUNT][CALL_COUNT] = {
    [READY] = {[SHRINK_AND_REVOKE] = SHRUNK,
               [REVOKE] = REVOKED,
               [FINALIZE] = FINALIZED,
               [SUSPEND] = SUSPENDED},
    [SUSPENDED] = {[SHRINK_AND_REVOKE] = SHRUNK,
                   [REVOKE] = REVOKED,
                   [FINALIZE] = FINALIZED,
                   [RESUME] = READY},
    [FAILED] = {[SHRINK_AND_REVOKE] = SHRUNK, [REVOKE] = REVOKED},
    [SHRUNK] = {[FINALIZE] = FINALIZED_REVOKED},
    [FINALIZED] = {[REVOKE] = FINALIZED_REVOKED},
    [FINALIZED_FAILED] = {[REVOKE] = FINALIZED_REVOKED},
};

static const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

static rondo_status end_child(const struct rank *rank, rondo_status status, rondo_comm *child,
                              int size) {
    CHECK((child != NULL) == (status == RONDO_OK));
    if (child) {
        int found;
        CHECK_OK(rondo_comm_size(child, &found));
        CHECK_EQUAL(found, size);
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_destroy(child));
    return status;
}

/* Rank 0's process also holds the new rank. */
static rondo_status grow(const struct rank *rank, rondo_comm *comm) {
    rondo_unique_id id;
    rondo_comm *newcomer = NULL;
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&id));
        CHECK_EQUAL(rondo_comm_create(&newcomer, &id, 2, 3, RONDO_DEVICE_HOST, &nonblocking), WAIT);
    }
    rondo_comm *child;
    const rondo_status status = rondo_comm_grow(comm, newcomer ? &id : NULL, 3, &child, NULL);
    CHECK_OK(status == RONDO_OK ? rondo_comm_destroy(newcomer) : rondo_comm_abort(newcomer));
    return end_child(rank, status, child, 3);
}

/* Both ranks make every call. In a shrink each excludes the other. */
static rondo_status make_call(const struct rank *rank, rondo_comm *comm, enum call call) {
    int other = 1 - rank->rank;
    rondo_comm *child;
    rondo_status status;
    switch (call) {
    case GET_ERROR:
        return rondo_comm_error(comm);
    case GET_RANK:
        return rondo_comm_rank(comm, &other);
    case SET_TIMEOUT:
        return rondo_comm_set_timeout(comm, 0);
    case BARRIER:
        return rondo_barrier(comm, NULL);
    case SPLIT:
        status = rondo_comm_split(comm, 0, 0, &child, NULL);
        return end_child(rank, status, child, 2);
    case GROW:
        return grow(rank, comm);
    case SHRINK:
    case SHRINK_AND_REVOKE:
        status = rondo_comm_shrink(comm, &other, 1, call == SHRINK ? 0 : RONDO_SHRINK_REVOKE,
                                   &child, NULL);
        return end_child(rank, status, child, 1);
    case REVOKE:
        return rondo_comm_revoke(comm);
    case FINALIZE:
        return rondo_comm_finalize(comm);
    case SUSPEND:
        return rondo_comm_suspend(comm);
    case RESUME:
        return rondo_comm_resume(comm);
    case DESTROY:
        return rondo_comm_destroy(comm);
    default:
        return rondo_comm_abort(comm);
    }
}

static enum state step(const struct rank *rank, rondo_comm *comm, enum state state,
                       enum call call) {
    rank_barrier(rank);
    const rondo_status status = make_call(rank, comm, call);
    CHECK_THAT(status == results[state][call], "call %d in state %d gave %d, not %d: %s", call,
               state, status, results[state][call], rondo_last_error());
    if (call == DESTROY || call == ABORT) {
        return CLOSED;
    }
    return moves[state][call] == SAME ? state : moves[state][call];
}

/* Its other rank never comes. The test clock stands still until a call waits. */
static rondo_comm *make_alone(const char *timeout) {
    rondo_unique_id id;
    rondo_comm *comm;
    CHECK_OK(rondo_unique_id_create(&id));
    setenv("RONDO_INIT_TIMEOUT", timeout, 1);
    CHECK_EQUAL(rondo_comm_create(&comm, &id, 0, 2, RONDO_DEVICE_HOST, &nonblocking), WAIT);
    unsetenv("RONDO_INIT_TIMEOUT");
    return comm;
}

/* In a group, the finalize comes before the failure. */
static void disagree(const struct rank *rank, rondo_comm *comm, bool finalizes) {
    int32_t data[2] = {0};
    CHECK_OK(rondo_group_start());
    CHECK_OK(
        rondo_all_reduce(comm, data, data, 1 + (size_t)rank->rank, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_OK(finalizes ? rondo_comm_finalize(comm) : RONDO_OK);
    CHECK_EQUAL(rondo_group_end(), MIS);
}

static rondo_comm *make_in_state(const struct rank *rank, enum state wanted) {
    rondo_comm *comm;
    if (wanted == CREATING || wanted == CREATE_FAILED) {
        comm = make_alone(wanted == CREATING ? "2" : "0.02");
        CHECK_EVENTUALLY(wanted == CREATING || rondo_comm_error(comm) != WAIT);
        return comm;
    }
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &comm, NULL));
    if (wanted == FAILED || wanted == FINALIZED_FAILED) {
        disagree(rank, comm, wanted == FINALIZED_FAILED);
    } else if (wanted == FINALIZED_REVOKED) {
        step(rank, comm, step(rank, comm, READY, FINALIZE), REVOKE);
    } else if (wanted != READY) {
        static const enum call ways[] = {[SUSPENDED] = SUSPEND,
                                         [REVOKED] = REVOKE,
                                         [SHRUNK] = SHRINK_AND_REVOKE,
                                         [FINALIZED] = FINALIZE,
                                         [CLOSED] = ABORT};
        step(rank, comm, READY, ways[wanted]);
    }
    return comm;
}

static void walk(struct rank *rank) {
    /* No two states answer these alike, so they show where the call has led. */
    static const enum call probes[] = {GET_ERROR, BARRIER, SET_TIMEOUT, SHRINK, FINALIZE, ABORT};
    for (enum state first = CREATING; first < STATE_COUNT; first++) {
        for (enum call call = 0; call < CALL_COUNT; call++) {
            rondo_comm *comm = make_in_state(rank, first);
            enum state state = step(rank, comm, first, call);
            for (size_t i = 0; i < LENGTH(probes); i++) {
                state = step(rank, comm, state, probes[i]);
            }
        }
    }
}

static void every_call_in_every_state(void) {
    run_job(&(struct job){.size = 2, .body = walk});
}

struct watchdog {
    rondo_comm *comm;
    atomic_bool has_begun;
    atomic_bool is_over;
};

static void *poll_for_errors(void *argument) {
    struct watchdog *watchdog = argument;
    while (!atomic_load(&watchdog->is_over)) {
        CHECK_OK(rondo_comm_error(watchdog->comm));
        atomic_store(&watchdog->has_begun, true);
    }
    return NULL;
}

/* PyTorch's watchdog would end the process. */
static void a_revocation_never_shows_as_an_error(void) {
    for (int round = 0; round < 100; round++) {
        struct watchdog watchdog = {0};
        CHECK_OK(rondo_comm_create(&watchdog.comm, NULL, 0, 1, RONDO_DEVICE_HOST, NULL));
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, poll_for_errors, &watchdog) == 0);
        CHECK_EVENTUALLY(atomic_load(&watchdog.has_begun));
        CHECK_OK(rondo_comm_revoke(watchdog.comm));
        atomic_store(&watchdog.is_over, true);
        pthread_join(thread, NULL);
        CHECK_OK(rondo_comm_destroy(watchdog.comm));
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(every_call_in_every_state),
        CASE(a_revocation_never_shows_as_an_error),
    };
    return RUN_CASES(cases, argc, argv);
}

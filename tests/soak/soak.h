/* One round of the soak: a job, a fault, and what each rank made of it. */
#pragma once

#include "rondo.h"
#include "support/scenarios.h"
#include "util/clock.h"
#include "util/hash_table.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum {
    SOAK_MOST_RANKS = 16,
    SOAK_TEXT_BYTES = 1024
};

enum series {
    SERIES_ROUND,
    SERIES_STEPS,
    SERIES_FIRST_RANK,
    SERIES_FIRST_HOST = SERIES_FIRST_RANK + SOAK_MOST_RANKS
};

enum fault {
    FAULT_KILL,
    FAULT_KILL_LEAVING_CHILD,
    FAULT_PAUSE,  /* SIGSTOP, then SIGCONT */
    FAULT_FREEZE, /* SIGSTOP for good */
    FAULT_LATENESS,
    FAULT_COUNT
};

enum stage {
    STAGE_STARTING,
    STAGE_WORKING,
    STAGE_REPORTED
};

/* A rank writes these before the stage that announces them. */
struct report {
    _Atomic enum stage stage;
    int pid;
    rondo_status status;
    char text[SOAK_TEXT_BYTES];
    int64_t failed_at;
    double share_of_core; /* while it waited for a late rank */
};

/* In memory that the ranks share with the command. */
struct round {
    uint64_t seed;
    int size;
    int host_count;
    enum fault fault;
    int victim;
    bool strikes_at_start_up;
    bool rank_0_makes_id;
    int64_t delay;    /* before the fault */
    int64_t duration; /* of a pause, or of lateness */
    int timeout_ms;   /* for the waits that only a timeout can end */

    rondo_unique_id id;
    atomic_bool has_id;
    atomic_bool should_finish;
    atomic_bool may_exit;
    _Atomic int64_t struck_at;
    atomic_int orphan; /* the pid of the child that the victim left */
    struct report reports[SOAK_MOST_RANKS];
};

/* The state for one series of random draws. Neighbouring seeds and series have nothing in common.
 */
static inline uint64_t series_of(uint64_t seed, int series) {
    char text[48];
    const int length =
        snprintf(text, sizeof text, "%llu, series %d", (unsigned long long)seed, series);
    return hash_bytes(0, text, (size_t)length);
}

static inline int host_of(const struct round *round, int rank) {
    uint64_t state = series_of(round->seed, SERIES_FIRST_HOST + rank);
    return (int)random_below(&state, (uint64_t)round->host_count);
}

static inline bool fault_kills(enum fault fault) {
    return fault == FAULT_KILL || fault == FAULT_KILL_LEAVING_CHILD;
}

static inline bool victim_comes_back(const struct round *round) {
    return round->fault == FAULT_PAUSE || round->fault == FAULT_LATENESS;
}

/* A rank's process. It exits with a message if a result is wrong or something is left behind. */
_Noreturn void soak_rank_main(struct round *round, int rank);

/* Runs the round and ends all its processes. If it went wrong, says how and gives false. */
bool soak_round_run(struct round *round);

/* Whether the victim died before it met any rank, so that only RONDO_INIT_TIMEOUT could tell. */
bool soak_victim_was_missing(const struct round *round);

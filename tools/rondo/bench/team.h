/*
 * The benchmark's workers (threads, in one process or several) meet in shared memory of their own,
 * so that the method owes nothing to the library under test. All of them make each call here.
 */
#ifndef RONDO_BENCH_TEAM_H
#define RONDO_BENCH_TEAM_H

#include "rondo/bench/options.h"

#include <stdatomic.h>
#include <stdint.h>

enum {
    TEAM_MESSAGE_BYTES = 128,
    TEAM_ALIGNMENT = 128 /* two cache lines, since CPUs fetch them in pairs */
};

/* Starts as zeros. */
struct team_board {
    _Alignas(TEAM_ALIGNMENT) atomic_uint_fast64_t arrivals;
    _Alignas(TEAM_ALIGNMENT) double values[MAX_RANKS];
    char message[TEAM_MESSAGE_BYTES];
};

/* One worker's view of the team. */
struct team {
    struct team_board *board;
    int index;
    int size;
    bool has_own_cpu;
    void (*while_waiting)(void); /* may be NULL */
    uint_fast64_t arrivals_so_far;
};

void team_barrier(struct team *team);

double team_summarize(struct team *team, double value, enum summary summary);

/* Copies the first worker's message to the others. */
void team_share(struct team *team, void *message, size_t bytes);

#endif

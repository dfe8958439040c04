/* Helpers for keyed collectives, and the jobs that run both on the host and on a GPU. */
#pragma once

#include "support/expect.h"
#include "support/trial.h"

rondo_keyed *keyed_of(const struct rank *rank);

/* Waits for the request, and frees it. */
rondo_status finish(rondo_request *request);

/* A barrier by that name, which may come after one other. */
rondo_request *submit_barrier(rondo_keyed *keyed, const char *name, const char *after);

struct keyed_storm {
    uint64_t seed;
    int key_count;
    int thread_count; /* on each rank; with one, PreMulSum is among the operators */
};

/*
 * Every kind of collective, with reused keys, dependencies and priorities, submitted in a random
 * order with random delays beside ordinary calls. The job's argument is a keyed_storm.
 */
void keyed_storm_body(struct rank *rank);

/* The keyed half of that, for a rank that is a replica. */
void keyed_storm_run(struct rank *rank, rondo_keyed *keyed, const struct keyed_storm *storm);

/* Rank 0 resets from several threads at once, and the others as often from one. */
void keyed_reset_from_threads(struct rank *rank, rondo_keyed *keyed);

/* Job bodies that need no argument. */
void keyed_uneven_body(struct rank *rank);
void keyed_idle_body(struct rank *rank); /* one rank to a process */
void keyed_abort_and_reset_body(struct rank *rank);

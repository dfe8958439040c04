/* Jobs that the tests run on many kinds of simulated machine. */
#pragma once

#include "sim/machine.h"
#include "support/ranks.h"

enum {
    NOT_READY = 600,
    LARGE_COUNT = 1 << 19
};

/* Each machine has a new seed for its delays and operations. TEST_SEED gives others. */
void make_machine(struct sim_description description);

struct job job_of(int size, void (*body)(struct rank *));

/* The rank that dies or disagrees on the latest machine. */
int culprit_among(int size);

/* ---- Bodies ---- */

void compute_hashes(struct rank *rank);
void compare_every_type(struct rank *rank);
void try_properties(struct rank *rank);

/* The culprit dies with work on its GPU, before the last call. The others shrink. */
void lose_a_rank(struct rank *rank);

void disagree(struct rank *rank);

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

/* ---- Clusters ---- */

struct cluster {
    int hosts;
    int gpus;          /* of each */
    int missing_ranks; /* of the last host */
    int sms;           /* or 0 for the usual few */
};

/* These make a new machine. The job lasts until the next call. */
struct job job_on(struct cluster cluster, void (*body)(struct rank *));
void run_on(struct cluster cluster, void (*body)(struct rank *));

enum network {
    TCP = 1,
    GPUDIRECT = 2
};

/* A brief run takes only the given networks. */
void on_each_network(void (*check)(struct cluster), struct cluster cluster, int brief);

/* What a job's ranks have sent to other hosts. */
struct sent {
    uint64_t messages;
    uint64_t most_bytes; /* of any rank */
};

/* A host that has a late rank does not relay, so the job is repeated until none has. */
struct sent count_sent(struct job job);

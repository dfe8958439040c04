/* The cost model: an algorithm says what work it does, and the model says how long that takes. */
#ifndef RONDO_ALGO_COST_H
#define RONDO_ALGO_COST_H

#include "algo/algo.h"

/* A request, in the terms that an algorithm's load depends on. */
struct algo_job {
    enum kind kind;
    int rank_count;
    double bytes;         /* of `count` elements */
    double partial_bytes; /* of as many partial results; `bytes` if nothing is reduced */
};

/* The work of one operation. The amounts are those of the busiest rank. */
struct algo_load {
    int hops;              /* messages, one after another, on the longest path */
    int idle_hops;         /* those for which the next rank has nothing else to do */
    bool one_way;          /* no rank waits for an answer, so batches follow without a pause */
    int links;             /* peers */
    int messages;          /* sent and received, for one tile */
    int message_chunks;    /* as in the plan; 0 stands for 1 */
    double message_bytes;  /* the largest message, were it not cut into tiles */
    double moved_bytes;    /* sent and received */
    double combined_bytes; /* read by steps that reduce */
    double busy_ranks;     /* all ranks' work, as a multiple of this rank's */
};

struct algo_job cost_job(const struct algo_request *request);

/* Whether a slot holds a useful piece of every chunk of the largest message. */
bool cost_fits_slot(const struct algo_load *load);

double cost_microseconds(const struct algo_request *request, const struct algo_load *load);

#endif

/* The cost model: an algorithm says what work it does, and the model says how long that takes. */
#ifndef RONDO_ALGO_COST_H
#define RONDO_ALGO_COST_H

#include "algo/algo.h"

enum {
    MOST_MESSAGE_CHUNKS = 256 /* with more, a slot would not hold a useful piece of each */
};

/* A request, in the terms that an algorithm's load depends on. */
struct algo_call {
    enum kind kind;
    int rank_count;
    const struct placement *placement; /* NULL unless it spans hosts */
    bool any_order;
    double bytes;         /* of `count` elements */
    double partial_bytes; /* of as many partial results; `bytes` if nothing is reduced */
};

static inline struct plan_shape call_shape(const struct algo_call *call) {
    return (struct plan_shape){.kind = call->kind,
                               .rank_count = call->rank_count,
                               .placement = call->placement,
                               .any_order = call->any_order};
}

/* How much of a load crosses the network. */
struct network_load {
    int hops;
    int links;
    int messages;
    int senders;       /* the ranks of the busiest host that share its traffic */
    double host_bytes; /* that it sends or receives, whichever are more */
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
    struct network_load network;
};

struct algo_call cost_call(const struct algo_request *request);

double cost_microseconds(const struct algo_request *request, const struct algo_load *load);

#endif

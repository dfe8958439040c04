/*
 * What an algorithm provides. To add one, define `const struct algorithm_info algo_NAME` in a file
 * of its own, and add its row to FOR_EACH_ALGORITHM.
 */
#pragma once

#include "algo/algo.h"
#include "algo/stores.h"
#include "util/util.h"

/* ---- The cost model: an algorithm says what work it does, and this how long that takes ---- */

enum {
    MOST_MESSAGE_CHUNKS = 256 /* with more, a slot would not hold a useful piece of each */
};

/* A request, in the terms that an algorithm's load depends on. */
struct algo_call {
    enum kind kind;
    int rank_count;
    const struct placement *placement; /* NULL unless it spans hosts */
    bool any_order;
    int partial_width;    /* as in a plan's shape */
    double bytes;         /* of `count` elements */
    double partial_bytes; /* of as many partial results; `bytes` if nothing is reduced */
};

static inline struct plan_shape call_shape(const struct algo_call *call) {
    return (struct plan_shape){.kind = call->kind,
                               .rank_count = call->rank_count,
                               .placement = call->placement,
                               .any_order = call->any_order,
                               .partial_width = call->partial_width};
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
    bool has_replies;      /* each message gets one of its own size back */
    int links;             /* peers */
    int messages;          /* sent and received, for one tile */
    int step_operands;     /* the most sources or destinations of a step; 0 if always few */
    int message_chunks;    /* as in the plan; 0 stands for 1 */
    double message_bytes;  /* the largest message, were it not cut into tiles */
    double moved_bytes;    /* sent and received */
    double combined_bytes; /* read by steps that reduce */
    double busy_ranks;     /* all ranks' work, as a multiple of this rank's */
    struct network_load network;
};

struct algo_call cost_call(const struct algo_request *request);

double cost_microseconds(const struct algo_request *request, const struct algo_load *load);

/* ---- An algorithm ---- */

/* Only one_shot and mapped are asked to build for a single rank. */
typedef void algo_build_function(struct plan_builder *builder, const struct plan_shape *shape);

/* The part of the whole load that crosses the network, for a call that spans hosts. */
typedef struct network_load algo_network_function(const struct algo_call *call,
                                                  const struct algo_load *whole);

struct algorithm_info {
    algo_build_function *build[KIND_COUNT]; /* NULL for a kind that it does not serve */
    struct algo_load (*load)(const struct algo_call *call);
    algo_network_function *network_load; /* NULL if `load` fills that in */
    bool reorders; /* against the contract's order, so it reduces only integers, min and max */
    bool is_mapped;
    bool is_direct;   /* see algo_is_direct */
    bool needs_hosts; /* it is neither chosen nor asked to build for ranks on one host */
};

#define DECLARE_ALGORITHM(constant, name) extern const struct algorithm_info algo_##name;
FOR_EACH_ALGORITHM(DECLARE_ALGORITHM)

extern const struct algorithm_info *const algorithm_table[ALGO_COUNT];

/* ---- Parts that algorithms share ---- */

/* Builds any kind in one exchange. */
algo_build_function one_shot_build;

/* Sends each peer its chunk, and begins the step that combines this rank's chunk. */
algo_build_function one_shot_begin_reduce_scatter;

/* Adds the link to every peer as a destination, starting with the next rank. */
algo_build_function one_shot_to_all_peers;

/* Receives each peer's chunk of the output, in the order in which the peers send. */
algo_build_function one_shot_collect_chunks;

/* For any plan that treats all peers alike. */
algo_network_function one_shot_network_load;

/* The rank `distance` places further round the circle. The distance may be negative. */
static inline int rank_at(const struct plan_shape *shape, int distance) {
    const int rank = (shape->rank + distance) % shape->rank_count;
    return rank < 0 ? rank + shape->rank_count : rank;
}

/* Likewise, on a circle that visits all ranks of one host before it goes on to the next. */
static inline int rank_along_hosts(const struct plan_shape *shape, int distance) {
    const struct placement *placement = shape->placement;
    if (!placement) {
        return rank_at(shape, distance);
    }
    const int detour = placement->positions[shape->rank] - shape->rank;
    return placement->members[rank_at(shape, detour + distance)];
}

/* How many places this rank comes after the root. */
static inline int distance_from_root(const struct plan_shape *shape) {
    return rank_at(shape, -shape->root);
}

/* How many doublings lead from 1 to at least `value`. */
static inline int doublings(int value) {
    return value <= 1 ? 0 : 32 - __builtin_clz((unsigned)value - 1);
}

/* The levels of a tree or a butterfly on true rank numbers at which partners may be remote. */
static inline int levels_across_hosts(const struct algo_call *call) {
    return doublings(call->rank_count) - doublings(call->placement->block_size);
}

/* The most aligned blocks, each of which exchanges its own data, that one host has. */
static inline int blocks_on_host(const struct placement *placement) {
    return (placement->largest_host - 1) / placement->block_size + 1;
}

/* The pairs of a rank on the largest host and a rank elsewhere. */
static inline double pairs_leaving_host(const struct placement *placement) {
    return (double)placement->largest_host * (placement->rank_count - placement->largest_host);
}

/*
 * What an algorithm provides. To add one, define `const struct algorithm_info algo_NAME` in a file
 * of its own, and add its row to FOR_EACH_ALGORITHM.
 */
#ifndef RONDO_ALGO_ALGORITHM_H
#define RONDO_ALGO_ALGORITHM_H

#include "algo/algo.h"
#include "algo/cost.h"
#include "plan/builder.h"

/* Only one_shot and mapped are asked to build for a single rank. */
typedef void algo_build_function(struct plan_builder *builder, const struct plan_shape *shape);

struct algorithm_info {
    algo_build_function *build[KIND_COUNT]; /* NULL for a kind that it does not serve */
    struct algo_load (*load)(const struct algo_job *job);
    bool reorders; /* it combines in an order that is not the contract's */
    bool on_device;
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

/* The doubling half of `halving`, on its own. */
algo_build_function doubling_all_gather;
algo_build_function doubling_barrier;

/* The rank `distance` places further round the circle. The distance may be negative. */
static inline int rank_at(const struct plan_shape *shape, int distance) {
    const int rank = (shape->rank + distance) % shape->rank_count;
    return rank < 0 ? rank + shape->rank_count : rank;
}

/* How many places this rank comes after the root. */
static inline int distance_from_root(const struct plan_shape *shape) {
    return rank_at(shape, -shape->root);
}

/* How many doublings lead from 1 to at least `value`. */
static inline int doublings(int value) {
    return value <= 1 ? 0 : 32 - __builtin_clz((unsigned)value - 1);
}

#endif

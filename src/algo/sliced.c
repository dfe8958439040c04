/*
 * Sliced: as many ranks as every team has each take a slice of the data across the network, and
 * halve it on the way. A host sends about twice the data at most, and uses all of its NICs.
 */
#include "algo/hierarchy.h"

#include <limits.h>

/* Then 1/32 is left. Halving that would save few bytes, and make tiles and messages tiny. */
enum {
    MOST_HALVINGS = 5
};

static struct cut cut_for(const struct plan_shape *shape) {
    return hierarchy_cut(shape, INT_MAX, MOST_HALVINGS);
}

static void build(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct cut cut = cut_for(shape);
    hierarchy_build(builder, &cut);
}

static struct algo_load load(const struct algo_job *job) {
    const struct plan_shape shape = job_shape(job);
    const struct cut cut = cut_for(&shape);
    return hierarchy_load(job, &cut);
}

const struct algorithm_info algo_sliced = {
    .build =
        {
            [KIND_ALL_REDUCE] = build,
            [KIND_REDUCE_SCATTER] = build,
            [KIND_REDUCE] = build,
            [KIND_ALL_GATHER] = build,
            [KIND_BROADCAST] = build,
        },
    .load = load,
    .needs_hosts = true,
};

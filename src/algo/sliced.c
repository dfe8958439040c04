/*
 * Sliced: as many ranks as every team has each take a slice of the data across the network, and
 * halve it on the way. A host sends about twice the data at most, and uses all of its NICs.
 */
#include "algo/hierarchy.h"

#include <limits.h>

/* Five halvings leave 1/32. More would save few bytes, and make tiles and messages tiny. */
static const struct grain grain = {.most_slices = INT_MAX, .most_halvings = 5};

static void build(struct plan_builder *builder, const struct plan_shape *shape) {
    hierarchy_build(builder, shape, grain);
}

static struct algo_load load(const struct algo_job *job) {
    return hierarchy_load(job, grain);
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

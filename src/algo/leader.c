/*
 * Leader: one rank of each team speaks for it, and the leaders exchange all that they have at each
 * level. The fewest hops and messages across the network, but all of the data at every hop.
 */
#include "algo/hierarchy.h"

static const struct grain grain = {.most_slices = 1, .most_halvings = 0};

static void build(struct plan_builder *builder, const struct plan_shape *shape) {
    hierarchy_build(builder, shape, grain);
}

static struct algo_load load(const struct algo_job *job) {
    return hierarchy_load(job, grain);
}

const struct algorithm_info algo_leader = {
    .build =
        {
            [KIND_ALL_REDUCE] = build,
            [KIND_REDUCE_SCATTER] = build,
            [KIND_REDUCE] = build,
            [KIND_ALL_GATHER] = build,
            [KIND_BROADCAST] = build,
            [KIND_BARRIER] = build,
        },
    .load = load,
    .needs_hosts = true,
};

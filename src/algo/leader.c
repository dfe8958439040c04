/*
 * Leader: one rank of each team speaks for it, and the leaders exchange all that they have at each
 * level. The fewest hops and messages across the network, but all of the data at every hop.
 */
#include "algo/hierarchy.h"

static struct cut cut_for(const struct plan_shape *shape) {
    return hierarchy_cut(shape, 1, 0);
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

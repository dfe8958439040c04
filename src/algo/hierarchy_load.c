#include "algo/hierarchy.h"

/* What an agent does in the butterfly, or in a broadcast's tree. */
struct agent_work {
    int hops;
    int links;
    int sends;    /* for one tile */
    double bytes; /* sent or received, whichever are more */
    double combined_bytes;
};

static struct agent_work broadcast_work(const struct cut *cut, double slice_bytes) {
    const int children = min_int(2, cut->teams.count - 1);
    return (struct agent_work){.hops = doublings(cut->teams.count + 1) - 1,
                               .links = min_int(3, cut->teams.count - 1),
                               .sends = children,
                               .bytes = children * slice_bytes};
}

static struct agent_work butterfly_work(const struct algo_job *job, const struct cut *cut,
                                        double slice_bytes, double partial_bytes) {
    const int levels = doublings(cut->teams.count);
    const int combines = job->kind != KIND_ALL_GATHER;
    const int spreads = job->kind != KIND_REDUCE_SCATTER;
    const bool has_ghosts = cut->teams.count != 1 << levels;

    const double cell = 1.0 / (1 << cut->halvings);
    const double partials = combines * partial_bytes * (1 - cell + (levels - cut->halvings) * cell);
    const double results = spreads * slice_bytes * (1 - cell);
    const int hops = combines * levels + spreads * cut->halvings;
    return (struct agent_work){.hops = hops,
                               .links = has_ghosts ? 2 * levels - 1 : levels,
                               .sends = has_ghosts ? hops + hops / 2 : hops,
                               .bytes = (has_ghosts ? 1.5 : 1) * (partials + results),
                               .combined_bytes = 2 * partials};
}

struct algo_load hierarchy_load(const struct algo_job *job, struct grain grain) {
    const struct plan_shape shape = job_shape(job);
    const struct cut cut = hierarchy_cut(&shape, grain);
    const bool reduces = kind_table[job->kind].reduces;
    const bool is_split = plan_splits_count(job->kind);
    const bool is_broadcast = job->kind == KIND_BROADCAST;
    const int slices = cut.slice_count;
    const int mates = cut.teams.largest - 1;
    const double share = (is_split ? 1.0 : job->rank_count) / slices;
    const double slice_bytes = share * job->bytes;
    const double partial_bytes = share * job->partial_bytes;

    const int slice_chunks = is_split ? 1 << cut.halvings : (job->rank_count - 1) / slices + 1;
    const int message_chunks = hierarchy_message_chunks(slice_chunks);
    const int parts = (slice_chunks - 1) / message_chunks + 1;
    struct agent_work agent = is_broadcast ? broadcast_work(&cut, slice_bytes)
                                           : butterfly_work(job, &cut, slice_bytes, partial_bytes);
    agent.hops += max_int(0, parts - 2);
    agent.sends += max_int(0, parts - 2);

    /* In a stage within the team an agent meets every mate, and every other agent once more. */
    const int stages = mates == 0 ? 0 : is_split && !is_broadcast ? 2 : 1;
    const int slices_moved = stages * (mates + slices - 1);
    const int packings = is_split || message_chunks == 1 ? 0 : 2 * slices;
    const int agents = slices * cut.teams.count;
    const int senders = slices * ((job->placement->largest_host - 1) / cut.teams.largest + 1);
    return (struct algo_load){
        .hops = agent.hops + stages * parts + (!is_split && mates >= slices),
        .one_way = is_broadcast,
        .links = mates + agent.links,
        .messages = slices_moved * parts + 2 * agent.sends,
        .message_chunks = message_chunks,
        .message_bytes = partial_bytes * message_chunks / slice_chunks,
        .moved_bytes = (slices_moved + packings) * slice_bytes + 2 * agent.bytes,
        .combined_bytes = agent.combined_bytes + (reduces && mates ? mates + 1 : 0) * slice_bytes,
        .busy_ranks = agents + (job->rank_count - agents) * slices / (2.0 * (mates + slices)),
        .network = {.hops = agent.hops,
                    .links = agent.links,
                    .messages = is_broadcast ? agent.links : 2 * agent.sends,
                    .senders = senders,
                    .host_bytes = senders * agent.bytes},
    };
}

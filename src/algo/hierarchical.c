/*
 * Leader and sliced, which differ only in how finely they cut the data. Both have three stages, of
 * which a collective may lack the first or the last: each team combines its slices on their owners,
 * the owners run a butterfly across the network, and they hand out what they have.
 */
#include "algo/teams.h"

#include <limits.h>
#include <stdlib.h>

struct granularity {
    int most_slices;
    int most_halvings; /* but every level halves if the collective has a chunk for each rank */
};

/* How the data is cut. */
struct cut {
    struct teams teams;
    int slice_count;
    int halvings; /* of the butterfly's levels */
};

/* One rank's view. */
struct member {
    struct plan_builder *builder;
    const struct teams *teams;
    int slice_count;
    int cell_count; /* in each slice */
    int team;
    int team_size;
    int index;
    int *cell_starts; /* of all slices */
    int *ranks;       /* see stores.h; NULL if the chunks are parts of the count */
    int spare;        /* scratch for one message */
};

static struct cut hierarchy_cut(const struct plan_shape *shape, struct granularity granularity) {
    struct cut cut = {.teams = teams_for(shape)};
    cut.slice_count = min_int(granularity.most_slices, cut.teams.smallest);
    const int levels = doublings(cut.teams.count);
    if (!plan_splits_count(shape->kind)) {
        cut.halvings = levels;
    } else if (kind_table[shape->kind].reduces) {
        /* Halving at the last level would add a hop and save nothing. */
        cut.halvings = min_int(granularity.most_halvings, max_int(0, levels - 1));
    }
    return cut;
}

static int rank_at_index(const struct member *self, int index) {
    return team_rank_at_index(self->teams, self->team, index);
}

static bool is_owner(const struct member *self) {
    return self->index < self->slice_count;
}

static struct range cells(const struct member *self, int first, int count) {
    const int start = self->cell_starts[first];
    return (struct range){start, self->cell_starts[first + count] - start};
}

static struct range slice_range(const struct member *self, int slice) {
    return cells(self, slice * self->cell_count, self->cell_count);
}

/* No slice is longer than the first. */
static int most_parts(const struct member *self) {
    return part_count(self->builder, slice_range(self, 0).count);
}

/* With a chunk for each rank: those of this owner and of the ranks that it serves. */
static struct range own_cell(const struct member *self) {
    const int cell = butterfly_cell_of(self->team, self->cell_count);
    return cells(self, self->index * self->cell_count + cell, 1);
}

/* Fills in `cell_starts`, and `ranks` if there are any. */
static void lay_out_chunks(struct member *self) {
    int chunk = 0;
    for (int cell = 0; cell < self->slice_count * self->cell_count; cell++) {
        const int team = butterfly_cell_of(cell % self->cell_count, self->cell_count);
        if (!self->ranks) {
            chunk++;
        } else if (team < self->teams->count) {
            for (int index = cell / self->cell_count; index < team_size(self->teams, team);
                 index += self->slice_count) {
                self->ranks[chunk++] = team_rank_at_index(self->teams, team, index);
            }
        }
        self->cell_starts[cell + 1] = chunk;
    }
    plan_declare_chunks(self->builder, chunk, slice_message_chunks(slice_range(self, 0).count));
    if (self->ranks) {
        self->spare = plan_reserve_scratch(self->builder, self->builder->plan.message_chunks);
    }
}

static struct butterfly butterfly_of(const struct member *self, int target) {
    return (struct butterfly){.builder = self->builder,
                              .teams = self->teams,
                              .team = self->team,
                              .slice = self->index,
                              .cell_count = self->cell_count,
                              .cell_starts = self->cell_starts + self->index * self->cell_count,
                              .target = target};
}

static void give_inputs(const struct member *self, int part) {
    for (int i = 1; i <= self->slice_count; i++) {
        const int slice = (self->index + i) % self->slice_count;
        const struct range range = part_of(self->builder, slice_range(self, slice), part);
        if (slice != self->index && range.count > 0) {
            const struct store packed = pack_input(self->builder, self->ranks, range, self->spare);
            send_range(self->builder, packed, range, FORM_INPUT, rank_at_index(self, slice));
        }
    }
}

static void combine_inputs(const struct member *self, struct range range, struct store sums) {
    if (range.count > 0) {
        const struct store packed = pack_input(self->builder, self->ranks, range, self->spare);
        team_combine(self->builder, self->teams, packed, range, sums);
    }
}

/* The first stage. Returns where an owner has its team's slice. */
static struct store combine_in_team(const struct member *self) {
    struct plan_builder *builder = self->builder;
    plan_declare_partials(builder, builder->plan.shape.rank_count > 2);
    const struct range own = is_owner(self) ? slice_range(self, self->index) : (struct range){0};
    if (self->team_size == 1) {
        const int spare = plan_reserve_scratch(builder, self->ranks ? own.count : 0);
        return pack_input(builder, self->ranks, own, spare);
    }
    const struct store sums = new_scratch(builder, own, FORM_PARTIAL);
    for (int part = 0; part < most_parts(self); part++) {
        give_inputs(self, part);
        combine_inputs(self, part_of(builder, own, part), sums);
    }
    return sums;
}

static void collect_slices(const struct member *self, int part) {
    for (int i = self->slice_count; i > 0; i--) {
        const int slice = (self->index + i) % self->slice_count;
        const struct range range = part_of(self->builder, slice_range(self, slice), part);
        if (slice != self->index && range.count > 0) {
            receive_output(self->builder, rank_at_index(self, slice), self->ranks, range,
                           self->spare);
        }
    }
}

/* The last stage. An owner has its slice in `results`. */
static void share_in_team(const struct member *self, struct store results) {
    for (int part = 0; part < most_parts(self); part++) {
        if (is_owner(self)) {
            const struct range range = part_of(self->builder, slice_range(self, self->index), part);
            team_send(self->builder, self->teams, results, range);
            unpack_output(self->builder, results, self->ranks, range);
        }
        collect_slices(self, part);
    }
}

static void all_reduce(const struct member *self) {
    const struct store sums = combine_in_team(self);
    const struct store output = output_store(self->builder, 0);
    if (is_owner(self)) {
        const struct butterfly butterfly = butterfly_of(self, EVERY_TEAM);
        butterfly_combine(&butterfly, sums, output);
        butterfly_spread(&butterfly, output);
    }
    share_in_team(self, output);
}

static void reduce(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const int root = builder->plan.shape.root;
    const bool is_root = builder->plan.shape.rank == root;
    const struct store sums = combine_in_team(self);
    if (!is_owner(self)) {
        return;
    }
    const struct range own = slice_range(self, self->index);
    const struct store results =
        is_root ? output_store(builder, 0) : new_scratch(builder, own, FORM_RESULT);
    const struct butterfly butterfly = butterfly_of(self, team_of(self->teams, root));
    butterfly_combine(&butterfly, sums, results);
    butterfly_spread(&butterfly, results);

    for (int part = 0; part < most_parts(self) && self->team == butterfly.target; part++) {
        if (is_root) {
            collect_slices(self, part);
        } else {
            send_range(builder, results, part_of(builder, own, part), FORM_RESULT, root);
        }
    }
}

static void reduce_scatter(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const struct store sums = combine_in_team(self);
    if (!is_owner(self)) {
        const int owner = rank_at_index(self, self->index % self->slice_count);
        receive_chunks(builder, owner, 0, 1);
        return;
    }
    const struct range cell = own_cell(self);
    const struct store output = output_store(builder, cell.first);
    const struct store results = cell.count == 1 ? output : new_scratch(builder, cell, FORM_RESULT);
    const struct butterfly butterfly = butterfly_of(self, EVERY_TEAM);
    butterfly_combine(&butterfly, sums, results);

    for (int chunk = cell.first + 1; chunk < cell.first + cell.count; chunk++) {
        send_range(builder, results, (struct range){chunk, 1}, FORM_RESULT, self->ranks[chunk]);
    }
    if (cell.count > 1) {
        copy_range(builder, results, (struct range){cell.first, 1}, output);
    }
}

/* Returns where the owner has its slice. */
static struct store gather_slice(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const struct range cell = own_cell(self);
    const struct store results =
        output_or_scratch(builder, self->ranks, slice_range(self, self->index));
    copy_range(builder, input_store(cell.first), (struct range){cell.first, 1}, results);
    for (int chunk = cell.first + 1; chunk < cell.first + cell.count; chunk++) {
        receive_range(builder, self->ranks[chunk], (struct range){chunk, 1}, results);
    }
    const struct butterfly butterfly = butterfly_of(self, EVERY_TEAM);
    butterfly_spread(&butterfly, results);
    return results;
}

static void all_gather(const struct member *self) {
    struct store results = {0};
    if (is_owner(self)) {
        results = gather_slice(self);
    } else {
        const int owner = rank_at_index(self, self->index % self->slice_count);
        send_range(self->builder, input_store(0), (struct range){0, 1}, FORM_INPUT, owner);
    }
    share_in_team(self, results);
}

/* A broadcast flows down a binary tree of teams, whose node 0 is the root's. */
static int owner_of_node(const struct member *self, int node) {
    const int root_team = team_of(self->teams, self->builder->plan.shape.root);
    return team_rank_at_index(self->teams, (root_team + node) % self->teams->count, self->index);
}

static void to_children(const struct member *self, int node) {
    for (int child = 2 * node + 1; child <= 2 * node + 2 && child < self->teams->count; child++) {
        plan_to_link(self->builder, owner_of_node(self, child));
    }
}

static void broadcast_in_root_team(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const struct store output = output_store(builder, 0);
    for (int slice = 0; slice < self->slice_count; slice++) {
        const struct range range = {slice, 1};
        if (self->index == 0) {
            copy_range(builder, input_store(0), range, output);
        } else {
            receive_range(builder, builder->plan.shape.root, range, output);
        }
        if (slice == self->index) {
            to_children(self, 0);
        }
        if (self->index == 0) {
            team_send(self->builder, self->teams, output, range);
        }
    }
}

static void broadcast(const struct member *self) {
    const int root_team = team_of(self->teams, self->builder->plan.shape.root);
    const int node = (self->team + self->teams->count - root_team) % self->teams->count;
    const struct store output = output_store(self->builder, 0);
    if (node == 0) {
        broadcast_in_root_team(self);
        return;
    }
    if (is_owner(self)) {
        const int parent = owner_of_node(self, (node - 1) / 2);
        receive_range(self->builder, parent, (struct range){self->index, 1}, output);
        to_children(self, node);
    }
    share_in_team(self, output);
}

/* The teams' first ranks double round the circle, as in halving.c. */
static void barrier(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const int team_count = self->teams->count;
    plan_add_step(builder, 0, 0, FORM_INPUT);
    if (self->index != 0) {
        plan_to_link(builder, rank_at_index(self, 0));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, rank_at_index(self, 0), FORM_INPUT);
        return;
    }
    for (int index = 1; index < self->team_size; index++) {
        plan_from_link(builder, rank_at_index(self, index), FORM_INPUT);
    }
    for (int distance = 1; distance < team_count; distance *= 2) {
        /* Among a power of two, partners need half as many links. */
        const bool pairs_up = (team_count & (team_count - 1)) == 0;
        const int to = pairs_up ? self->team ^ distance : self->team + team_count - distance;
        const int from = pairs_up ? self->team ^ distance : self->team + distance;
        plan_to_link(builder, team_rank_at_index(self->teams, to % team_count, 0));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, team_rank_at_index(self->teams, from % team_count, 0), FORM_INPUT);
    }
    for (int index = 1; index < self->team_size; index++) {
        plan_to_link(builder, rank_at_index(self, index));
    }
}

static void hierarchy_build(struct plan_builder *builder, const struct plan_shape *shape,
                            struct granularity granularity) {
    static void (*const stages[COLLECTIVE_COUNT])(const struct member *) = {
        [KIND_ALL_REDUCE] = all_reduce, [KIND_REDUCE_SCATTER] = reduce_scatter,
        [KIND_REDUCE] = reduce,         [KIND_ALL_GATHER] = all_gather,
        [KIND_BROADCAST] = broadcast,   [KIND_BARRIER] = barrier,
    };
    const struct cut cut = hierarchy_cut(shape, granularity);
    const int team = team_of(&cut.teams, shape->rank);
    struct member self = {.builder = builder,
                          .teams = &cut.teams,
                          .slice_count = cut.slice_count,
                          .cell_count = 1 << cut.halvings,
                          .team = team,
                          .team_size = team_size(&cut.teams, team),
                          .index = team_index_of(&cut.teams, shape->rank)};
    const int start_count = self.slice_count * self.cell_count + 1;
    const bool has_ranks = !plan_splits_count(shape->kind);
    self.cell_starts = plan_new_table(builder, start_count + (has_ranks ? shape->rank_count : 0));
    if (!self.cell_starts) {
        return;
    }
    self.ranks = has_ranks ? self.cell_starts + start_count : NULL;
    lay_out_chunks(&self);
    stages[shape->kind](&self);
    free(self.cell_starts);
}

/* ---- The cost ---- */

/* What an owner does in the butterfly, or in a broadcast's tree. */
struct owner_work {
    int hops;
    int links;
    int sends;    /* for one tile */
    double bytes; /* sent or received, whichever are more */
    double combined_bytes;
    double host_bytes; /* that cross the network, for one slice of all the host's teams */
};

static struct owner_work broadcast_work(const struct cut *cut, double slice_bytes) {
    const int children = min_int(2, cut->teams.count - 1);
    return (struct owner_work){.hops = doublings(cut->teams.count + 1) - 1,
                               .links = min_int(3, cut->teams.count - 1),
                               .sends = children,
                               .bytes = children * slice_bytes,
                               .host_bytes = children * slice_bytes};
}

/* The most teams of one host whose partners at a level are on other hosts. */
static int teams_crossing(const struct teams *teams, int level) {
    if (teams->block_size == 0) {
        return 1;
    }
    const int ranks = teams->placement->crossings[doublings(teams->block_size) + level];
    return (ranks - 1) / teams->block_size + 1;
}

static struct owner_work butterfly_work(const struct algo_call *call, const struct cut *cut,
                                        double slice_bytes, double partial_bytes) {
    const int count = cut->teams.count;
    const int levels = doublings(count);
    const int combines = call->kind != KIND_ALL_GATHER;
    const int spreads = call->kind != KIND_REDUCE_SCATTER;
    const bool has_padding = count != 1 << levels;
    const int hops = combines * levels + spreads * cut->halvings;
    struct owner_work work = {.hops = hops,
                              .links = has_padding ? 2 * levels - 1 : levels,
                              .sends = has_padding ? hops + hops / 2 : hops};

    /*
     * Virtual nodes first get data at the level of the count's lowest bit. Where the order is free
     * they count in full, so that a ring, which sends the least, wins if it is nearly as fast.
     */
    const int first_padded = call->any_order ? 1 : count & -count;
    const double padding = has_padding ? 1 + 0.5 / first_padded : 1;
    for (int level = 0; level < levels; level++) {
        const double share = 1.0 / (1 << min_int(level + 1, cut->halvings));
        const bool sends_inputs = level == 0 && cut->teams.largest == 1;
        const double partials = combines * share * (sends_inputs ? slice_bytes : partial_bytes);
        const double results = level < cut->halvings ? spreads * share * slice_bytes : 0;
        const int senders = teams_crossing(&cut->teams, level);
        const int result_takers = call->kind == KIND_REDUCE ? 1 : senders;
        work.bytes += padding * (partials + results);
        work.combined_bytes += 2 * partials;
        work.host_bytes += padding * (senders * partials + result_takers * results);
    }
    return work;
}

static struct algo_load hierarchy_load(const struct algo_call *call,
                                       struct granularity granularity) {
    const struct plan_shape shape = call_shape(call);
    const struct cut cut = hierarchy_cut(&shape, granularity);
    const bool reduces = kind_table[call->kind].reduces;
    const bool is_split = plan_splits_count(call->kind);
    const bool is_broadcast = call->kind == KIND_BROADCAST;
    const int slices = cut.slice_count;
    const int others = cut.teams.largest - 1;
    const double share = (is_split ? 1.0 : call->rank_count) / slices;
    const double slice_bytes = share * call->bytes;
    const double partial_bytes = share * call->partial_bytes;

    const int slice_chunks = is_split ? 1 << cut.halvings : (call->rank_count - 1) / slices + 1;
    const int message_chunks = slice_message_chunks(slice_chunks);
    const int parts = (slice_chunks - 1) / message_chunks + 1;
    struct owner_work owner = is_broadcast ? broadcast_work(&cut, slice_bytes)
                                           : butterfly_work(call, &cut, slice_bytes, partial_bytes);
    owner.hops += max_int(0, parts - 2);
    owner.sends += max_int(0, parts - 2);

    /* In a stage within the team an owner meets every other rank, and other owners twice. */
    const int stages = others == 0 ? 0 : is_split && !is_broadcast ? 2 : 1;
    const int slices_moved = stages * (others + slices - 1);
    const int packings = is_split || message_chunks == 1 ? 0 : 2 * slices;
    const int owners = slices * cut.teams.count;
    const int senders = slices * ((call->placement->largest_host - 1) / cut.teams.largest + 1);
    return (struct algo_load){
        .hops = owner.hops + stages * parts + (!is_split && others >= slices),
        .one_way = is_broadcast,
        .links = others + owner.links,
        .messages = slices_moved * parts + 2 * owner.sends,
        .step_operands = cut.teams.largest + 2, /* a broadcast's root has two children too */
        .message_chunks = message_chunks,
        .message_bytes = partial_bytes * message_chunks / slice_chunks,
        .moved_bytes = (slices_moved + packings) * slice_bytes + 2 * owner.bytes,
        .combined_bytes = owner.combined_bytes + (reduces && others ? others + 1 : 0) * slice_bytes,
        .busy_ranks = owners + (call->rank_count - owners) * slices / (2.0 * (others + slices)),
        .network = {.hops = owner.hops,
                    .links = owner.links,
                    .messages = is_broadcast ? owner.links : 2 * owner.sends,
                    .senders = senders,
                    .host_bytes = slices * owner.host_bytes},
    };
}

/* ---- The two algorithms ---- */

/*
 * One rank of each team speaks for it, and the leaders exchange all that they have at each level.
 * That takes the fewest hops and messages across the network, but all of the data at every hop.
 */
static const struct granularity leader = {.most_slices = 1, .most_halvings = 0};

static void build_leader(struct plan_builder *builder, const struct plan_shape *shape) {
    hierarchy_build(builder, shape, leader);
}

static struct algo_load load_leader(const struct algo_call *call) {
    return hierarchy_load(call, leader);
}

const struct algorithm_info algo_leader = {
    .build = {[KIND_ALL_REDUCE] = build_leader,
              [KIND_REDUCE_SCATTER] = build_leader,
              [KIND_REDUCE] = build_leader,
              [KIND_ALL_GATHER] = build_leader,
              [KIND_BROADCAST] = build_leader,
              [KIND_BARRIER] = build_leader},
    .load = load_leader,
    .needs_hosts = true,
};

/*
 * As many ranks as every team has each take a slice of the data across the network, and halve it on
 * the way. A host sends about twice the data at most, and uses all of its NICs. Five halvings leave
 * 1/32. More would save few bytes, and make tiles and messages tiny.
 */
static const struct granularity sliced = {.most_slices = INT_MAX, .most_halvings = 5};

static void build_sliced(struct plan_builder *builder, const struct plan_shape *shape) {
    hierarchy_build(builder, shape, sliced);
}

static struct algo_load load_sliced(const struct algo_call *call) {
    return hierarchy_load(call, sliced);
}

const struct algorithm_info algo_sliced = {
    .build = {[KIND_ALL_REDUCE] = build_sliced,
              [KIND_REDUCE_SCATTER] = build_sliced,
              [KIND_REDUCE] = build_sliced,
              [KIND_ALL_GATHER] = build_sliced,
              [KIND_BROADCAST] = build_sliced},
    .load = load_sliced,
    .needs_hosts = true,
};

/*
 * Three stages, of which a collective may lack the first or the last: each team combines its slices
 * on their agents, the agents run a butterfly across the network, and they hand out what they have.
 */
#include "algo/hierarchy.h"

#include "algo/butterfly.h"

#include <stdlib.h>

/* One rank's view. */
struct member {
    struct plan_builder *builder;
    const struct teams *teams;
    int slice_count;
    int cell_count; /* in each slice */
    int team;
    int team_size;
    int seat;
    int *cell_starts; /* of all slices */
    int *ranks;       /* see stores.h; NULL if the chunks are parts of the count */
    int spare;        /* scratch for one message */
};

struct cut hierarchy_cut(const struct plan_shape *shape, struct grain grain) {
    struct cut cut = {.teams = teams_for(shape)};
    cut.slice_count = min_int(grain.most_slices, cut.teams.smallest);
    const int levels = doublings(cut.teams.count);
    if (!plan_splits_count(shape->kind)) {
        cut.halvings = levels;
    } else if (kind_table[shape->kind].reduces) {
        /* Halving at the last level would add a hop and save nothing. */
        cut.halvings = min_int(grain.most_halvings, max_int(0, levels - 1));
    }
    return cut;
}

/* So that the first halving, which crosses the network, fills its slots. */
int hierarchy_message_chunks(int slice_chunks) {
    return min_int(MOST_MESSAGE_CHUNKS, (slice_chunks + 1) / 2);
}

static int rank_in_seat(const struct member *self, int seat) {
    return team_rank_in_seat(self->teams, self->team, seat);
}

static bool is_agent(const struct member *self) {
    return self->seat < self->slice_count;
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

/* With a chunk for each rank: those of this agent and of the seats that it serves. */
static struct range own_cell(const struct member *self) {
    const int cell = butterfly_cell_of(self->team, self->cell_count);
    return cells(self, self->seat * self->cell_count + cell, 1);
}

/* Fills in `cell_starts`, and `ranks` if there are any. */
static void lay_out_chunks(struct member *self) {
    int chunk = 0;
    for (int cell = 0; cell < self->slice_count * self->cell_count; cell++) {
        const int team = butterfly_cell_of(cell % self->cell_count, self->cell_count);
        if (!self->ranks) {
            chunk++;
        } else if (team < self->teams->count) {
            for (int seat = cell / self->cell_count; seat < team_size(self->teams, team);
                 seat += self->slice_count) {
                self->ranks[chunk++] = team_rank_in_seat(self->teams, team, seat);
            }
        }
        self->cell_starts[cell + 1] = chunk;
    }
    plan_declare_chunks(self->builder, chunk, hierarchy_message_chunks(slice_range(self, 0).count));
    if (self->ranks) {
        self->spare = plan_reserve_scratch(self->builder, self->builder->plan.message_chunks);
    }
}

static struct butterfly butterfly_of(const struct member *self, int target) {
    return (struct butterfly){.builder = self->builder,
                              .teams = self->teams,
                              .team = self->team,
                              .slice = self->seat,
                              .cell_count = self->cell_count,
                              .cell_starts = self->cell_starts + self->seat * self->cell_count,
                              .target = target};
}

static void give_inputs(const struct member *self, int part) {
    for (int i = 1; i <= self->slice_count; i++) {
        const int slice = (self->seat + i) % self->slice_count;
        const struct range range = part_of(self->builder, slice_range(self, slice), part);
        if (slice != self->seat && range.count > 0) {
            const struct store packed = pack_input(self->builder, self->ranks, range, self->spare);
            send_range(self->builder, packed, range, FORM_INPUT, rank_in_seat(self, slice));
        }
    }
}

static void combine_inputs(const struct member *self, struct range range, struct store sums) {
    if (range.count > 0) {
        const struct store packed = pack_input(self->builder, self->ranks, range, self->spare);
        team_combine(self->builder, self->teams, packed, range, sums);
    }
}

/* The first stage. Returns where an agent has its team's slice. */
static struct store combine_in_team(const struct member *self) {
    struct plan_builder *builder = self->builder;
    plan_declare_partials(builder, builder->plan.shape.rank_count > 2);
    const struct range own = is_agent(self) ? slice_range(self, self->seat) : (struct range){0};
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
        const int slice = (self->seat + i) % self->slice_count;
        const struct range range = part_of(self->builder, slice_range(self, slice), part);
        if (slice != self->seat && range.count > 0) {
            receive_output(self->builder, rank_in_seat(self, slice), self->ranks, range,
                           self->spare);
        }
    }
}

/* The last stage. An agent has its slice in `results`. */
static void share_in_team(const struct member *self, struct store results) {
    for (int part = 0; part < most_parts(self); part++) {
        if (is_agent(self)) {
            const struct range range = part_of(self->builder, slice_range(self, self->seat), part);
            team_send(self->builder, self->teams, results, range);
            unpack_output(self->builder, results, self->ranks, range);
        }
        collect_slices(self, part);
    }
}

static void all_reduce(const struct member *self) {
    const struct store sums = combine_in_team(self);
    const struct store output = output_store(self->builder, 0);
    if (is_agent(self)) {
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
    if (!is_agent(self)) {
        return;
    }
    const struct range own = slice_range(self, self->seat);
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
    if (!is_agent(self)) {
        const int agent = rank_in_seat(self, self->seat % self->slice_count);
        receive_range(builder, agent, (struct range){0, 1}, output_store(builder, 0));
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

/* Returns where the agent has its slice. */
static struct store gather_slice(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const struct range cell = own_cell(self);
    const struct store results =
        output_or_scratch(builder, self->ranks, slice_range(self, self->seat));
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
    if (is_agent(self)) {
        results = gather_slice(self);
    } else {
        const int agent = rank_in_seat(self, self->seat % self->slice_count);
        send_range(self->builder, input_store(0), (struct range){0, 1}, FORM_INPUT, agent);
    }
    share_in_team(self, results);
}

/* A broadcast flows down a binary tree of teams, whose node 0 is the root's. */
static int agent_of_node(const struct member *self, int node) {
    const int root_team = team_of(self->teams, self->builder->plan.shape.root);
    return team_rank_in_seat(self->teams, (root_team + node) % self->teams->count, self->seat);
}

static void to_children(const struct member *self, int node) {
    for (int child = 2 * node + 1; child <= 2 * node + 2 && child < self->teams->count; child++) {
        plan_to_link(self->builder, agent_of_node(self, child));
    }
}

static void broadcast_in_root_team(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const struct store output = output_store(builder, 0);
    for (int slice = 0; slice < self->slice_count; slice++) {
        const struct range range = {slice, 1};
        if (self->seat == 0) {
            copy_range(builder, input_store(0), range, output);
        } else {
            receive_range(builder, builder->plan.shape.root, range, output);
        }
        if (slice == self->seat) {
            to_children(self, 0);
        }
        if (self->seat == 0) {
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
    if (is_agent(self)) {
        const int parent = agent_of_node(self, (node - 1) / 2);
        receive_range(self->builder, parent, (struct range){self->seat, 1}, output);
        to_children(self, node);
    }
    share_in_team(self, output);
}

/* The teams' first seats double round the circle, as in doubling.c. */
static void barrier(const struct member *self) {
    struct plan_builder *builder = self->builder;
    const int team_count = self->teams->count;
    plan_add_step(builder, 0, 0, FORM_INPUT);
    if (self->seat != 0) {
        plan_to_link(builder, rank_in_seat(self, 0));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, rank_in_seat(self, 0), FORM_INPUT);
        return;
    }
    for (int seat = 1; seat < self->team_size; seat++) {
        plan_from_link(builder, rank_in_seat(self, seat), FORM_INPUT);
    }
    for (int distance = 1; distance < team_count; distance *= 2) {
        /* Among a power of two, partners need half as many links. */
        const bool pairs_up = (team_count & (team_count - 1)) == 0;
        const int hearer = pairs_up ? self->team ^ distance : self->team + team_count - distance;
        const int teller = pairs_up ? self->team ^ distance : self->team + distance;
        plan_to_link(builder, team_rank_in_seat(self->teams, hearer % team_count, 0));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, team_rank_in_seat(self->teams, teller % team_count, 0), FORM_INPUT);
    }
    for (int seat = 1; seat < self->team_size; seat++) {
        plan_to_link(builder, rank_in_seat(self, seat));
    }
}

void hierarchy_build(struct plan_builder *builder, const struct plan_shape *shape,
                     struct grain grain) {
    static void (*const stages[COLLECTIVE_COUNT])(const struct member *) = {
        [KIND_ALL_REDUCE] = all_reduce, [KIND_REDUCE_SCATTER] = reduce_scatter,
        [KIND_REDUCE] = reduce,         [KIND_ALL_GATHER] = all_gather,
        [KIND_BROADCAST] = broadcast,   [KIND_BARRIER] = barrier,
    };
    const struct cut cut = hierarchy_cut(shape, grain);
    const int team = team_of(&cut.teams, shape->rank);
    struct member self = {.builder = builder,
                          .teams = &cut.teams,
                          .slice_count = cut.slice_count,
                          .cell_count = 1 << cut.halvings,
                          .team = team,
                          .team_size = team_size(&cut.teams, team),
                          .seat = team_seat_of(&cut.teams, shape->rank)};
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

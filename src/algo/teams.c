#include "algo/teams.h"

struct teams teams_for(const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    struct teams teams = {.placement = placement,
                          .count = placement->host_count,
                          .smallest = placement->smallest_host,
                          .largest = placement->largest_host};
    const int block_count =
        (int)divide_up((size_t)shape->rank_count, (size_t)placement->block_size);
    if (kind_table[shape->kind].reduces && !shape->any_order && block_count != teams.count) {
        teams.block_size = placement->block_size;
        teams.count = block_count;
        teams.smallest = team_size(&teams, block_count - 1);
        teams.largest = placement->block_size;
    }
    teams.first_index = team_index_of(&teams, shape->root);
    return teams;
}

int team_of(const struct teams *teams, int rank) {
    return teams->block_size ? rank / teams->block_size : teams->placement->hosts[rank];
}

int team_size(const struct teams *teams, int team) {
    if (teams->block_size) {
        return min_int(teams->block_size, teams->placement->rank_count - team * teams->block_size);
    }
    return placement_host_size(teams->placement, team);
}

/* By ascending rank, which is the order of combining. */
static int team_member(const struct teams *teams, int team, int index) {
    if (teams->block_size) {
        return team * teams->block_size + index;
    }
    return teams->placement->members[teams->placement->host_starts[team] + index];
}

int team_index_of(const struct teams *teams, int rank) {
    const int size = team_size(teams, team_of(teams, rank));
    const int place =
        teams->block_size ? rank % teams->block_size : teams->placement->local_ranks[rank];
    return (place + size - teams->first_index % size) % size;
}

int team_rank_at_index(const struct teams *teams, int team, int index) {
    const int place = (teams->first_index + index) % team_size(teams, team);
    if (teams->block_size) {
        return team_member(teams, team, place);
    }
    return teams->placement->by_local_rank[teams->placement->host_starts[team] + place];
}

int slice_message_chunks(int slice_chunks) {
    return min_int(MOST_MESSAGE_CHUNKS, (slice_chunks + 1) / 2);
}

void team_combine(struct plan_builder *builder, const struct teams *teams, struct store own,
                  struct range range, struct store sums) {
    const int rank = builder->plan.shape.rank;
    const int team = team_of(teams, rank);
    plan_add_step(builder, range.first, range.count, FORM_PARTIAL);
    for (int i = 0; i < team_size(teams, team); i++) {
        const int member = team_member(teams, team, i);
        if (member == rank) {
            from_store(builder, own, range.first);
        } else {
            plan_from_link(builder, member, FORM_INPUT);
        }
    }
    to_store(builder, sums, range.first);
}

void team_send(struct plan_builder *builder, const struct teams *teams, struct store store,
               struct range range) {
    const int team = team_of(teams, builder->plan.shape.rank);
    const int index = team_index_of(teams, builder->plan.shape.rank);
    for (int i = 1; i < team_size(teams, team) && range.count > 0; i++) {
        const int peer = team_rank_at_index(teams, team, index + i);
        if (i == 1) {
            send_range(builder, store, range, store.form, peer);
        } else {
            plan_to_link(builder, peer);
        }
    }
}

/*
 * A rank sends a part for all of its nodes, then receives one for all. That puts at most two
 * batches on a link, which it has room for, so the rank that is furthest behind can always go on.
 */

/* The nodes that this rank plays: its team, and perhaps a virtual node. */
struct roles {
    int count;
    int nodes[2];
    struct store sums[2];
};

static int half_width(const struct butterfly *self) {
    return (1 << doublings(self->teams->count)) / 2;
}

static bool is_virtual(const struct butterfly *self, int node) {
    return node >= self->teams->count;
}

static int player_of(const struct butterfly *self, int node) {
    const int team = is_virtual(self, node) ? node - half_width(self) : node;
    return team_rank_at_index(self->teams, team, self->slice);
}

static struct roles roles_of(const struct butterfly *self) {
    const int above = self->team + half_width(self);
    const bool plays_virtual = self->team < half_width(self) && is_virtual(self, above);
    return (struct roles){.count = 1 + plays_virtual, .nodes = {self->team, above}};
}

int butterfly_cell_of(int team, int cell_count) {
    int cell = 0;
    for (int bit = 1; bit < cell_count; bit *= 2) {
        cell = 2 * cell + ((team & bit) != 0);
    }
    return cell;
}

/* The chunks that `node` is left with after the level `distance`. */
static struct range share(const struct butterfly *self, int node, int distance) {
    const int cells = max_int(1, self->cell_count / (2 * distance));
    const int *starts =
        self->cell_starts + butterfly_cell_of(node, self->cell_count / cells) * cells;
    return (struct range){starts[0], starts[cells] - starts[0]};
}

static int most_parts(const struct butterfly *self, int distance) {
    return part_count(self->builder, max_int(share(self, self->team, distance).count,
                                             share(self, self->team ^ distance, distance).count));
}

/* Whether the levels below `distance` have brought `node` any team's input. */
static bool has_sums(const struct butterfly *self, int node, int distance) {
    return !is_virtual(self, node & ~(distance - 1));
}

/* Whether anybody needs what `node` would combine at this level. */
static bool is_needed(const struct butterfly *self, int node, int distance) {
    if (self->target == EVERY_TEAM) {
        return distance < half_width(self) || !is_virtual(self, node);
    }
    const int unhalved_levels = (2 * distance - 1) & ~(self->cell_count - 1);
    return ((node ^ self->target) & unhalved_levels) == 0;
}

static enum form form_sent_by(const struct butterfly *self, int node, int distance) {
    return distance == 1 && team_size(self->teams, node) == 1 ? FORM_INPUT : FORM_PARTIAL;
}

static bool is_own_node(const struct butterfly *self, int node) {
    return player_of(self, node) == self->builder->plan.shape.rank;
}

static void give_part(const struct butterfly *self, const struct roles *roles, int role,
                      int distance, int part) {
    const int node = roles->nodes[role];
    const int partner = node ^ distance;
    if (has_sums(self, node, distance) && is_needed(self, partner, distance) &&
        !is_own_node(self, partner)) {
        send_range(self->builder, roles->sums[role],
                   part_of(self->builder, share(self, partner, distance), part),
                   form_sent_by(self, node, distance), player_of(self, partner));
    }
}

static bool combines(const struct butterfly *self, int node, int distance) {
    return is_needed(self, node, distance) && has_sums(self, node ^ distance, distance);
}

static void from_node(const struct butterfly *self, const struct roles *roles, int node,
                      int distance, int chunk) {
    if (!has_sums(self, node, distance)) {
        return;
    }
    if (is_own_node(self, node)) {
        from_store(self->builder, roles->sums[node != self->team], chunk);
    } else {
        plan_from_link(self->builder, player_of(self, node), form_sent_by(self, node, distance));
    }
}

static void combine_part(const struct butterfly *self, const struct roles *roles, int node,
                         int distance, int part, struct store outcome) {
    const struct range range = part_of(self->builder, share(self, node, distance), part);
    if (range.count > 0 && combines(self, node, distance)) {
        plan_add_step(self->builder, range.first, range.count, outcome.form);
        from_node(self, roles, node & ~distance, distance, range.first);
        from_node(self, roles, node | distance, distance, range.first);
        to_store(self->builder, outcome, range.first);
    }
}

void butterfly_combine(const struct butterfly *butterfly, struct store own, struct store results) {
    struct roles roles = roles_of(butterfly);
    roles.sums[0] = own;
    for (int distance = 1; distance <= half_width(butterfly); distance *= 2) {
        struct roles next = roles;
        for (int role = 0; role < roles.count; role++) {
            const int node = roles.nodes[role];
            if (distance == half_width(butterfly)) {
                next.sums[role] = results;
            } else if (combines(butterfly, node, distance) &&
                       roles.sums[role].form != FORM_PARTIAL) {
                next.sums[role] =
                    new_scratch(butterfly->builder, share(butterfly, node, distance), FORM_PARTIAL);
            }
        }
        for (int part = 0; part < most_parts(butterfly, distance); part++) {
            for (int role = 0; role < roles.count; role++) {
                give_part(butterfly, &roles, role, distance, part);
            }
            for (int role = 0; role < roles.count; role++) {
                combine_part(butterfly, &roles, roles.nodes[role], distance, part, next.sums[role]);
            }
        }
        roles = next;
    }
}

/* A virtual node shares its player's results, so it takes only those bound for the target. */
static bool takes_results(const struct butterfly *self, int node, int distance) {
    if (self->target == EVERY_TEAM) {
        return !is_virtual(self, node);
    }
    return ((node ^ self->target) & ~(distance - 1)) == 0;
}

static void spread_part(const struct butterfly *self, struct store results, int distance,
                        int part) {
    const struct roles roles = roles_of(self);
    for (int role = 0; role < roles.count; role++) {
        const int node = roles.nodes[role];
        if (takes_results(self, node ^ distance, distance)) {
            send_range(self->builder, results,
                       part_of(self->builder, share(self, node, distance), part), results.form,
                       player_of(self, node ^ distance));
        }
    }
    for (int role = 0; role < roles.count; role++) {
        const int partner = roles.nodes[role] ^ distance;
        if (takes_results(self, roles.nodes[role], distance)) {
            receive_range(self->builder, player_of(self, partner),
                          part_of(self->builder, share(self, partner, distance), part), results);
        }
    }
}

void butterfly_spread(const struct butterfly *butterfly, struct store results) {
    for (int distance = butterfly->cell_count / 2; distance >= 1; distance /= 2) {
        for (int part = 0; part < most_parts(butterfly, distance); part++) {
            spread_part(butterfly, results, distance, part);
        }
    }
}

/*
 * A rank sends a part for all of its nodes, then receives one for all. That puts at most two
 * batches on a link, which it has room for, so the rank that is furthest behind can always go on.
 */
#include "algo/butterfly.h"

#include "algo/algorithm.h"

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

/* A virtual node shares its player's results, so it takes none unless it is on the way to the
 * target. */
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

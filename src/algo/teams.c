#include "algo/teams.h"

#include "util/util.h"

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
    const int place = teams->block_size ? rank % teams->block_size : teams->placement->seats[rank];
    return (place + size - teams->first_index % size) % size;
}

int team_rank_at_index(const struct teams *teams, int team, int index) {
    const int place = (teams->first_index + index) % team_size(teams, team);
    if (teams->block_size) {
        return team_member(teams, team, place);
    }
    return teams->placement->seated[teams->placement->host_starts[team] + place];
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

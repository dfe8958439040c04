/*
 * A team is ranks of one host that combine their data before any of it crosses the network. Where
 * the order of combining is free, it is the whole host. Otherwise it is an aligned block, which is
 * a subtree of the contract's expression; if no blocks share a host, each rank is a team.
 *
 * The data is cut into slices, and in each team the rank with index s is the owner for slice s: it
 * alone exchanges that slice with other teams. Indices are counted from the root's, if there is
 * one.
 */
#ifndef RONDO_ALGO_TEAMS_H
#define RONDO_ALGO_TEAMS_H

#include "algo/stores.h"

struct teams {
    const struct placement *placement;
    int block_size; /* 0 if they are the hosts */
    int count;
    int smallest; /* in ranks */
    int largest;
    int first_index;
};

struct teams teams_for(const struct plan_shape *shape);

int team_of(const struct teams *teams, int rank);
int team_size(const struct teams *teams, int team);

int team_index_of(const struct teams *teams, int rank);
int team_rank_at_index(const struct teams *teams, int team, int index);

/* Adds the step that combines this rank's input, which is in `own`, with what its team sends. */
void team_combine(struct plan_builder *builder, const struct teams *teams, struct store own,
                  struct range range, struct store sums);

/* Sends to the rest of this rank's team. */
void team_send(struct plan_builder *builder, const struct teams *teams, struct store store,
               struct range range);

#endif

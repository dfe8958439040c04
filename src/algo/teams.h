/*
 * A team is ranks of one host that combine their data before any of it crosses the network. Where
 * the order of combining is free, it is the whole host. Otherwise it is an aligned block, which is
 * a subtree of the contract's expression; if no blocks share a host, each rank is a team.
 *
 * The data is cut into slices, and in each team the rank with index s is the owner for slice s: it
 * alone exchanges that slice with other teams. Indices count from the root's, if there is one.
 */
#pragma once

#include "algo/algorithm.h"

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

/* A slice is two messages, so that its halves, which cross the network, fill their slots. */
int slice_message_chunks(int slice_chunks);

/* Adds the step that combines this rank's input, which is in `own`, with what its team sends. */
void team_combine(struct plan_builder *builder, const struct teams *teams, struct store own,
                  struct range range, struct store sums);

/* Sends to the rest of this rank's team. */
void team_send(struct plan_builder *builder, const struct teams *teams, struct store store,
               struct range range);

/*
 * What the owners of one slice do among themselves. At distance 1, 2, 4, ... each combines with a
 * partner, which is the contract's order. At the first levels partners take half of the chunks
 * each, which saves bytes. At the others both combine all that is left, which saves hops.
 *
 * The nodes are the teams, and then virtual nodes up to a power of two. A virtual node has no
 * input, and is played by the team half the width below it. So an owner has at most two links for
 * each level.
 */

enum {
    EVERY_TEAM = -1
};

struct butterfly {
    struct plan_builder *builder;
    const struct teams *teams;
    int team;
    int slice;
    int cell_count;         /* into which the halving levels cut the slice: a power of two */
    const int *cell_starts; /* the first chunk of each, and the end of the last */
    int target;             /* the team that needs the results, or EVERY_TEAM */
};

/* The cell that a team is left with. Applied to a cell, it gives the team. */
int butterfly_cell_of(int team, int cell_count);

/* Leaves the results for this team's cell in `results`. `own` has the team's whole slice. */
void butterfly_combine(const struct butterfly *butterfly, struct store own, struct store results);

/* Retraces the halving levels, until the target has all cells in `results`. */
void butterfly_spread(const struct butterfly *butterfly, struct store results);

/*
 * What the owners of one slice do among themselves. At distance 1, 2, 4, ... each combines with a
 * partner, which is the contract's order. At the first levels partners take half of the chunks
 * each, which saves bytes. At the others both combine all that is left, which saves hops.
 *
 * The nodes are the teams, and then virtual nodes up to a power of two. A virtual node has no
 * input, and is played by the team half the width below it. So an owner has at most two links for
 * each level.
 */
#ifndef RONDO_ALGO_BUTTERFLY_H
#define RONDO_ALGO_BUTTERFLY_H

#include "algo/stores.h"
#include "algo/teams.h"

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

#endif

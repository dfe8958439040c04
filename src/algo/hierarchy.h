/* The plans of `leader` and `sliced`, which differ in how finely they cut the data. */
#ifndef RONDO_ALGO_HIERARCHY_H
#define RONDO_ALGO_HIERARCHY_H

#include "algo/algorithm.h"
#include "algo/teams.h"

struct grain {
    int most_slices;
    int most_halvings; /* but every level halves if the collective has a chunk for each rank */
};

void hierarchy_build(struct plan_builder *builder, const struct plan_shape *shape,
                     struct grain grain);
struct algo_load hierarchy_load(const struct algo_job *job, struct grain grain);

/* ---- What the plan and its load share ---- */

struct cut {
    struct teams teams;
    int slice_count;
    int halvings; /* of the butterfly's levels */
};

struct cut hierarchy_cut(const struct plan_shape *shape, struct grain grain);

/* A message has at most this many chunks, if the longest slice has `slice_chunks`. */
int hierarchy_message_chunks(int slice_chunks);

#endif

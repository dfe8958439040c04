/* The plans of `leader` and `sliced`, which differ in how finely they cut the data. */
#ifndef RONDO_ALGO_HIERARCHY_H
#define RONDO_ALGO_HIERARCHY_H

#include "algo/algorithm.h"
#include "algo/teams.h"

struct cut {
    struct teams teams;
    int slice_count;
    int halvings; /* of the butterfly's levels */
};

/* Where the collective has a chunk for each rank every level halves, whatever `most_halvings` is.
 */
struct cut hierarchy_cut(const struct plan_shape *shape, int most_slices, int most_halvings);

/* Each rank's messages have at most this many chunks, if the longest slice has `slice_chunks`. */
int hierarchy_message_chunks(int slice_chunks);

void hierarchy_build(struct plan_builder *builder, const struct cut *cut);

struct algo_load hierarchy_load(const struct algo_job *job, const struct cut *cut);

#endif

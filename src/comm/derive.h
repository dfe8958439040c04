/* What a communicator that is made from another learns from its parent before it meets its ranks.
 */
#ifndef RONDO_COMM_DERIVE_H
#define RONDO_COMM_DERIVE_H

#include "comm/setup.h"

/* Each gives the set-up its id and its parent ranks, and the new communicator its rank and size. */
rondo_status derive_by_split(struct setup *setup);
rondo_status derive_by_growth(struct setup *setup);

/* Those two run in the turn that they took on the caller's thread, and end it. */
void derive_take_turn(struct setup *setup);
void derive_end_turn(const struct setup *setup);

/* This one asks nobody, since the parent may have failed. */
rondo_status derive_by_shrinking(struct setup *setup, const struct rank_set *excluded);

/* The same ranks, at a meeting place that follows from the parent's and from `number`. */
void derive_inner(struct setup *setup, uint64_t number);

/* Once the ranks are known: if they are a subgroup of the job, notes their numbers in that. */
rondo_status derive_job_ranks(const struct setup *setup);

#endif

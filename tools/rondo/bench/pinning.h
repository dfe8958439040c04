/* Which CPU each worker runs on. */
#ifndef RONDO_BENCH_PINNING_H
#define RONDO_BENCH_PINNING_H

#include "rondo/bench/options.h"
#include "rondo/bench/team.h"

/* Unless --cpus was given, picks a CPU for each worker if there are enough: whole cores first. */
void pinning_choose(struct options *options);

/* Moves the calling worker to its CPU, if it has one. */
void pinning_apply(const struct options *options, struct team *team);

#endif

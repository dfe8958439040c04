/* The table of a benchmark: every type, operator, root and size that was asked for. */
#ifndef RONDO_BENCH_SWEEP_H
#define RONDO_BENCH_SWEEP_H

#include "rondo/bench/contender.h"

/* Called by the whole team, whose first worker reports. Gives the number of wrong elements. */
size_t sweep(struct contender *const *contenders, int contender_count);

/* Reorders the values. */
double median(double *values, int count);

#endif

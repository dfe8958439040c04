/* `rondo bench setup`: the time and memory that a communicator takes. */
#ifndef RONDO_BENCH_SETUP_H
#define RONDO_BENCH_SETUP_H

#include "rondo/bench/contender.h"

/* Called by the whole team, on contenders not yet connected. Gives the number of wrong elements. */
size_t measure_setup(struct contender *const *contenders, int contender_count);

#endif

/* What the files of the relay algorithm share. */
#ifndef RONDO_ALGO_RELAY_H
#define RONDO_ALGO_RELAY_H

#include "algo/algorithm.h"

/* The rank of `host` that exchanges that host's data with `rank`: on its own host, itself. */
int relay_for(const struct placement *placement, int host, int rank);

algo_build_function relay_tree_build;
struct algo_load relay_tree_load(const struct algo_job *job);

#endif

/* How many cores a rank may use besides the one that it runs on. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* What limits one rank's use of CPUs. Ranks send it to each other. */
struct cpu_limits {
    uint64_t machine; /* several hosts may be containers on one */
    cpu_set_t cores;  /* its affinity mask */
    uint64_t cgroup;  /* stands for the one that sets the quota */
    uint64_t quota;   /* in thousandths of a core; 0 if there is none */
};

/* The calling thread's. `root` is put before /proc and /sys: it is "" except in tests. */
struct cpu_limits cpu_limits_find(const char *root);

/*
 * Each core is divided evenly among the ranks that may run on it, and each quota among the ranks
 * under it. This gives the whole cores in the smaller of a rank's two shares, less one.
 */
int spare_cores_of(const struct cpu_limits *ranks, int rank_count, int rank);

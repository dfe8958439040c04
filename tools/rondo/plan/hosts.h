/* The options of `rondo plan` that say where the ranks are. */
#ifndef RONDO_PLAN_HOSTS_H
#define RONDO_PLAN_HOSTS_H

#include "plan/placement.h"

enum {
    PLAN_MAX_RANKS = 16384
};

/* A count is 0, and the text NULL, where the option was not given. */
struct host_options {
    int rank_count;
    int host_count;
    int rail_count;
    const char *text;
    bool is_loopback;
};

/* Says on stderr what is wrong and returns NULL, or returns a placement to free. */
struct placement *parse_placement(const struct host_options *options);

#endif

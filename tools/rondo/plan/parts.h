/* The parts of `rondo plan`: where the ranks are, and what is said of all of them together. */
#ifndef RONDO_PLAN_PARTS_H
#define RONDO_PLAN_PARTS_H

#include "plan/placement.h"
#include "plan/print.h"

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

/* `summaries` has one for each rank. */
void print_totals(const struct plan_summary *summaries, const struct placement *placement);

#endif

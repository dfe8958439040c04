/* Where a communicator's ranks are. All ranks hold the same values. NULL stands for one host. */
#ifndef RONDO_PLAN_PLACEMENT_H
#define RONDO_PLAN_PLACEMENT_H

#include <stdbool.h>

struct placement {
    int rank_count;
    int host_count;
    const int *hosts; /* of each rank, numbered in the order of their lowest ranks */
    const int *rails; /* of each rank: which of its host's NICs is nearest to it */
};

static inline bool placement_shares_host(const struct placement *placement, int one, int other) {
    return !placement || placement->hosts[one] == placement->hosts[other];
}

#endif

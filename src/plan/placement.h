/* Where a communicator's ranks are. All ranks hold the same values. NULL stands for one host. */
#pragma once

#include "rondo.h"

#include <stdbool.h>

/*
 * Local ranks count from 0 on each host, and go round its rails: first one rank of each rail, then
 * a second, and so on. On hosts that are alike, equal local ranks share a rail.
 */
struct placement {
    int rank_count;
    int host_count;
    int *hosts;       /* of each rank, numbered in the order of their lowest ranks */
    int *rails;       /* of each rank: which of its host's NICs is nearest to it */
    bool is_loopback; /* the hosts are all one machine; the maker sets this */

    int *host_starts;   /* of each host in `members` and `by_local_rank`, and then rank_count */
    int *members;       /* the ranks, host by host, in ascending order */
    int *positions;     /* of each rank in `members` */
    int *by_local_rank; /* the ranks, host by host, by ascending local rank */
    int *local_ranks;   /* of each rank */
    int smallest_host;  /* in ranks */
    int largest_host;
    int rail_count; /* the fewest that any host uses */
    int block_size; /* the largest power of two whose aligned blocks of ranks each share a host */

    /* For each bit: the most ranks of one host for which the rank with it flipped is not there. */
    int crossings[31];
};

/*
 * Copies its arguments. Ranks with equal `hosts`, which are from 0 to rank_count - 1, share a host.
 * `rails` may be NULL. Release the placement with free.
 */
rondo_status placement_create(int rank_count, const int *hosts, const int *rails,
                              struct placement **placement);

static inline bool placement_spans_hosts(const struct placement *placement) {
    return placement && placement->host_count > 1;
}

static inline bool placement_shares_host(const struct placement *placement, int one, int other) {
    return !placement || placement->hosts[one] == placement->hosts[other];
}

/* How many lower ranks share its host. */
static inline int placement_position_on_host(const struct placement *placement, int rank) {
    return placement ? placement->positions[rank] - placement->host_starts[placement->hosts[rank]]
                     : rank;
}

static inline int placement_host_size(const struct placement *placement, int host) {
    return placement->host_starts[host + 1] - placement->host_starts[host];
}

/*
 * The rank of `host` that exchanges that host's data with `rank`: on its own host, itself. The work
 * is spread over the ranks that share a rail.
 */
int placement_relay(const struct placement *placement, int host, int rank);

/*
 * The wait graph: who waits for whom, by the wait records in the peer table. It finds the rank at
 * the end of a chain of waits, finds cycles, and proves deadlocks.
 *
 * The proof of a deadlock needs no clock, and holds however late a wait record arrives.
 * During one epoch a rank is settled, moves nothing, and its links stay as its wait record says. It
 * reads its blockers' epochs, looks again, and posts their sum. Take ranks that wait only for each
 * other, whose sums match each other's epochs, and whose links are at rest. The first to go on
 * would need something from a blocker. If that was done before the blocker's epoch it had arrived,
 * and the look would have found it. If it was done after, the blocker went on first.
 */
#pragma once

#include "peers/peer_table.h"

#define DEADLOCK_OPENING "deadlock: "

enum rank_condition {
    RANK_ALIVE,
    RANK_ABSENT,      /* it has yet to join */
    RANK_SILENT,      /* its heartbeat is old, as when its process is stopped */
    RANK_LINK_STALLED /* no bytes move between it and this host */
};

/* One communicator's part of the graph. Only `peers` is needed. */
struct wait_table {
    const struct peer_table *peers;
    const struct peer_table *inner; /* of the same ranks, if the waits go over its links */
    /* `rondo status` works on a copy of the peer table, and notes these as it copies. */
    const enum rank_condition *conditions;
    const char *name; /* such as `communicator 1234 "train"` */
};

/* A rank sees only its own communicator. `rondo status` follows waits from one into another. */
struct wait_graph {
    const struct wait_table *tables;
    size_t table_count;
    int64_t shortest_wait; /* that counts */
};

/* A rank of some communicator. There is none if `table` is NULL. */
struct wait_node {
    const struct wait_table *table;
    int rank;
};

enum rank_condition wait_table_condition(const struct wait_table *table, int rank);

/* The rank that waits for nobody, or is silent, at the end of the chain from `rank`. Or else -1. */
int wait_table_end_of_chain(const struct wait_table *table, int rank);

/* A rank on a cycle to which a wait of the table leads. A cycle alone proves no deadlock. */
struct wait_node wait_graph_find_cycle(const struct wait_graph *graph,
                                       const struct wait_table *table, int *leads_to_it);

/* A rank on that cycle which could go on if its link to `*blocker` moved its bytes. */
struct wait_node wait_graph_find_busy_link(const struct wait_graph *graph, struct wait_node cycle,
                                           int *blocker);

/* Adds "rank 0 (…) waits in … for rank 1; rank 1 (…) waits in …". False if the cycle has broken. */
bool wait_graph_describe_cycle(const struct wait_graph *graph, struct wait_node cycle,
                               struct text *text);

/* Adds "; its process waits in …" if that of the rank waits in another communicator. */
void wait_graph_describe_other_wait(const struct wait_graph *graph, struct wait_node node,
                                    struct text *text);

/* For a wait record's `epochs_seen`. 0 unless all are settled. */
uint64_t deadlock_sum_epochs(const struct peer_table *peers, const struct rank_set *blockers);

/*
 * Whether `rank` is proven to wait only for ranks that, in the end, wait only for each other. If
 * so, it adds DEADLOCK_OPENING and the cycle to the text.
 */
bool deadlock_find(const struct peer_table *peers, int rank, struct text *text);

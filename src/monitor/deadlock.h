/*
 * The proof of a deadlock needs no clock, and holds however late a wait record arrives.
 *
 * During one epoch a rank is settled, moves nothing, and its links stay as its wait record says. It
 * reads its blockers' epochs, looks again, and posts their sum. Take ranks that wait only for each
 * other, whose sums match each other's epochs, and whose links are at rest. The first to go on
 * would need something from a blocker. If that was done before the blocker's epoch it had arrived,
 * and the look would have found it. If it was done after, the blocker went on first.
 */
#ifndef RONDO_MONITOR_DEADLOCK_H
#define RONDO_MONITOR_DEADLOCK_H

#include "peers/peer_table.h"

/* For a wait record's `epochs_seen`. 0 unless all are settled. */
uint64_t deadlock_sum_epochs(const struct peer_table *peers, const struct rank_set *blockers);

/* Whether no byte can pass between two ranks, by their wait records, until one of them goes on. */
bool deadlock_links_are_at_rest(const struct link_states *ones, int one,
                                const struct link_states *others, int other);

/*
 * Whether `rank` waits only for ranks that, in the end, wait only for each other. If so, it adds
 * the cycle to the text.
 */
bool deadlock_find(const struct peer_table *peers, int rank, struct text *text);

#endif

/*
 * The bootstrap all-gather: each rank posts a few hundred bytes in its entry of the peer table, and
 * reads the others'. It sets communicators up. A table's all-gathers are numbered from 1.
 */
#pragma once

#include "peers/peer_table.h"

/* Posts this rank's data, and waits until every rank has posted. */
rondo_status all_gather_run(const struct peer_table *peers, struct deadline *deadline,
                            const void *data, size_t bytes);

/* Copies what a rank gave to the latest all-gather. That lasts until this rank posts again. */
void all_gather_read(const struct peer_table *peers, int rank, void *data, size_t bytes);

/*
 * For a rank that has other work to do before it posts. Fails if the next all-gather cannot
 * succeed, and lets the stall reporter warn or time out.
 */
rondo_status all_gather_check_next(const struct peer_table *peers, struct deadline *deadline);

/* Likewise, it waits for that work to be over. The caller's doorbell should ring when it may be. */
rondo_status all_gather_await(const struct peer_table *peers, struct deadline *deadline,
                              bool (*is_over)(const void *context), const void *context);

/* After the name of a process that start-up needs, adds how it was lost and who had yet to come. */
void all_gather_describe_loss(const struct peer_table *peers, bool was_cut, struct text *text);

/*
 * The last step in making a communicator out of another, for each rank whose set-up has succeeded.
 * It succeeds on all the ranks that live, or on none, whoever dies meanwhile. Otherwise some would
 * go on with the new communicator and the rest with the old, and each side would take the other for
 * lost.
 */
rondo_status commit_set_up(const struct peer_table *peers, struct deadline *deadline);

/* An all-gather of small notes through the peer table, for setting communicators up. */
#ifndef RONDO_BOOTSTRAP_ALL_GATHER_H
#define RONDO_BOOTSTRAP_ALL_GATHER_H

#include "peers/peer_table.h"

/* Posts this rank's note, and waits until every rank has posted one. */
rondo_status all_gather_run(const struct peer_table *peers, struct deadline *deadline,
                            const void *note, size_t bytes);

/* Copies a note of the latest exchange. Notes last until this rank's next exchange. */
void all_gather_read(const struct peer_table *peers, int rank, void *note, size_t bytes);

/* How many notes this rank has posted, which is the number of its latest exchange. */
unsigned all_gather_count(const struct peer_table *peers);

/*
 * These three are for exchanges that go on when ranks have gone. A rank's note must be read before
 * it has posted two more. The wait ends when the rank has posted or has gone.
 */
void all_gather_post(const struct peer_table *peers, const void *note, size_t bytes);
rondo_status all_gather_await_rank(const struct peer_table *peers, struct deadline *deadline,
                                   int rank, unsigned exchange);
bool all_gather_try_read(const struct peer_table *peers, int rank, unsigned exchange, void *note,
                         size_t bytes);

/*
 * Fails if the next exchange cannot succeed, or time is up; warns when that is due.
 * For a rank that has other work to do before it posts.
 */
rondo_status all_gather_check_next(const struct peer_table *peers, struct deadline *deadline);

/* Likewise, it waits for that work to be over. The caller's doorbell should ring when it may be. */
rondo_status all_gather_await(const struct peer_table *peers, struct deadline *deadline,
                              bool (*is_over)(const void *context), const void *context);

/* After the name of a process that start-up needs, adds how it was lost and who had yet to come. */
void all_gather_describe_loss(const struct peer_table *peers, bool was_cut, struct text *text);

#endif

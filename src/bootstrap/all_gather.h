/* An all-gather of small notes through the roster, for setting communicators up. */
#ifndef RONDO_BOOTSTRAP_ALL_GATHER_H
#define RONDO_BOOTSTRAP_ALL_GATHER_H

#include "peers/peer_table.h"

/* Posts this rank's note, and waits until every rank has posted one. */
rondo_status exchange_notes(const struct roster *roster, struct patience *patience,
                            const void *note, size_t bytes);

/* Copies a note of the latest exchange. Notes last until this rank's next exchange. */
void exchange_read(const struct roster *roster, int rank, void *note, size_t bytes);

/* How many notes this rank has posted, which is the number of its latest exchange. */
unsigned exchange_count(const struct roster *roster);

/*
 * These three are for exchanges that go on when ranks have gone. A rank's note must be read before
 * it has posted two more. The wait ends when the rank has posted or has gone.
 */
void exchange_post(const struct roster *roster, const void *note, size_t bytes);
rondo_status exchange_await_rank(const struct roster *roster, struct patience *patience, int rank,
                                 unsigned exchange);
bool exchange_try_read(const struct roster *roster, int rank, unsigned exchange, void *note,
                       size_t bytes);

/*
 * Fails if the next exchange cannot succeed, or time is up; warns once when that is due.
 * For a rank that has other work to do before it posts.
 */
rondo_status exchange_check_next(const struct roster *roster, struct patience *patience);

/* Likewise, it waits for that work to be over. The caller's bell should ring when it may be. */
rondo_status exchange_await(const struct roster *roster, struct patience *patience,
                            bool (*is_over)(const void *context), const void *context);

/* After the name of a process that start-up needs, adds how it was lost and who had yet to come. */
void exchange_describe_loss(const struct roster *roster, bool was_cut, struct text *text);

#endif

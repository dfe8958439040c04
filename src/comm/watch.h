/* What a communicator's watcher looks out for, whether or not a call is under way. */
#ifndef RONDO_COMM_WATCH_H
#define RONDO_COMM_WATCH_H

#include "rondo.h"

#include <stdatomic.h>
#include <stdint.h>

struct watch {
    /* Only the watcher touches these. */
    uint64_t stream_progress;
    int64_t failed_at; /* 0 until it has seen an error */
    int64_t remind_at; /* of streams that stay held */

    atomic_uint error_queries; /* by the program; it stops counting at 2 */
};

/* The program has asked for the communicator's asynchronous error, and was given `answer`. */
void watch_note_error_query(rondo_comm *comm, rondo_status answer);

/* Fails the communicator if any ranks have disagreed. Any thread may call it. */
void watch_for_mismatch(rondo_comm *comm);

/* `owner` is a rondo_comm. */
void watch_tick(void *owner);

#endif

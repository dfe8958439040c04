/* What the monitor checks of a communicator's streams, whether or not a call is under way. */
#ifndef RONDO_COMM_WATCH_H
#define RONDO_COMM_WATCH_H

#include "peers/signature.h"
#include "rondo.h"

#include <stdatomic.h>
#include <stdint.h>

struct watch {
    /* Only the monitor touches these. */
    uint64_t stream_progress;
    struct signature awaited; /* the collective that lacked a rank at the last look */
    int64_t failed_at;        /* 0 until it has seen an error */
    int64_t remind_at;        /* of streams that stay held */

    atomic_uint error_queries; /* by the program; it stops counting at 2 */
};

/* The program has asked for the communicator's asynchronous error, and was given `answer`. */
void watch_note_error_query(rondo_comm *comm, rondo_status answer);

/* A monitored rank's `watch`. `owner` is a rondo_comm. */
bool watch_comm(void *owner);

#endif

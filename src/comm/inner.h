/* What a higher layer needs to do work of its own beside a user's communicator. */
#ifndef RONDO_COMM_INNER_H
#define RONDO_COMM_INNER_H

#include "rondo.h"

#include <stdbool.h>
#include <stdint.h>

enum attachment_event {
    ATTACHMENT_END_WORK, /* the communicator was revoked, or has failed and is being closed */
    ATTACHMENT_RELEASE_STREAMS, /* of work that has failed */
    ATTACHMENT_CLOSE,
    ATTACHMENT_FREE
};

/* It follows a communicator through its life cycle. */
struct attachment {
    bool (*is_busy)(struct attachment *attachment); /* finalize and destroy wait while it is */
    void (*hear)(struct attachment *attachment, enum attachment_event event);
};

bool attachment_is_busy(rondo_comm *comm);
void attachment_tell(rondo_comm *comm, enum attachment_event event);

/*
 * Stands in for the warnings and limits of a long host wait, on the waiting thread. It ends the
 * wait by failing the communicator and returning the error.
 */
struct supervisor {
    rondo_status (*check)(void *context, int suspect);
    void *context;
};

/*
 * Starts to make an inner communicator of the parent's ranks, which needs nothing from the parent's
 * links. Poll rondo_comm_error until it is made. All ranks give the same `number`, and never again.
 */
struct comm_options;
rondo_status comm_create_inner(rondo_comm **inner, rondo_comm *parent,
                               const struct comm_options *options, uint64_t number);

#endif

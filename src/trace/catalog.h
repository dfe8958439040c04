/*
 * This process's communicators, and the ranks of the job that they belong to. It is kept whether or
 * not tracing is on, since that may start at any time. All of this runs under the session's lock.
 */
#ifndef RONDO_TRACE_CATALOG_H
#define RONDO_TRACE_CATALOG_H

#include "trace/ring.h"

/*
 * Gives the communicator its index, or NO_COMM if there is no room. It belongs to the rank that
 * `parent` does, unless that is NO_COMM.
 */
uint16_t catalog_add(struct ring_catalog *catalog, const struct ring_comm *comm, uint16_t parent);

/* Adds a rank with no communicator, if there is none at all, to own the steps and ranges. */
void catalog_ensure_rank(struct ring_catalog *catalog);

#endif

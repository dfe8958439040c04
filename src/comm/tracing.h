/* Introduces communicators to the profiler. */
#ifndef RONDO_COMM_TRACING_H
#define RONDO_COMM_TRACING_H

#include "rondo.h"

/* Once its executor is open. `parent` may be NULL. */
void comm_join_trace(rondo_comm *comm, const rondo_comm *parent);

#endif

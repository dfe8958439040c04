/*
 * Traces each message on a route, in the phases of NCCL's proxy. It watches the link's two ends, so
 * it serves every carrier. Call these only if run_is_traced.
 */
#ifndef RONDO_EXEC_HOST_PHASES_H
#define RONDO_EXEC_HOST_PHASES_H

#include "exec/host/executor.h"

static inline bool run_is_traced(const struct host_run *run) {
    return UNLIKELY(run->tracing == TRACING_BEGUN);
}

/* Before link_send, and after each push. */
void phases_note_send(const struct host_run *run, const struct link *link, size_t bytes);
void phases_note_push(const struct host_run *run, struct route *route);

/* After each pull, and before link_take. */
void phases_note_pull(const struct host_run *run, const struct link *link);
void phases_note_take(const struct host_run *run, const struct link *link, size_t bytes);

#endif

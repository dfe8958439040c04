/* A communicator's one error: wrappers for the callers that have yet to use monitor/health.h. */
#ifndef RONDO_COMM_HEALTH_H
#define RONDO_COMM_HEALTH_H

#include "comm/comm.h"

static inline rondo_status comm_status(const rondo_comm *comm) {
    return health_status(&comm->health);
}

static inline rondo_status comm_fail(rondo_comm *comm, rondo_status status, const char *text) {
    return health_fail(&comm->health, status, text);
}

static inline rondo_status comm_fail_with_last_error(rondo_comm *comm, rondo_status status) {
    return health_fail_with_last_error(&comm->health, status);
}

static inline rondo_status comm_fail_for_absence(rondo_comm *comm, int peer, const char *what) {
    return mismatch_fail_for_absence(&comm->health, peer, what, true);
}

#endif

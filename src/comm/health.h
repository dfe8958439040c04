/* A communicator's one error, and the reasons for which a wait ends in one. */
#ifndef RONDO_COMM_HEALTH_H
#define RONDO_COMM_HEALTH_H

#include "comm/comm.h"

rondo_status comm_recall_error(const rondo_comm *comm);

/* An error also becomes this thread's last error. */
static inline rondo_status comm_status(const rondo_comm *comm) {
    const rondo_status status = atomic_load_explicit(&comm->status, memory_order_acquire);
    return UNLIKELY(status > RONDO_IN_PROGRESS) ? comm_recall_error(comm) : status;
}

static inline rondo_status comm_check_not_failed(const rondo_comm *comm) {
    const rondo_status status = comm_status(comm);
    return status == RONDO_IN_PROGRESS ? RONDO_OK : status;
}

static inline rondo_status comm_check_usable(const rondo_comm *comm) {
    const rondo_status status = comm_status(comm);
    if (UNLIKELY(status == RONDO_IN_PROGRESS)) {
        return fail(RONDO_ERROR_ARGUMENT, "comm is still being made");
    }
    return status;
}

static inline rondo_status comm_check_can_derive(const rondo_comm *comm) {
    return atomic_load(&comm->revoked) ? RONDO_OK : comm_check_usable(comm);
}

/*
 * These keep the first error, tell the other ranks, and return the error that stands.
 * comm_fail writes the text to stderr; comm_record_failure is for a text that is there already.
 */
rondo_status comm_fail(rondo_comm *comm, rondo_status status, const char *text);
rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text);

/* Likewise, for the error that `fail` has just reported on this thread. */
rondo_status comm_fail_with_last_error(rondo_comm *comm, rondo_status status);

/* `what` is the call that needed the peer. */
rondo_status comm_fail_for_absence(rondo_comm *comm, int peer, const char *what);

/* Like a failure, but the user's own doing. */
void comm_record_revocation(rondo_comm *comm);

#endif

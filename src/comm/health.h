/* A communicator's one error, and the reasons for which a wait ends in one. */
#ifndef RONDO_COMM_HEALTH_H
#define RONDO_COMM_HEALTH_H

#include "comm/comm.h"

/* An error also becomes this thread's last error. */
static inline rondo_status comm_status(const rondo_comm *comm) {
    const rondo_status status = atomic_load_explicit(&comm->status, memory_order_acquire);
    if (UNLIKELY(status > RONDO_IN_PROGRESS)) {
        status_remember(comm->failure.text);
    }
    return status;
}

static inline rondo_status comm_check_usable(const rondo_comm *comm) {
    const rondo_status status = comm_status(comm);
    if (UNLIKELY(status == RONDO_IN_PROGRESS)) {
        return fail(RONDO_ERROR_ARGUMENT, "comm is still being made");
    }
    return status;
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

/* Warns, or fails, if a wait has gone on for too long. */
rondo_status comm_check_stall(rondo_comm *comm, struct stall *stall, const struct awaited *awaited);

#endif

/* The public calls that end a communicator: finalize, destroy, revoke and abort. */
#include "comm/comm.h"
#include "comm/group.h"

static rondo_status finalize(rondo_comm *comm) {
    do {
        RETURN_IF_FAILED(group_record(comm_check(comm, CALL_FINALIZE)));
    } while (!life_cycle_advance(&comm->state, EVENT_FINALIZE));
    return group_is_open() ? group_add_ending(comm, comm_drain) : comm_drain(comm);
}

static rondo_status destroy(rondo_comm *comm) {
    return group_is_open() ? group_add_ending(comm, comm_destroy_now) : comm_destroy_now(comm);
}

/* A second revocation leaves the state alone, but ends the splits that began since the first. */
static rondo_status revoke_comm(rondo_comm *comm) {
    RETURN_IF_FAILED(group_record(comm_check(comm, CALL_REVOKE)));
    life_cycle_advance(&comm->state, EVENT_REVOKE);
    comm_finish_revocation(comm);
    return RONDO_OK;
}

/* A forked child leaves its parent's communicators alone. */
static rondo_status end_with(const rondo_comm *handle, rondo_status (*end)(rondo_comm *comm)) {
    if (!handle) {
        return RONDO_OK;
    }
    rondo_comm *comm;
    const rondo_status found = comm_acquire(handle, &comm);
    if (found == RONDO_ERROR_ABORTED && end != finalize) {
        return RONDO_OK; /* it has ended already */
    }
    RETURN_IF_FAILED(group_record(found));
    const rondo_status status = comm_is_of_this_process(comm) ? end(comm) : RONDO_OK;
    comm_release(comm);
    return status;
}

rondo_status rondo_comm_finalize(rondo_comm *comm) {
    return end_with(comm, finalize);
}

rondo_status rondo_comm_destroy(rondo_comm *comm) {
    return end_with(comm, destroy);
}

rondo_status rondo_comm_revoke(rondo_comm *comm) {
    return end_with(comm, revoke_comm);
}

rondo_status rondo_comm_abort(rondo_comm *comm) {
    return end_with(comm, comm_abort);
}

/* Finalize, destroy, revoke and abort. */
#include "comm/group.h"
#include "comm/health.h"
#include "comm/jobs.h"
#include "util/backoff.h"
#include "util/process.h"

static bool is_busy(rondo_comm *comm) {
    const rondo_status status = comm_error(comm);
    if (status != RONDO_OK) {
        return status == RONDO_IN_PROGRESS;
    }
    return attachment_is_busy(comm) || (comm->gpu && !gpu_executor_is_idle(comm->gpu));
}

/* The monitor ends this wait with an error if a peer that the work needs is gone. */
static rondo_status drain(rondo_comm *comm) {
    struct backoff backoff = backoff_start(NULL, 2 * MILLISECOND, true);
    jobs_finish(comm);
    while (is_busy(comm)) {
        backoff_pause(&backoff);
    }
    mismatch_check(&comm->health); /* in the last calls, which the monitor may not have seen yet */
    return comm_error(comm);
}

/*
 * A call that has seen the error does nothing, and one that has missed it soon ends. A group counts
 * its lanes before it looks for an error, as a lone call sets its hazard pointer.
 */
static void await_calls(const rondo_comm *comm) {
    handle_await_calls(comm->handle);
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    while (atomic_load(&comm->running_lanes) > 0) {
        backoff_pause(&backoff);
    }
}

/* Streams come first: a call may be stuck in the driver behind them. */
static void end_work(rondo_comm *comm) {
    comm_release_streams_if_failed(comm);
    await_calls(comm);
    jobs_finish(comm);
    attachment_tell(comm, ATTACHMENT_END_WORK);
}

void comm_release_streams_if_failed(rondo_comm *comm) {
    if (comm->gpu && atomic_load(&comm->status) != RONDO_OK) {
        gpu_executor_stop(comm->gpu);
        gpu_executor_release_streams(comm->gpu);
    }
    attachment_tell(comm, ATTACHMENT_RELEASE_STREAMS);
}

/* Returns false if another thread has closed it, or is doing so. */
static bool close_comm(rondo_comm *comm) {
    if (atomic_exchange(&comm->closed, true)) {
        return false;
    }
    pthread_mutex_lock(&comm->setup_lock);
    monitor_end_checks(&comm->monitored);
    if (atomic_load(&comm->status) != RONDO_OK) {
        end_work(comm);
    }
    handle_close(comm->handle);
    attachment_tell(comm, ATTACHMENT_CLOSE);
    pthread_mutex_lock(&comm->status_lock);
    if (comm->is_signed_in) {
        peers_depart(&comm->peers, PRESENCE_LEFT, NULL);
    }
    pthread_mutex_unlock(&comm->status_lock);
    pthread_mutex_unlock(&comm->setup_lock);
    proxy_stop(comm->proxy);
    jobs_finish(comm); /* any that raced with an abort from a callback */
    comm_release(comm);
    return true;
}

rondo_status comm_destroy_now(rondo_comm *comm) {
    comm_retain(comm);
    drain(comm);
    close_comm(comm);
    comm_release(comm);
    return RONDO_OK;
}

rondo_status comm_revoke(rondo_comm *comm) {
    if (!atomic_load(&comm->is_set_up)) {
        return group_note(comm_check_usable(comm));
    }
    health_revoke(&comm->health);
    atomic_fetch_add(&comm->revocations, 1);
    end_work(comm);
    return RONDO_OK;
}

rondo_status comm_abort(rondo_comm *comm) {
    comm_retain(comm);
    comm_record_failure(comm, RONDO_ERROR_ABORTED, "the communicator was aborted");
    /* Even if another thread closes it, this call must not return while work goes on. */
    if (!close_comm(comm) && atomic_load(&comm->is_set_up)) {
        end_work(comm);
    }
    comm_release(comm);
    return RONDO_OK;
}

/* PyTorch finalizes the parent after every shrink, and NCCL allows that. */
static rondo_status check_can_finalize(const rondo_comm *comm) {
    if (!atomic_load(&comm->revoked)) {
        RETURN_IF_FAILED(comm_check_usable(comm));
    } else if (!comm->revoked_by_shrink) {
        return fail(RONDO_ERROR_ARGUMENT, "comm was revoked, so it cannot be finalized");
    }
    return comm->finalized ? fail(RONDO_ERROR_ARGUMENT, "comm was already finalized") : RONDO_OK;
}

static rondo_status finalize(rondo_comm *comm) {
    RETURN_IF_FAILED(group_note(check_can_finalize(comm)));
    comm->finalized = true;
    return group_is_open() ? group_add_ending(comm, drain) : drain(comm);
}

static rondo_status destroy(rondo_comm *comm) {
    return group_is_open() ? group_add_ending(comm, comm_destroy_now) : comm_destroy_now(comm);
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
    RETURN_IF_FAILED(group_note(found));
    const rondo_status status = comm->fork_generation == fork_generation ? end(comm) : RONDO_OK;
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
    return end_with(comm, comm_revoke);
}

rondo_status rondo_comm_abort(rondo_comm *comm) {
    return end_with(comm, comm_abort);
}

/* How a communicator's work is waited for or ended, and how it is closed and freed. */
#include "comm/setup.h"
#include "monitor/mismatch.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#include <stdlib.h>

static void tell_extension(const rondo_comm *comm, enum extension_event event) {
    struct extension *extension = comm_extension(comm);
    if (extension) {
        extension->hear(extension, event);
    }
}

static bool is_busy(const rondo_comm *comm) {
    const rondo_status status = comm_error(comm);
    if (status != RONDO_OK) {
        return status == RONDO_IN_PROGRESS;
    }
    struct extension *extension = comm_extension(comm);
    return (extension && extension->is_busy(extension)) || !executor_is_idle(&comm->executor);
}

/* The monitor ends this wait with an error if a peer that the work needs is gone. */
rondo_status comm_drain(rondo_comm *comm) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    executor_finish(&comm->executor);
    while (is_busy(comm)) {
        backoff_pause(&backoff);
    }
    mismatch_check(&comm->health); /* in the last calls, which the monitor may not have seen yet */
    return comm_error(comm);
}

void comm_release_streams_if_failed(rondo_comm *comm) {
    if (health_confirm_failure(&comm->health)) {
        executor_release_streams(&comm->executor);
    }
    tell_extension(comm, EXTENSION_RELEASE_STREAMS);
}

/* Once there is an error, a set-up that is under way soon ends, and a later one opens nothing. */
static void await_setup(rondo_comm *comm) {
    pthread_mutex_lock(&comm->setup_lock);
    pthread_mutex_unlock(&comm->setup_lock);
}

/* There is an error. Streams come before calls, which may be stuck in the driver behind them. */
static void end_work(rondo_comm *comm) {
    await_setup(comm);
    comm_release_streams_if_failed(comm);
    /* A call that has seen the error does nothing, and one that has missed it soon ends. */
    handle_await_calls(comm->handle);
    executor_finish(&comm->executor);
    tell_extension(comm, EXTENSION_END_WORK);
}

/* The health comes first, or a split that saw the count rise would report a failure. */
void comm_finish_revocation(rondo_comm *comm) {
    stall_report_ending(&comm->health, "revoked");
    health_revoke(&comm->health);
    atomic_fetch_add(&comm->children.revocations, 1);
    end_work(comm);
}

/* Returns false if another thread has closed it, or is doing so. */
static bool close_comm(rondo_comm *comm) {
    if (!life_cycle_advance(&comm->state, EVENT_CLOSE)) {
        return false;
    }
    await_setup(comm);
    monitor_end_checks(&comm->monitored);
    if (health_confirm_failure(&comm->health)) {
        end_work(comm);
    }
    handle_close(comm->handle);
    tell_extension(comm, EXTENSION_CLOSE);
    health_sign_out(&comm->health);
    executor_shut_down(&comm->executor);
    atomic_fetch_sub(&comm->references, 1); /* the handle's, while the caller holds another */
    return true;
}

rondo_status comm_destroy_now(rondo_comm *comm) {
    comm_retain(comm);
    comm_drain(comm);
    close_comm(comm);
    comm_release(comm);
    return RONDO_OK;
}

rondo_status comm_abort(rondo_comm *comm) {
    comm_retain(comm);
    stall_report_ending(&comm->health, "aborted");
    health_record(&comm->health, RONDO_ERROR_ABORTED, "the communicator was aborted");
    /* Even if another thread closes it, this call must not return while work goes on. */
    if (!close_comm(comm)) {
        end_work(comm);
    }
    comm_release(comm);
    return RONDO_OK;
}

void comm_release(rondo_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1) {
        return;
    }
    executor_leave_network(&comm->executor);
    if (comm_is_attached(comm)) {
        cause_remove_peers(&comm->peers);
    }
    monitor_remove(&comm->monitored);
    trace_leave(&comm->traced);
    multi_host_close(comm);
    executor_close(&comm->executor);
    free(comm->premuls.entries);
    free(comm->subgroup);
    for (struct shrink_record *shrink; (shrink = TAILQ_FIRST(&comm->children.shrinks));) {
        TAILQ_REMOVE(&comm->children.shrinks, shrink, link);
        free(shrink);
    }
    if (comm->segment) {
        segment_release(comm->segment);
    }
    tell_extension(comm, EXTENSION_FREE);
    free(comm);
}

#include "comm/health.h"

#include "util/log.h"

#include <stdio.h>

#define REVOKED "the communicator was revoked"

rondo_status comm_recall_error(const rondo_comm *comm) {
    const bool revoked = atomic_load(&comm->revoked);
    status_remember(revoked ? REVOKED : comm->failure.text);
    return revoked ? RONDO_ERROR_USAGE : comm->failure.status;
}

static void show(const rondo_comm *comm, const char *error) {
    struct text place = {0};
    if (comm->options.name[0]) {
        text_add(&place, "communicator %s ", comm->options.name);
    }
    if (comm->is_shrunk && !atomic_load(&comm->is_set_up)) {
        text_add(&place, "on rank %d" OF_THE_PARENT, comm->parent_ranks[comm->rank]);
    } else {
        text_add(&place, "on rank %d", comm->rank);
    }
    log_error("%s: %s", place.string, error);
}

static rondo_status record(rondo_comm *comm, rondo_status status, const char *text,
                           enum presence presence, bool is_news) {
    pthread_mutex_lock(&comm->status_lock);
    if (atomic_load(&comm->status) <= RONDO_IN_PROGRESS) {
        comm->failure.status = status;
        snprintf(comm->failure.text, sizeof comm->failure.text, "%s", text);
        /* Before the error shows, since the user may end the process as soon as it does. */
        if (is_news && !comm->options.is_inner) {
            show(comm, text);
        }
        if (!comm->options.is_inner && status_names_culprit(status)) {
            cause_post(&comm->peers, text);
        }
        /* Likewise: once the call returns, a peer must no longer trust this rank's buffers. */
        if (comm->is_signed_in) {
            peers_depart(&comm->peers, presence, &comm->failure);
        }
        trace_failure(&comm->traced, text, presence == PRESENCE_FAILED);
        atomic_store(&comm->status, status);
        if (comm->is_signed_in) {
            doorbell_wake(&peers_own_entry(&comm->peers)->caller_doorbell);
        }
    }
    pthread_mutex_unlock(&comm->status_lock);
    return comm_status(comm);
}

rondo_status comm_fail(rondo_comm *comm, rondo_status status, const char *text) {
    return record(comm, status, text, PRESENCE_FAILED, true);
}

rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text) {
    const enum presence presence =
        status == RONDO_ERROR_ABORTED ? PRESENCE_ABORTED : PRESENCE_FAILED;
    return record(comm, status, text, presence, false);
}

void comm_record_revocation(rondo_comm *comm) {
    record(comm, RONDO_ERROR_USAGE, REVOKED, PRESENCE_REVOKED, false);
    atomic_fetch_add(&comm->revocations, 1);
    atomic_store(&comm->revoked, true);
}

rondo_status comm_fail_with_last_error(rondo_comm *comm, rondo_status status) {
    /* It was logged as a warning, which RONDO_LOG may have hidden. */
    return record(comm, status, rondo_last_error(), PRESENCE_FAILED, !log_reaches_stderr(LOG_WARN));
}

rondo_status comm_fail_for_absence(rondo_comm *comm, int peer, const char *what) {
    watch_for_mismatch(comm); /* it may have left because it thought that it was done */
    struct text text = {0};
    const rondo_status status = peer_explain_absence(&comm->peers, peer, &text);
    if (atomic_load(&comm->peers.entries[peer].presence) != PRESENCE_FAILED &&
        !comm->options.is_inner) {
        text_add(&text, "; rank %d needed it for %s", comm->rank, what);
    }
    return comm_fail(comm, status, text.string);
}

#include "comm/health.h"

#include "base/log.h"

#include <stdio.h>

/* A proxy that has missed this many of its ticks is stopped, not merely slow. */
#define SILENCE (25 * PROXY_TICK)

static rondo_status record(rondo_comm *comm, rondo_status status, const char *text, bool is_news) {
    pthread_mutex_lock(&comm->status_lock);
    if (atomic_load(&comm->status) <= RONDO_IN_PROGRESS) {
        comm->failure.status = status;
        snprintf(comm->failure.text, sizeof comm->failure.text, "%s", text);
        /* Before the error shows, since the user may end the process as soon as it does. */
        if (is_news) {
            log_error("%s%s%son rank %d: %s", comm->options.name[0] ? "communicator " : "",
                      comm->options.name, comm->options.name[0] ? " " : "", comm->rank, text);
        }
        /* Likewise: once the call returns, a peer must no longer trust this rank's buffers. */
        if (comm->on_roster) {
            const bool aborted = status == RONDO_ERROR_ABORTED;
            roster_depart(&comm->roster, aborted ? PRESENCE_ABORTED : PRESENCE_FAILED,
                          &comm->failure);
        }
        atomic_store(&comm->status, status);
        if (comm->on_roster) {
            bell_wake(&roster_own_card(&comm->roster)->caller_bell);
        }
    }
    pthread_mutex_unlock(&comm->status_lock);
    return comm_status(comm);
}

rondo_status comm_fail(rondo_comm *comm, rondo_status status, const char *text) {
    return record(comm, status, text, true);
}

rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text) {
    return record(comm, status, text, false);
}

rondo_status comm_fail_with_last_error(rondo_comm *comm, rondo_status status) {
    /* It was logged as a warning, which RONDO_LOG may have hidden. */
    return record(comm, status, rondo_last_error(), !log_reaches_stderr(LOG_WARN));
}

rondo_status comm_fail_for_absence(rondo_comm *comm, int peer, const char *what) {
    struct text text = {0};
    const rondo_status status = roster_explain_absence(&comm->roster, peer, &text);
    if (atomic_load(&comm->roster.cards[peer].presence) != PRESENCE_FAILED) {
        text_add(&text, "; rank %d needed it for %s", comm->rank, what);
    }
    return comm_fail(comm, status, text.string);
}

static void describe_stall(const rondo_comm *comm, const struct stall *stall,
                           const struct awaited *awaited, int64_t now, struct text *text) {
    text_add(text, "rank %d has waited %.1f s in %s for ", comm->rank,
             (double)(now - stall->since) / SECOND, awaited->what);
    roster_name(&comm->roster, awaited->peer, text);
    if (now - stall->heartbeat_seen > SILENCE) {
        text_add(text, ", which is not responding");
    } else if (awaited->has_called) {
        text_add(text, ", which is alive and has made that call");
    } else {
        text_add(text, ", which is alive but has not called");
    }
}

rondo_status comm_check_stall(rondo_comm *comm, struct stall *stall,
                              const struct awaited *awaited) {
    const int64_t now = clock_now();
    const unsigned heartbeat =
        atomic_load_explicit(&comm->roster.cards[awaited->peer].heartbeat, memory_order_relaxed);
    if (stall->since == 0) {
        stall->since = now;
    }
    if (stall->heartbeat_seen == 0 || awaited->peer != stall->peer ||
        heartbeat != stall->heartbeat) {
        stall->peer = awaited->peer;
        stall->heartbeat = heartbeat;
        stall->heartbeat_seen = now;
    }

    const struct settings *settings = &comm->options.settings;
    const double seconds = (double)(now - stall->since) / SECOND;
    const bool timed_out = settings->timeout > 0 && seconds >= settings->timeout;
    const bool warning_due =
        settings->warn_after > 0 && seconds >= settings->warn_after * (stall->warnings + 1);
    if (!timed_out && !warning_due) {
        return RONDO_OK;
    }
    struct text text = {0};
    describe_stall(comm, stall, awaited, now, &text);
    if (timed_out) {
        text_add(&text, " (RONDO_TIMEOUT)");
        return comm_fail(comm, RONDO_ERROR_TIMEOUT, text.string);
    }
    stall->warnings = 2 * stall->warnings + 1; /* ever more seldom */
    log_warn("%s", text.string);
    return RONDO_OK;
}

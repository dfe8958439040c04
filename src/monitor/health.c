#include "monitor/health.h"

#include "util/log.h"

#include <stdio.h>

rondo_status health_recall_error(const struct health *health) {
    const bool is_revoked = atomic_load(&health->is_revoked);
    status_remember(is_revoked ? REVOKED_TEXT : health->failure.text);
    return is_revoked ? RONDO_ERROR_USAGE : health->failure.status;
}

bool health_confirm_failure(struct health *health) {
    pthread_mutex_lock(&health->lock);
    const bool has_failed = health_has_failed(health);
    pthread_mutex_unlock(&health->lock);
    return has_failed;
}

static void print(const struct health *health, const char *error) {
    const bool has_name = health->name[0] != '\0';
    log_error("%s%s%son rank %d%s: %s", has_name ? "communicator " : "", health->name,
              has_name ? " " : "", health->rank, health->is_parent_rank ? OF_THE_PARENT : "",
              error);
}

static rondo_status record(struct health *health, rondo_status status, const char *text,
                           enum presence presence, bool is_news) {
    pthread_mutex_lock(&health->lock);
    if (!health_has_failed(health)) {
        health->failure.status = status;
        snprintf(health->failure.text, sizeof health->failure.text, "%s", text);
        /* Before the error shows, since the user may end the process as soon as it does. */
        if (is_news && !health->is_silent) {
            print(health, text);
        }
        if (!health->is_silent && status_names_culprit(status)) {
            cause_post(health->peers, text);
        }
        /* Likewise: once the call returns, a peer must not trust this rank's buffers. */
        if (health->peers) {
            peers_depart(health->peers, presence, &health->failure);
        }
        trace_failure(health->traced, text, presence == PRESENCE_FAILED);
        health->on_failure(health->owner);
        atomic_store(&health->status, status);
        if (health->peers) {
            doorbell_wake(&peers_own_entry(health->peers)->caller_doorbell);
        }
    }
    pthread_mutex_unlock(&health->lock);
    return health_status(health);
}

rondo_status health_fail(struct health *health, rondo_status status, const char *text) {
    return record(health, status, text, PRESENCE_FAILED, true);
}

rondo_status health_record(struct health *health, rondo_status status, const char *text) {
    const enum presence presence =
        status == RONDO_ERROR_ABORTED ? PRESENCE_ABORTED : PRESENCE_FAILED;
    return record(health, status, text, presence, false);
}

rondo_status health_fail_with_last_error(struct health *health, rondo_status status) {
    /* It was logged as a warning, which RONDO_LOG may have hidden. */
    return record(health, status, rondo_last_error(), PRESENCE_FAILED,
                  !log_reaches_stderr(LOG_WARN));
}

static rondo_status describe_absence(const struct health *health, int peer, const char *what,
                                     struct text *text) {
    const struct peer_table *peers = health->peers;
    const rondo_status status = peer_explain_absence(peers, peer, text);
    if (atomic_load(&peers->entries[peer].liveness.presence) != PRESENCE_FAILED &&
        !health->is_silent) {
        text_add(text, "; rank %d", peers->rank);
        peer_add_job_rank(peers, peers->rank, text);
        text_add(text, " needed it for %s", what);
    }
    return status;
}

rondo_status health_fail_for_absence(struct health *health, int peer, const char *what) {
    struct text text = {0};
    const rondo_status status = describe_absence(health, peer, what, &text);
    return health_fail(health, status, text.string);
}

void health_report(const struct health *health, const char *text) {
    print(health, text);
    cause_post(health->peers, text);
}

rondo_status health_explain_absence(const struct health *health, int peer, const char *what,
                                    bool is_news) {
    struct text text = {0};
    const rondo_status status = describe_absence(health, peer, what, &text);
    if (is_news) {
        health_report(health, text.string);
    }
    status_remember(text.string);
    return status;
}

void health_revoke(struct health *health) {
    record(health, RONDO_ERROR_USAGE, REVOKED_TEXT, PRESENCE_REVOKED, false);
    atomic_store(&health->is_revoked, true);
}

void health_attach(struct health *health, struct peer_table *peers) {
    pthread_mutex_lock(&health->lock);
    health->peers = peers;
    if (health_has_failed(health)) {
        peers_depart(peers, PRESENCE_ABORTED, NULL);
    }
    pthread_mutex_unlock(&health->lock);
}

void health_sign_out(struct health *health) {
    pthread_mutex_lock(&health->lock);
    if (health->peers) {
        peers_depart(health->peers, PRESENCE_LEFT, NULL);
    }
    pthread_mutex_unlock(&health->lock);
}

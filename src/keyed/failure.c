#include "keyed/coordinator.h"
#include "util/log.h"

#include <stdio.h>

void coordinator_record_failure(struct coordinator *coordinator, rondo_status status,
                                const char *text) {
    if (!atomic_load(&coordinator->has_failed)) {
        coordinator->failure.status = status;
        snprintf(coordinator->failure.text, sizeof coordinator->failure.text, "%s", text);
        /* The user knows of an abort, and the parent has shown its own error. */
        coordinator->is_failure_news =
            status != RONDO_ERROR_ABORTED && !comm_has_failed(coordinator->parent);
        atomic_store(&coordinator->has_failed, true);
    }
}

/* The worker has a thread for as long as the GPU's thread lives, so none needs to be started. */
void coordinator_fail(struct coordinator *coordinator, uint64_t generation, rondo_status status,
                      const char *text) {
    pthread_mutex_lock(&coordinator->lock);
    if (atomic_load(&coordinator->generation) == generation) {
        coordinator_record_failure(coordinator, status, text);
    }
    pthread_mutex_unlock(&coordinator->lock);
    doorbell_wake(&coordinator->doorbell);
}

rondo_status coordinator_recall(struct coordinator *coordinator, bool is_shown,
                                struct failure *failure) {
    pthread_mutex_lock(&coordinator->lock);
    failure->status = RONDO_OK;
    if (atomic_load(&coordinator->has_failed)) {
        *failure = coordinator->failure;
        if (is_shown && coordinator->is_failure_news) {
            coordinator->is_failure_news = false;
            log_error("keyed operations failed on rank %d: %s", coordinator->peers->rank,
                      failure->text);
        }
    }
    pthread_mutex_unlock(&coordinator->lock);
    return failure->status;
}

void coordinator_post_cause(const struct coordinator *coordinator, const struct failure *failure) {
    const struct peer_table *peers = coordinator->peers;
    if (failure->status == RONDO_ERROR_ABORTED || comm_has_failed(coordinator->parent)) {
        return;
    }
    struct text cause = {0};
    if (!status_names_culprit(failure->status)) {
        peer_name(peers, peers->rank, &cause);
        text_add(&cause, " failed: ");
    }
    text_add(&cause, "%s", failure->text);
    cause_post(peers, cause.string);
}

void coordinator_fail_submissions(struct coordinator *coordinator, struct submissions *list) {
    if (TAILQ_EMPTY(list)) {
        return;
    }
    bool has_requests = false;
    struct submission *submission;
    TAILQ_FOREACH(submission, list, in_list) {
        has_requests |= submission->owner != NULL;
    }
    struct failure failure;
    if (coordinator_recall(coordinator, has_requests, &failure) != RONDO_OK && has_requests) {
        coordinator_post_cause(coordinator, &failure);
    }
    while ((submission = submissions_pop(list))) {
        submission_fail(submission, failure.status, failure.text);
    }
}

/* These two read the flag before the generation: see coordinator_reset. */
bool worker_has_failed(const struct keyed_worker *worker) {
    return atomic_load(&worker->coordinator->has_failed) ||
           atomic_load(&worker->coordinator->generation) != worker->generation;
}

bool worker_was_aborted(const struct keyed_worker *worker) {
    return atomic_load(&worker->coordinator->was_aborted) ||
           atomic_load(&worker->coordinator->generation) != worker->generation;
}

void worker_pass_on_failure(const struct keyed_worker *worker, rondo_comm *inner) {
    pthread_mutex_lock(&worker->coordinator->lock);
    const struct failure failure = worker->coordinator->failure;
    pthread_mutex_unlock(&worker->coordinator->lock);
    /* Of an abort, peers would hear no more than that. */
    const bool is_abort = failure.status == RONDO_ERROR_ABORTED;
    comm_record_failure(inner, is_abort ? RONDO_ERROR_USAGE : failure.status, failure.text);
}

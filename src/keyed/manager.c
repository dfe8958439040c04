#include "keyed/manager.h"

#include "comm/health.h"
#include "keyed/session.h"
#include "util/backoff.h"
#include "util/log.h"
#include "util/system.h"

#include <stdio.h>
#include <stdlib.h>

static void *manager_main(void *argument) {
    struct manager *manager = argument;
    is_keyed_thread = true;
    /* Peers may be waiting in any generation, so none is skipped. */
    for (uint64_t generation = 0; !atomic_load(&manager->is_closing); generation++) {
        session_run(manager, generation);
    }
    struct queue unread = {0};
    pthread_mutex_lock(&manager->lock);
    queue_take_all(&unread, &manager->inbox);
    pthread_mutex_unlock(&manager->lock);
    manager_fail_submissions(manager, &unread);
    comm_release(manager->parent);
    return NULL;
}

static void record_failure(struct manager *manager, rondo_status status, const char *text) {
    if (!atomic_load(&manager->has_failed)) {
        manager->failure.status = status;
        snprintf(manager->failure.text, sizeof manager->failure.text, "%s", text);
        /* The user knows of an abort, and the parent has shown its own error. */
        manager->is_failure_news =
            status != RONDO_ERROR_ABORTED && atomic_load(&manager->parent->status) == RONDO_OK;
        atomic_store(&manager->has_failed, true);
    }
}

static void unlock_and_wake(struct manager *manager) {
    pthread_mutex_unlock(&manager->lock);
    doorbell_wake(&manager->doorbell);
}

static void start_thread(struct manager *manager) {
    if (manager->has_thread || atomic_load(&manager->is_closing)) {
        return;
    }
    comm_retain(manager->parent);
    const rondo_status status =
        thread_start(&manager->thread, "rondo-keyed", manager_main, manager);
    manager->has_thread = status == RONDO_OK;
    if (status != RONDO_OK) {
        record_failure(manager, status, rondo_last_error());
        comm_release(manager->parent);
    }
}

void manager_start(struct manager *manager) {
    pthread_mutex_lock(&manager->lock);
    start_thread(manager);
    pthread_mutex_unlock(&manager->lock);
}

bool manager_post(struct manager *manager, struct submission *submission) {
    pthread_mutex_lock(&manager->lock);
    start_thread(manager);
    const bool is_taken = !atomic_load(&manager->has_failed);
    const bool is_first = !manager->inbox.first;
    if (is_taken) {
        queue_push(&manager->inbox, submission);
        atomic_store_explicit(&manager->timeout, manager->parent->options.settings.timeout,
                              memory_order_relaxed);
    }
    if (is_taken && is_first) {
        atomic_store(&manager->has_mail, true);
    }
    pthread_mutex_unlock(&manager->lock);
    if (is_first) {
        doorbell_wake(&manager->doorbell);
    }
    return is_taken;
}

rondo_status manager_recall(struct manager *manager, bool is_shown, struct failure *failure) {
    pthread_mutex_lock(&manager->lock);
    failure->status = RONDO_OK;
    if (atomic_load(&manager->has_failed)) {
        *failure = manager->failure;
        if (is_shown && manager->is_failure_news) {
            manager->is_failure_news = false;
            log_error("keyed operations failed on rank %d: %s", manager->parent->rank,
                      failure->text);
        }
    }
    pthread_mutex_unlock(&manager->lock);
    return failure->status;
}

void manager_post_cause(const struct manager *manager, const struct failure *failure) {
    const rondo_comm *parent = manager->parent;
    if (failure->status == RONDO_ERROR_ABORTED || atomic_load(&parent->status) != RONDO_OK) {
        return;
    }
    struct text cause = {0};
    if (!status_names_culprit(failure->status)) {
        peer_name(&parent->peers, parent->rank, &cause);
        text_add(&cause, " failed: ");
    }
    text_add(&cause, "%s", failure->text);
    cause_post(&parent->peers, cause.string);
}

void manager_fail(struct manager *manager, uint64_t generation, rondo_status status,
                  const char *text) {
    pthread_mutex_lock(&manager->lock);
    if (atomic_load(&manager->generation) == generation) {
        record_failure(manager, status, text);
    }
    unlock_and_wake(manager);
}

void manager_fail_submissions(struct manager *manager, struct queue *queue) {
    bool has_requests = false;
    for (const struct submission *next = queue->first; next && !has_requests; next = next->next) {
        has_requests = next->owner != NULL;
    }
    if (queue->first) {
        struct failure failure;
        manager_recall(manager, has_requests, &failure);
        if (has_requests && failure.status != RONDO_OK) {
            manager_post_cause(manager, &failure);
        }
        submissions_fail(queue, failure.status, failure.text);
    }
}

static void abort_with(struct manager *manager, rondo_status status, const char *text) {
    pthread_mutex_lock(&manager->lock);
    record_failure(manager, status, text);
    atomic_store(&manager->was_aborted, true);
    unlock_and_wake(manager);
}

void manager_abort(struct manager *manager, const char *text) {
    abort_with(manager, RONDO_ERROR_ABORTED, text);
    manager_start(manager); /* to tell the others */
}

static void await_quiet(const struct manager *manager, uint64_t generation) {
    struct backoff backoff = backoff_start(NULL, 2 * MILLISECOND, true);
    while (
        atomic_load(&manager->generation) == generation &&
        (atomic_load(&manager->handle.pending) > 0 || atomic_load(&manager->may_use_gpu_buffers))) {
        backoff_pause(&backoff);
    }
}

void manager_reset(struct manager *manager, const char *text) {
    pthread_mutex_lock(&manager->handle.reset_lock);
    const uint64_t generation = atomic_load(&manager->generation);
    manager_abort(manager, text);
    await_quiet(manager, generation);

    pthread_mutex_lock(&manager->handle.lock);
    pthread_mutex_lock(&manager->lock);
    if (atomic_load(&manager->parent->status) == RONDO_OK) {
        /* In this order, so that the old session sees one of the two at all times. */
        atomic_store(&manager->generation, generation + 1);
        atomic_store(&manager->has_failed, false);
        atomic_store(&manager->was_aborted, false);
        cause_withdraw();
    }
    unlock_and_wake(manager);
    pthread_mutex_unlock(&manager->handle.lock);
    pthread_mutex_unlock(&manager->handle.reset_lock);
}

static bool is_busy(struct attachment *attachment) {
    const struct manager *manager = (struct manager *)attachment;
    return !is_keyed_thread && atomic_load(&manager->handle.pending) > 0;
}

/* The parent has an error, so taking the handle's lock outwaits the last submission to be let in.
 */
static void end_work(struct manager *manager) {
    pthread_mutex_lock(&manager->handle.lock);
    const rondo_status status = comm_status(manager->parent);
    abort_with(manager, status, rondo_last_error());
    pthread_mutex_unlock(&manager->handle.lock);
    if (!is_keyed_thread) {
        await_quiet(manager, atomic_load(&manager->generation));
    }
}

static void release_streams_if_failed(struct manager *manager) {
    const rondo_status status = comm_status(manager->parent);
    pthread_mutex_lock(&manager->lock);
    if (status != RONDO_OK) {
        record_failure(manager, status, rondo_last_error());
    }
    if (atomic_load(&manager->has_failed)) {
        atomic_store(&manager->was_aborted, true);
    }
    unlock_and_wake(manager);
}

static void close_manager(struct manager *manager) {
    handle_close(manager->handle.user_handle);
    if (atomic_load(&manager->handle.pending) > 0) {
        abort_with(manager, RONDO_ERROR_ABORTED, "the communicator was destroyed");
    }
    pthread_mutex_lock(&manager->lock);
    atomic_store(&manager->is_closing, true);
    const bool has_thread = manager->has_thread;
    unlock_and_wake(manager);
    if (has_thread && is_keyed_thread) {
        pthread_detach(manager->thread);
    } else if (has_thread) {
        pthread_join(manager->thread, NULL);
    }
}

static void hear(struct attachment *attachment, enum attachment_event event) {
    struct manager *manager = (struct manager *)attachment;
    if (event == ATTACHMENT_END_WORK) {
        end_work(manager);
    } else if (event == ATTACHMENT_RELEASE_STREAMS) {
        release_streams_if_failed(manager);
    } else if (event == ATTACHMENT_CLOSE) {
        close_manager(manager);
    } else {
        free(manager);
    }
}

rondo_status manager_of(rondo_comm *comm, struct manager **manager) {
    struct attachment *attached = atomic_load(&comm->attachment);
    if (attached) {
        *manager = (struct manager *)attached;
        return RONDO_OK;
    }
    struct manager *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("keyed operations");
    }
    made->attachment = (struct attachment){.is_busy = is_busy, .hear = hear};
    made->parent = comm;
    made->options = comm->options;
    pthread_mutex_init(&made->lock, NULL);
    const rondo_status status = handle_init(&made->handle);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    made->handle.fork_generation = comm->fork_generation;
    made->handle.manager = made;
    if (!atomic_compare_exchange_strong(&comm->attachment, &attached, &made->attachment)) {
        handle_close(made->handle.user_handle);
        free(made);
        made = (struct manager *)attached;
    }
    *manager = made;
    return RONDO_OK;
}

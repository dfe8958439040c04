#include "keyed/coordinator.h"

#include "config/settings.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#include <stdlib.h>

static void unlock_and_wake(struct coordinator *coordinator) {
    if (coordinator->has_begun) {
        worker_start(coordinator);
    }
    pthread_mutex_unlock(&coordinator->lock);
    doorbell_wake(&coordinator->doorbell);
}

void coordinator_start(struct coordinator *coordinator) {
    pthread_mutex_lock(&coordinator->lock);
    worker_start(coordinator);
    pthread_mutex_unlock(&coordinator->lock);
}

bool coordinator_post(struct coordinator *coordinator, struct submission *submission) {
    pthread_mutex_lock(&coordinator->lock);
    worker_start(coordinator);
    const bool is_taken = !atomic_load(&coordinator->has_failed);
    const bool is_first = is_taken && TAILQ_EMPTY(&coordinator->posted);
    if (is_taken) {
        submissions_push(&coordinator->posted, submission);
        coordinator->has_priorities |= submission->message->priority != 0;
        atomic_store_explicit(&coordinator->timeout, comm_settings(coordinator->parent)->timeout,
                              memory_order_relaxed);
    }
    if (is_first) {
        atomic_store(&coordinator->has_posted, true);
    }
    pthread_mutex_unlock(&coordinator->lock);
    if (is_first) {
        doorbell_wake(&coordinator->doorbell);
    }
    return is_taken;
}

static void abort_with(struct coordinator *coordinator, rondo_status status, const char *text) {
    pthread_mutex_lock(&coordinator->lock);
    coordinator_record_failure(coordinator, status, text);
    atomic_store(&coordinator->was_aborted, true);
    unlock_and_wake(coordinator);
}

void coordinator_abort(struct coordinator *coordinator, const char *text) {
    abort_with(coordinator, RONDO_ERROR_ABORTED, text);
    coordinator_start(coordinator); /* to tell the others */
}

static void await_quiet(const struct coordinator *coordinator, uint64_t generation) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    while (atomic_load(&coordinator->generation) == generation &&
           (atomic_load(&coordinator->handle.pending) > 0 ||
            atomic_load(&coordinator->may_use_gpu_buffers))) {
        backoff_pause(&backoff);
    }
}

void coordinator_reset(struct coordinator *coordinator, const char *text) {
    pthread_mutex_lock(&coordinator->handle.reset_lock);
    const uint64_t generation = atomic_load(&coordinator->generation);
    coordinator_abort(coordinator, text);
    await_quiet(coordinator, generation);

    pthread_mutex_lock(&coordinator->handle.lock);
    pthread_mutex_lock(&coordinator->lock);
    if (!comm_has_failed(coordinator->parent)) {
        /* In this order, so that the old worker sees one of the two at all times. */
        atomic_store(&coordinator->generation, generation + 1);
        atomic_store(&coordinator->has_failed, false);
        atomic_store(&coordinator->was_aborted, false);
        coordinator->handle.scope++; /* so that `after` finds no used-once key from before */
        cause_withdraw();
    }
    unlock_and_wake(coordinator);
    pthread_mutex_unlock(&coordinator->handle.lock);
    pthread_mutex_unlock(&coordinator->handle.reset_lock);
}

/* ---- Following the parent's life cycle ---- */

static bool is_busy(struct extension *extension) {
    const struct coordinator *coordinator = (struct coordinator *)extension;
    return !is_keyed_thread && atomic_load(&coordinator->handle.pending) > 0;
}

/* The parent has an error, so taking the handle's lock outwaits the last submission let in. */
static void end_work(struct coordinator *coordinator) {
    pthread_mutex_lock(&coordinator->handle.lock);
    const rondo_status status = comm_current_status(coordinator->parent);
    abort_with(coordinator, status, rondo_last_error());
    pthread_mutex_unlock(&coordinator->handle.lock);
    if (!is_keyed_thread) {
        await_quiet(coordinator, atomic_load(&coordinator->generation));
    }
}

static void release_streams_if_failed(struct coordinator *coordinator) {
    const rondo_status status = comm_current_status(coordinator->parent);
    if (status != RONDO_OK) {
        abort_with(coordinator, status, rondo_last_error());
        return;
    }
    pthread_mutex_lock(&coordinator->lock);
    if (atomic_load(&coordinator->has_failed)) {
        atomic_store(&coordinator->was_aborted, true);
    }
    unlock_and_wake(coordinator);
}

static void close_coordinator(struct coordinator *coordinator) {
    handle_close(coordinator->handle.user_handle);
    if (atomic_load(&coordinator->handle.pending) > 0) {
        abort_with(coordinator, RONDO_ERROR_ABORTED, "the communicator was destroyed");
    }
    worker_close(coordinator);
}

static void follow_parent(struct extension *extension, enum extension_event event) {
    struct coordinator *coordinator = (struct coordinator *)extension;
    if (event == EXTENSION_END_WORK) {
        end_work(coordinator);
    } else if (event == EXTENSION_RELEASE_STREAMS) {
        release_streams_if_failed(coordinator);
    } else if (event == EXTENSION_CLOSE) {
        close_coordinator(coordinator);
    } else {
        once_keys_release(coordinator->handle.once_keys);
        free(coordinator);
    }
}

rondo_status coordinator_of(rondo_comm *comm, struct coordinator **coordinator) {
    *coordinator = (struct coordinator *)comm_extension(comm);
    if (*coordinator) {
        return RONDO_OK;
    }
    struct coordinator *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("keyed operations");
    }
    const rondo_status status = handle_init(&made->handle);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    made->extension = (struct extension){is_busy, follow_parent};
    made->parent = comm;
    made->peers = comm_peers(comm);
    made->handle.coordinator = made;
    made->handle.fork_generation -= !comm_is_of_this_process(comm); /* so calls are refused */
    pthread_mutex_init(&made->lock, NULL);
    TAILQ_INIT(&made->posted);
    *coordinator = (struct coordinator *)comm_extend(comm, &made->extension);
    if (*coordinator != made) {
        handle_close(made->handle.user_handle);
        free(made);
    }
    return RONDO_OK;
}

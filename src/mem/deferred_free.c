#include "mem/deferred_free.h"

#include "gpu/device.h"
#include "util/system.h"
#include "util/timeouts.h"

/* Taken before `list_lock`. Freeing only ever tries it, so it never makes a reader queue. */
static pthread_rwlock_t quiet_lock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, work_marker) markers = TAILQ_HEAD_INITIALIZER(markers);
static TAILQ_HEAD(, remains) pending = TAILQ_HEAD_INITIALIZER(pending);
static bool has_thread;

bool work_marker_is_reached(const struct work_marker *marker) {
    const struct saved_context saved = context_enter(marker->context);
    const cu_result result = cuda.event_query(marker->event);
    context_leave(saved);
    return result != CU_ERROR_NOT_READY;
}

void deferred_free_watch(struct work_marker *marker) {
    pthread_mutex_lock(&list_lock);
    TAILQ_INSERT_HEAD(&markers, marker, in_all);
    pthread_mutex_unlock(&list_lock);
}

void deferred_free_unwatch(struct work_marker *marker) {
    pthread_mutex_lock(&list_lock);
    TAILQ_REMOVE(&markers, marker, in_all);
    pthread_mutex_unlock(&list_lock);
}

/* Under the list's lock. */
static bool all_markers_are_reached(void) {
    const struct work_marker *marker = TAILQ_FIRST(&markers);
    while (marker && work_marker_is_reached(marker)) {
        marker = TAILQ_NEXT(marker, in_all);
    }
    return !marker;
}

static struct remains *take_what_is_due(void) {
    struct remains *due = TAILQ_FIRST(&pending);
    while (due && atomic_load(&due->users) > 0) {
        due = TAILQ_NEXT(due, in_pending);
    }
    if (!due || !all_markers_are_reached()) {
        return NULL;
    }
    TAILQ_REMOVE(&pending, due, in_pending);
    return due;
}

static void free_what_is_due(void) {
    if (pthread_rwlock_trywrlock(&quiet_lock) != 0) {
        return;
    }
    for (;;) {
        pthread_mutex_lock(&list_lock);
        struct remains *due = take_what_is_due();
        pthread_mutex_unlock(&list_lock);
        if (!due) {
            break;
        }
        const struct saved_context saved = context_enter(due->context);
        due->release(due);
        context_leave(saved);
    }
    pthread_rwlock_unlock(&quiet_lock);
}

static void *deferred_free_main(void *unused) {
    for (bool goes_on = true; goes_on;) {
        clock_sleep(GPU_FREE_RETRY_AFTER);
        free_what_is_due();
        pthread_mutex_lock(&list_lock);
        goes_on = has_thread = !TAILQ_EMPTY(&pending);
        pthread_mutex_unlock(&list_lock);
    }
    return unused;
}

static void add(struct remains *remains) {
    pthread_mutex_lock(&list_lock);
    TAILQ_INSERT_TAIL(&pending, remains, in_pending);
    pthread_mutex_unlock(&list_lock);
}

/* If no thread can be had, the next call tries again. */
static void leave_the_rest_to_a_thread(void) {
    pthread_mutex_lock(&list_lock);
    pthread_t thread;
    if (!TAILQ_EMPTY(&pending) && !has_thread &&
        thread_start(&thread, "rondo-gpu-free", deferred_free_main, NULL) == RONDO_OK) {
        pthread_detach(thread);
        has_thread = true;
    }
    pthread_mutex_unlock(&list_lock);
}

void deferred_free_later(struct remains *remains) {
    add(remains);
    leave_the_rest_to_a_thread();
}

void deferred_free_when_safe(struct remains *remains) {
    add(remains);
    free_what_is_due();
    leave_the_rest_to_a_thread();
}

bool deferred_free_try_alone(void) {
    if (pthread_rwlock_trywrlock(&quiet_lock) != 0) {
        return false;
    }
    pthread_mutex_lock(&list_lock);
    const bool is_safe = all_markers_are_reached();
    pthread_mutex_unlock(&list_lock);
    if (!is_safe) {
        pthread_rwlock_unlock(&quiet_lock);
    }
    return is_safe;
}

void deferred_free_pause(void) {
    pthread_rwlock_rdlock(&quiet_lock);
}

void deferred_free_resume(void) {
    pthread_rwlock_unlock(&quiet_lock);
}

/*
 * Freeing or unmapping GPU memory blocks until every stream of the process drains, and meanwhile
 * holds up kernels that other threads launch. If a stream waits for a peer that needs such a
 * kernel, that is a deadlock. So these calls are made only while none of Rondo's work is enqueued.
 */
#pragma once

#include "gpu/driver.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

/* An event that is complete when a communicator's enqueued work is. */
struct work_marker {
    cu_context context;
    cu_event event;
    TAILQ_ENTRY(work_marker) in_all;
};

bool work_marker_is_reached(const struct work_marker *marker);
void deferred_free_watch(struct work_marker *marker);
void deferred_free_unwatch(struct work_marker *marker);

/*
 * Something to release. `release` runs in `context`, and frees the remains themselves. Those
 * without users are released in the order in which they came.
 */
struct remains {
    cu_context context;
    void (*release)(struct remains *remains);
    atomic_int users; /* captured graphs; it is kept while there are any */
    TAILQ_ENTRY(remains) in_pending;
};

/* Leaves them to a background thread. */
void deferred_free_later(struct remains *remains);

/* Releases them on this thread if that is safe now, else later. */
void deferred_free_when_safe(struct remains *remains);

/* Work is enqueued between these two. Any number of threads may do so at once. */
void deferred_free_pause(void);
void deferred_free_resume(void);

/* True if a free is safe now. Nothing is then enqueued until deferred_free_resume. */
bool deferred_free_try_alone(void);

/*
 * The tracer starts and stops tracing, for the whole process. It writes the files when a
 * communicator fails or is destroyed, when it is stopped, and at exit. Trouble with a file gives
 * one warning, and no error.
 */
#pragma once

#include "config/settings.h"
#include "trace/profiler/profiler.h"
#include "trace/ring.h"

#include <sys/queue.h>

/* A communicator, as the profiler sees it. It starts as zeros. */
struct traced_comm {
    uint16_t index; /* for its events */
    bool has_joined;
    bool is_on_device;
    int size;
    struct profiled_comm *profiled; /* NULL without a profiler plugin; leaving closes it */

    /*
     * Called often while tracing is on, and before each writing, from any thread. It records what
     * has happened out of the recorder's sight, and returns the wall clock of its rank 0 less this
     * host's.
     */
    int64_t (*refresh)(void *owner);

    /* These may be NULL. With `current_key`, an operation that has no key is left out. */
    bool (*is_remote)(void *owner, int peer);
    const char *(*current_key)(void *owner);

    void *owner;
    TAILQ_ENTRY(traced_comm) in_trace;
};

/* Starts tracing if the settings ask for it. Set the rest of `comm` first. `parent` may be NULL. */
void trace_join(struct traced_comm *comm, const struct ring_comm *description,
                const struct traced_comm *parent, const struct settings *settings);

/* Before joining. */
void trace_name_algorithm(int algorithm, const char *name);

/* Safe if it never joined. */
void trace_leave(struct traced_comm *comm);

/* Ends the communicator's open operations. With `write`, it waits a short while for the files. */
void trace_failure(const struct traced_comm *comm, const char *text, bool write);

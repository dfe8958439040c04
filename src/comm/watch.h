/* What a communicator's watcher looks out for, whether or not a call is under way. */
#ifndef RONDO_COMM_WATCH_H
#define RONDO_COMM_WATCH_H

#include "base/settings.h"

#include <stdint.h>

/* Only the watcher touches it. */
struct watch {

    uint64_t stream_progress;
    double hold_seconds; /* written before the set-up ends */
    int64_t release_at;
};

/* After an error streams are held, so that nothing consumes garbage before the user can react. */
double watch_hold_seconds(const struct settings *settings);

/* Fails the communicator if any ranks have disagreed. Any thread may call it. */
void watch_for_mismatch(rondo_comm *comm);

/* `owner` is a rondo_comm. */
void watch_tick(void *owner);

#endif

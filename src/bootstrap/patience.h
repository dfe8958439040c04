#ifndef RONDO_BOOTSTRAP_PATIENCE_H
#define RONDO_BOOTSTRAP_PATIENCE_H

#include "base/clock.h"
#include "rondo.h"

#include <stdatomic.h>
#include <stdbool.h>

/* What ends a wait for other ranks during start-up. */
struct patience {
    const _Atomic rondo_status *error; /* the communicator's, which an abort sets */
    int64_t warn_at;
    int64_t give_up_at;
};

#define PATIENCE_TICK (10 * MILLISECOND)

/* 0 seconds means never. */
static inline int64_t time_after_seconds(double seconds) {
    const double longest = 1e9;
    return seconds > 0 && seconds < longest ? clock_now() + (int64_t)(seconds * SECOND) : INT64_MAX;
}

static inline rondo_status patience_error(const struct patience *patience) {
    const rondo_status status = atomic_load(patience->error);
    return status == RONDO_IN_PROGRESS ? RONDO_OK : status;
}

#endif

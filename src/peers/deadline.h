#ifndef RONDO_PEERS_DEADLINE_H
#define RONDO_PEERS_DEADLINE_H

#include "rondo.h"
#include "util/clock.h"

#include <stdbool.h>

/* What ends a wait for other ranks while a communicator is being made. */
struct deadline {
    /* Gives an error if the wait has become pointless, as after an abort. */
    rondo_status (*check)(const void *context);
    const void *context;
    bool waits_for_failed_ranks; /* they may yet revoke the communicator, and then take part */
    int64_t warn_at;
    int64_t give_up_at;
};

#define DEADLINE_TICK (10 * MILLISECOND)

/* 0 seconds means never. */
static inline int64_t time_after_seconds(double seconds) {
    const double longest = 1e9;
    return seconds > 0 && seconds < longest ? clock_now() + (int64_t)(seconds * SECOND) : INT64_MAX;
}

static inline rondo_status deadline_error(const struct deadline *deadline) {
    return deadline->check(deadline->context);
}

#endif

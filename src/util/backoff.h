/* How a thread waits: it spins briefly, then yields unless that has proved costly, then sleeps. */
#pragma once

#include "util/doorbell.h"

#include <stdbool.h>
#include <stdint.h>

struct backoff {
    struct doorbell *doorbell; /* rung when there may be news; NULL if nobody would ring */
    int64_t longest_sleep;     /* between two looks */
    unsigned spins_left;
    bool armed;
    int64_t since; /* when spinning ended, or 0 */
    int64_t waited;
};

enum {
    BACKOFF_SPINS = 1024
};

/* With more ranks than cores, the rank that we wait for may need this very core. */
static inline struct backoff backoff_start(struct doorbell *doorbell, int64_t longest_sleep,
                                           bool crowded) {
    const struct backoff backoff = {.doorbell = doorbell,
                                    .longest_sleep = longest_sleep,
                                    .spins_left = crowded ? 0 : BACKOFF_SPINS};
    return backoff;
}

/* Spins once, unless spinning is over. */
static inline bool backoff_spin(struct backoff *backoff) {
    if (backoff->spins_left == 0) {
        return false;
    }
    backoff->spins_left--;
    cpu_relax();
    return true;
}

/* Call it after each look that found nothing. It keeps `waited` up to date. */
void backoff_pause(struct backoff *backoff);

static inline void backoff_end(struct backoff *backoff) {
    if (backoff->armed) {
        doorbell_disarm(backoff->doorbell);
        backoff->armed = false;
    }
}

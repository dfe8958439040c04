#include "base/backoff.h"

#include "base/clock.h"

#include <sched.h>

#define YIELD_FOR (500 * MICROSECOND)

void backoff_pause(struct backoff *backoff) {
    if (backoff_spin(backoff)) {
        return;
    }
    const int64_t now = clock_now();
    if (backoff->since == 0) {
        backoff->since = now;
    }
    backoff->waited = now - backoff->since;
    if (backoff->waited < YIELD_FOR) {
        sched_yield();
        return;
    }

    /* Sleeping for a part of the time waited so far bounds what a missed ring can cost. */
    int64_t limit = backoff->waited / 4;
    if (limit > backoff->longest_sleep) {
        limit = backoff->longest_sleep;
    }
    if (!backoff->bell) {
        clock_sleep(limit);
    } else if (backoff->armed && atomic_load(&backoff->bell->armed)) {
        bell_sleep(backoff->bell, limit);
    } else {
        bell_arm(backoff->bell); /* the caller looks once more before we sleep */
        backoff->armed = true;
    }
}

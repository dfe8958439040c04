#include "util/backoff.h"

#include "util/timeouts.h"

#include <sched.h>

/* Ranks that share a core rightly take turns, so time at work excuses a multiple of itself. */
enum {
    MOST_FAIR_TURNS = 16
};

/*
 * Beside threads that only compute, each yield loses a time slice, whereas a sleeper that is woken
 * runs at once. So a thread that keeps losing time to its yields sleeps instead, for a while.
 */
static _Thread_local struct {
    int64_t last_ended_at;
    int64_t time_lost;
    int64_t resume_at;
} yielding;

static void yield(int64_t before) {
    sched_yield();
    const int64_t after = clock_now();
    const int64_t worked = before - yielding.last_ended_at;
    const bool is_excused = worked > yielding.time_lost / MOST_FAIR_TURNS;
    yielding.time_lost = is_excused ? 0 : yielding.time_lost - worked * MOST_FAIR_TURNS;
    yielding.last_ended_at = after;
    if (after - before < COSTLY_YIELD) {
        return;
    }
    if (yielding.time_lost > MOST_TIME_LOST) {
        yielding.resume_at = after + ABSTAIN_FOR;
    }
    yielding.time_lost += after - before;
}

void backoff_pause(struct backoff *backoff) {
    if (backoff_spin(backoff)) {
        return;
    }
    const int64_t now = clock_now();
    if (backoff->since == 0) {
        backoff->since = now;
    }
    backoff->waited = now - backoff->since;
    if (backoff->waited < YIELD_FOR && (!backoff->doorbell || now >= yielding.resume_at)) {
        yield(now);
        return;
    }

    /* Sleeping for a part of the time waited so far bounds what a missed ring can cost. */
    int64_t limit = backoff->waited < YIELD_FOR ? SHORTEST_SLEEP : backoff->waited / 4;
    if (limit > backoff->longest_sleep) {
        limit = backoff->longest_sleep;
    }
    if (!backoff->doorbell) {
        clock_sleep(limit);
    } else if (backoff->armed && atomic_load(&backoff->doorbell->armed)) {
        doorbell_sleep(backoff->doorbell, limit);
    } else {
        doorbell_arm(backoff->doorbell); /* the caller looks once more before we sleep */
        backoff->armed = true;
    }
}

#include "rondo/bench/team.h"

#include "util/clock.h"

#include <math.h>
#include <sched.h>
#include <string.h>

enum {
    SPINS = 1 << 15
};

/* Longer than ranks differ by after the largest rewrite: a sleeper would delay the timed call. */
#define SLEEP_AFTER (200 * MILLISECOND)

static bool all_arrived(const struct team *team) {
    return atomic_load_explicit(&team->board->arrivals, memory_order_acquire) >=
           team->arrivals_so_far;
}

void team_barrier(struct team *team) {
    team->arrivals_so_far += (uint_fast64_t)team->size;
    atomic_fetch_add_explicit(&team->board->arrivals, 1, memory_order_acq_rel);
    for (int spin = 0; team->has_own_cpu && spin < SPINS; spin++) {
        if (all_arrived(team)) {
            return;
        }
    }
    const int64_t began = clock_now();
    while (!all_arrived(team)) {
        if (team->while_waiting) {
            team->while_waiting();
        }
        if (clock_now() - began < SLEEP_AFTER) {
            sched_yield();
        } else {
            clock_sleep(50 * MICROSECOND);
        }
    }
}

double team_summarize(struct team *team, double value, enum summary summary) {
    double *values = team->board->values;
    values[team->index] = value;
    team_barrier(team);
    double result = values[0];
    for (int i = 1; i < team->size && summary != SUMMARY_FIRST; i++) {
        if (summary == SUMMARY_MIN) {
            result = fmin(result, values[i]);
        } else if (summary == SUMMARY_MAX) {
            result = fmax(result, values[i]);
        } else {
            result += values[i];
        }
    }
    team_barrier(team);
    return summary == SUMMARY_MEAN ? result / team->size : result;
}

void team_share(struct team *team, void *message, size_t bytes) {
    if (team->index == 0) {
        memcpy(team->board->message, message, bytes);
    }
    team_barrier(team);
    memcpy(message, team->board->message, bytes);
    team_barrier(team);
}

#include "rondo/analyze/input/source.h"

#include "util/clock.h"
#include "util/util.h"

#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

/* For the eye: a short read shows nothing, and a long one does not flicker. */
#define FIRST_DELAY (500 * MILLISECOND)
#define PERIOD (100 * MILLISECOND)

/* The plain fields change only while no other thread runs. The atomic ones guard no data. */
static struct {
    const char *activity; /* or NULL, if nothing is to be shown */
    uint64_t total_bytes;
    atomic_uint_least64_t done_bytes;
    atomic_int_least64_t next_time;
    atomic_bool is_shown;
} bar;

void progress_bar_start(const char *activity, uint64_t total_bytes) {
    bar.activity = isatty(STDERR_FILENO) ? activity : NULL;
    bar.total_bytes = total_bytes;
    bar.done_bytes = 0;
    bar.next_time = clock_now() + FIRST_DELAY;
}

void progress_bar_add(uint64_t bytes) {
    if (!bar.activity) {
        return;
    }
    const uint64_t done = atomic_fetch_add(&bar.done_bytes, bytes) + bytes;
    const int64_t now = clock_now();
    int64_t due = bar.next_time;
    if (now < due || !atomic_compare_exchange_strong(&bar.next_time, &due, now + PERIOD)) {
        return;
    }
    bar.is_shown = true;
    /* A pipe has no size. */
    if (done > bar.total_bytes) {
        fprintf(stderr, "\r%s: %.1f MiB\033[K", bar.activity, (double)done / MIB);
    } else {
        fprintf(stderr, "\r%s: %.0f%% of %.1f MiB\033[K", bar.activity,
                100.0 * (double)done / (double)bar.total_bytes, (double)bar.total_bytes / MIB);
    }
}

void progress_bar_stop(void) {
    if (atomic_exchange(&bar.is_shown, false)) {
        fputs("\r\033[K", stderr);
    }
    bar.activity = NULL;
}

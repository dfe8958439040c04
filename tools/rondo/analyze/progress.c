#include "rondo/analyze/progress.h"

#include "util/clock.h"
#include "util/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#define FIRST_DELAY (500 * MILLISECOND)
#define PERIOD (100 * MILLISECOND)

/* The plain fields change only while no other thread runs. The atomic ones guard no data. */
static struct {
    const char *activity; /* or NULL, if nothing is to be shown */
    uint64_t total_bytes;
    atomic_uint_least64_t done_bytes;
    atomic_int_least64_t next_time;
    atomic_bool is_shown;
} progress;

void progress_start(const char *activity, uint64_t total_bytes) {
    progress.activity = isatty(STDERR_FILENO) ? activity : NULL;
    progress.total_bytes = total_bytes;
    progress.done_bytes = 0;
    progress.next_time = clock_now() + FIRST_DELAY;
}

void progress_add(uint64_t bytes) {
    if (!progress.activity) {
        return;
    }
    const uint64_t done = atomic_fetch_add(&progress.done_bytes, bytes) + bytes;
    const int64_t now = clock_now();
    int64_t due = progress.next_time;
    if (now < due || !atomic_compare_exchange_strong(&progress.next_time, &due, now + PERIOD)) {
        return;
    }
    progress.is_shown = true;
    /* A pipe has no size. */
    if (done > progress.total_bytes) {
        fprintf(stderr, "\r%s: %.1f MiB\033[K", progress.activity, (double)done / MIB);
    } else {
        fprintf(stderr, "\r%s: %.0f%% of %.1f MiB\033[K", progress.activity,
                100.0 * (double)done / (double)progress.total_bytes,
                (double)progress.total_bytes / MIB);
    }
}

void progress_stop(void) {
    if (atomic_exchange(&progress.is_shown, false)) {
        fputs("\r\033[K", stderr);
    }
    progress.activity = NULL;
}

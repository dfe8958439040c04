/* A thread reads the real clock now and then, and counts the CPU's ticks in between. */
#include "trace/clock.h"

#include "util/clock.h"
#include "util/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum {
    TICKS_BETWEEN_READINGS = 1 << 17,
    SLOWEST_READING = 1 << 10, /* in ticks; a slower one was interrupted */
    CALIBRATION_ATTEMPTS = 100,
    SCALE_BITS = 32
};

struct reading {
    uint64_t ticks; /* 0 if they do not go with the time */
    int64_t time;
};

/* Nanoseconds a tick, shifted left by SCALE_BITS. 0 if the ticks cannot be trusted. */
static _Atomic uint64_t scale;

static _Thread_local struct {
    struct reading reading;
    int64_t latest;
} own;

static inline uint64_t ticks_now(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
}

static struct reading take_reading(void) {
    const uint64_t before = ticks_now();
    const int64_t time = clock_now();
    const uint64_t took = ticks_now() - before;
    return (struct reading){.ticks = took < SLOWEST_READING ? before + took / 2 : 0, .time = time};
}

/* The kernel has checked that they are steady, and the same on all cores. */
static bool kernel_counts_ticks(void) {
    char source[16] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    if (!file) {
        return false;
    }
    const bool is_read = fgets(source, sizeof source, file) != NULL;
    fclose(file);
    return is_read && strcmp(source, "tsc\n") == 0;
}

static struct reading take_good_reading(void) {
    struct reading reading = {0};
    for (int i = 0; i < CALIBRATION_ATTEMPTS && reading.ticks == 0; i++) {
        reading = take_reading();
    }
    return reading;
}

void trace_calibrate_clock(void) {
    if (atomic_load(&scale) != 0 || !kernel_counts_ticks()) {
        return;
    }
    const struct reading first = take_good_reading();
    clock_sleep(MILLISECOND);
    const struct reading last = take_good_reading();
    const uint64_t elapsed = (uint64_t)(last.time - first.time);
    if (first.ticks != 0 && last.ticks > first.ticks && elapsed >= MILLISECOND &&
        elapsed < SECOND) {
        atomic_store(&scale, (elapsed << SCALE_BITS) / (last.ticks - first.ticks));
    }
}

int64_t trace_now(void) {
    const uint64_t per_tick = atomic_load_explicit(&scale, memory_order_relaxed);
    if (per_tick == 0) {
        return clock_now();
    }
    uint64_t ticks = ticks_now() - own.reading.ticks;
    if (UNLIKELY(ticks >= TICKS_BETWEEN_READINGS)) {
        own.reading = take_reading();
        ticks = 0;
    }
    const int64_t now = own.reading.time + (int64_t)(ticks * per_tick >> SCALE_BITS);
    own.latest = now > own.latest ? now : own.latest + 1;
    return own.latest;
}

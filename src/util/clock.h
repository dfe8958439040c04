#pragma once

#include <stdint.h>
#include <time.h>

/* Times are nanoseconds of the monotonic clock. */
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t min_time(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max_time(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* Nanoseconds since 1970. */
static inline int64_t clock_wall_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* Add it to a time to get the wall clock's, which time namespaces do not shift. */
static inline int64_t clock_wall_offset(void) {
    int64_t offset = 0;
    int64_t least_doubt = INT64_MAX;
    for (int attempt = 0; attempt < 3; attempt++) {
        const int64_t before = clock_now();
        const int64_t wall = clock_wall_time();
        const int64_t doubt = clock_now() - before;
        if (doubt < least_doubt) {
            least_doubt = doubt;
            offset = wall - (before + doubt / 2);
        }
    }
    return offset;
}

static inline struct timespec clock_timespec(int64_t time) {
    const struct timespec converted = {.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
    return converted;
}

/* May return early on a signal. */
static inline void clock_sleep(int64_t duration) {
    const struct timespec converted = clock_timespec(duration);
    nanosleep(&converted, NULL);
}

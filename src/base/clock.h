#ifndef RONDO_BASE_CLOCK_H
#define RONDO_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

/* Times are nanoseconds of the monotonic clock. */
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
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

#endif

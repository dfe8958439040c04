/* Times in nanoseconds, and sets of them. */
#ifndef RONDO_ANALYZE_INTERVALS_H
#define RONDO_ANALYZE_INTERVALS_H

#include "rondo/analyze/containers.h"
#include "util/clock.h"

#include <stdbool.h>
#include <stdint.h>

/* What a trace may hold: so much that any two times can be subtracted. */
#define LATEST_TIME INT64_C(4000000000000000000)
#define LONGEST_DURATION INT64_C(100000000000000000)

struct interval {
    int64_t start;
    int64_t end;
};

/* The start for a hull. */
#define NO_INTERVAL ((struct interval){INT64_MAX, INT64_MIN})

NAMED_ARRAY(intervals, struct interval);

NAMED_ARRAY(times, int64_t);

/* Saturates, since nothing bounds a sum of many. The result can be negated. */
static inline int64_t add_times(int64_t a, int64_t b) {
    int64_t sum = 0;
    if (__builtin_add_overflow(a, b, &sum)) {
        return a < 0 ? -INT64_MAX : INT64_MAX;
    }
    return max_time(sum, -INT64_MAX);
}

static inline int64_t length_of(struct interval interval) {
    return interval.end > interval.start ? add_times(interval.end, -interval.start) : 0;
}

static inline struct interval hull(struct interval a, struct interval b) {
    return (struct interval){min_time(a.start, b.start), max_time(a.end, b.end)};
}

/* Makes the list sorted and disjoint, and returns the length that it covers. */
int64_t intervals_merge(struct intervals *intervals);

/* Adds to `common` what the merged list shares with `window`. */
void intervals_clip(const struct intervals *merged, struct interval window,
                    struct intervals *common);

/* Reorders the list, which must not be empty. */
int64_t times_median(struct times *times);

#endif

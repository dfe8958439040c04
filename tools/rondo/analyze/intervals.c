#include "rondo/analyze/model.h"

static int by_start(const void *left, const void *right) {
    ORDER_BY(((const struct interval *)left)->start, ((const struct interval *)right)->start);
    return 0;
}

int64_t intervals_merge(struct intervals *intervals) {
    ARRAY_SORT(intervals, by_start);
    size_t kept = 0;
    FOR_EACH(interval, intervals) {
        if (kept > 0 && interval->start <= intervals->items[kept - 1].end) {
            intervals->items[kept - 1] = hull(intervals->items[kept - 1], *interval);
        } else {
            intervals->items[kept++] = *interval;
        }
    }
    intervals->count = kept;
    int64_t length = 0;
    FOR_EACH(interval, intervals) {
        length = add_times(length, length_of(*interval));
    }
    return length;
}

void intervals_clip(const struct intervals *merged, struct interval window,
                    struct intervals *common) {
    size_t first = 0;
    for (size_t limit = merged->count; first < limit;) {
        const size_t middle = first + (limit - first) / 2;
        if (merged->items[middle].end <= window.start) {
            first = middle + 1;
        } else {
            limit = middle;
        }
    }
    for (size_t i = first; i < merged->count && merged->items[i].start < window.end; i++) {
        ARRAY_ADD(common, (struct interval){max_time(merged->items[i].start, window.start),
                                            min_time(merged->items[i].end, window.end)});
    }
}

int64_t intervals_overlap(const struct intervals *one, const struct intervals *other) {
    struct intervals both = {0};
    FOR_EACH(interval, one) {
        intervals_clip(other, *interval, &both);
    }
    const int64_t length = intervals_merge(&both);
    ARRAY_FREE(&both);
    return length;
}

static int by_value(const void *left, const void *right) {
    ORDER_BY(*(const int64_t *)left, *(const int64_t *)right);
    return 0;
}

int64_t times_median(struct times *times) {
    ARRAY_SORT(times, by_value);
    const struct interval middle = {times->items[(times->count - 1) / 2],
                                    times->items[times->count / 2]};
    return middle.start + length_of(middle) / 2;
}

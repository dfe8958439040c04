#include "rondo/analyze/model.h"

static int by_start(const void *left, const void *right) {
    ORDER_BY(((const struct interval *)left)->start, ((const struct interval *)right)->start);
    return 0;
}

static bool is_sorted(const struct intervals *intervals) {
    for (size_t i = 1; i < intervals->count; i++) {
        if (intervals->items[i].start < intervals->items[i - 1].start) {
            return false;
        }
    }
    return true;
}

int64_t intervals_merge(struct intervals *intervals) {
    if (!is_sorted(intervals)) {
        ARRAY_SORT(intervals, by_start);
    }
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

void intervals_unite(struct intervals *merged, const struct intervals *sorted) {
    ARRAY_RESERVE(merged, sorted->count);
    struct interval *items = merged->items;
    size_t own = merged->count;
    merged->count += sorted->count;
    for (size_t other = sorted->count; other > 0;) {
        const size_t place = own + other - 1;
        const bool is_own_later = own > 0 && items[own - 1].start > sorted->items[other - 1].start;
        items[place] = is_own_later ? items[--own] : sorted->items[--other];
    }
    intervals_merge(merged);
}

size_t intervals_search(const struct intervals *merged, int64_t time) {
    size_t first = 0;
    for (size_t limit = merged->count; first < limit;) {
        const size_t middle = first + (limit - first) / 2;
        if (merged->items[middle].end <= time) {
            first = middle + 1;
        } else {
            limit = middle;
        }
    }
    return first;
}

size_t intervals_seek(const struct intervals *merged, int64_t time, size_t *cursor) {
    enum {
        MOST_STEPS = 4
    };
    if (*cursor <= merged->count && (*cursor == 0 || merged->items[*cursor - 1].end <= time)) {
        for (int step = 0; step < MOST_STEPS; step++, ++*cursor) {
            if (*cursor == merged->count || merged->items[*cursor].end > time) {
                return *cursor;
            }
        }
    }
    *cursor = intervals_search(merged, time);
    return *cursor;
}

void intervals_clip(const struct intervals *merged, struct interval window,
                    struct intervals *common) {
    for (size_t i = intervals_search(merged, window.start);
         i < merged->count && merged->items[i].start < window.end; i++) {
        ARRAY_ADD(common, intersection(merged->items[i], window));
    }
}

int64_t intervals_within(const struct intervals *merged, struct interval window, size_t *cursor) {
    int64_t length = 0;
    for (size_t i = intervals_seek(merged, window.start, cursor);
         i < merged->count && merged->items[i].start < window.end; i++) {
        length = add_times(length, length_of(intersection(merged->items[i], window)));
    }
    return length;
}

int64_t intervals_overlap(const struct intervals *one, const struct intervals *other) {
    int64_t length = 0;
    size_t cursor = 0;
    FOR_EACH(interval, one) {
        length = add_times(length, intervals_within(other, *interval, &cursor));
    }
    return length;
}

int64_t intervals_subtract(struct intervals *merged, const struct intervals *removed) {
    struct intervals left = {0};
    size_t cursor = 0;
    FOR_EACH(interval, merged) {
        struct interval rest = *interval;
        for (size_t i = intervals_seek(removed, rest.start, &cursor);
             i < removed->count && removed->items[i].start < rest.end; i++) {
            if (rest.start < removed->items[i].start) {
                ARRAY_ADD(&left, (struct interval){rest.start, removed->items[i].start});
            }
            rest.start = removed->items[i].end;
        }
        if (rest.start < rest.end) {
            ARRAY_ADD(&left, rest);
        }
    }
    free(merged->items);
    *merged = left;
    return intervals_merge(merged);
}

static int by_value(const void *left, const void *right) {
    ORDER_BY(*(const int64_t *)left, *(const int64_t *)right);
    return 0;
}

void times_sort(struct times *times) {
    ARRAY_SORT(times, by_value);
}

int64_t times_median(struct times *times) {
    times_sort(times);
    const struct interval middle = {times->items[(times->count - 1) / 2],
                                    times->items[times->count / 2]};
    return middle.start + length_of(middle) / 2;
}

int64_t times_lower_median(struct times *times) {
    times_sort(times);
    return times->items[(times->count - 1) / 2];
}

int64_t time_of(double nanoseconds) {
    const double limit = 0x1p63;
    return nanoseconds >= limit   ? INT64_MAX
           : nanoseconds > -limit ? (int64_t)nanoseconds
                                  : -INT64_MAX;
}

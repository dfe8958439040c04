/*
 * The order in which a loop visits a long buffer: by short runs, from its two halves in turn. The
 * CPU's prefetcher starts afresh on every page, and two streams that cross pages at different times
 * keep more lines on their way from another core than one does.
 */
#ifndef RONDO_REDUCE_WALK_H
#define RONDO_REDUCE_WALK_H

#include "reduce/vector.h"

enum {
    RUN_BYTES = 512, /* shorter runs would break up streaming stores */
    PREFETCHER_PAGE = 4096
};

/* Positions count elements. */
struct stretch {
    size_t first;
    size_t end;
};

struct walk {
    struct stretch next;
    struct stretch other;
    size_t run_length;
};

static ALWAYS_INLINE struct walk walk_start(size_t first, size_t end, size_t element_bytes) {
    const size_t half = (end - first) * element_bytes / 2;
    size_t middle = end;
    if (half >= 2 * (size_t)PREFETCHER_PAGE) {
        middle = first + (round_down(half, PREFETCHER_PAGE) + PREFETCHER_PAGE / 2) / element_bytes;
    }
    return (struct walk){{first, middle}, {middle, end}, RUN_BYTES / element_bytes};
}

/* The run is empty once all is done. */
static ALWAYS_INLINE struct stretch walk_on(struct walk *walk) {
    const struct stretch rest = walk->next;
    if (walk->other.first == walk->other.end) {
        walk->next.first = rest.end;
        return rest;
    }
    const struct stretch run = {rest.first, min_size(rest.first + walk->run_length, rest.end)};
    walk->next = walk->other;
    walk->other = (struct stretch){run.end, rest.end};
    return run;
}

#define FOR_EACH_RUN(run, walk)                                                                    \
    for (struct stretch run = walk_on(&(walk)); (run).first < (run).end; (run) = walk_on(&(walk)))

#endif

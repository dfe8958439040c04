/* Moving bytes: the order in which to visit a long buffer, and copying. */
#pragma once

#include "reduce/vector.h"

/*
 * The order in which a loop visits a long buffer: by short runs, from its two halves in turn. The
 * CPU's prefetcher starts afresh on every page, and two streams that cross pages at different times
 * keep more lines on their way from another core than one does.
 */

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

/*
 * Copying to several destinations, of which some may be streaming. Past a few KiB, libc's memcpy
 * may use `rep movsb`, which on AMD is several times slower for lines that another core holds.
 */

enum {
    SMALLEST_LONG_COPY = 2048,
    COPY_VECTORS = 4,
    COPY_STRIDE = COPY_VECTORS * VECTOR_BYTES
};

/* Two moves that may overlap cover any size from `width` to twice that. */
static ALWAYS_INLINE void copy_ends(char *to, const char *from, size_t bytes, size_t width) {
    memcpy(to, from, width);
    memcpy(to + bytes - width, from + bytes - width, width);
}

static ALWAYS_INLINE void copy_short(char *to, const char *from, size_t bytes) {
    if (bytes >= VECTOR_BYTES) {
        const size_t last = bytes - VECTOR_BYTES;
        for (size_t offset = 0; offset < last; offset += VECTOR_BYTES) {
            store(to + offset, load(from + offset));
        }
        store(to + last, load(from + last));
    } else if (bytes >= 32) {
        copy_ends(to, from, bytes, 32);
    } else if (bytes >= 16) {
        copy_ends(to, from, bytes, 16);
    } else if (bytes >= 8) {
        copy_ends(to, from, bytes, 8);
    } else if (bytes >= 4) {
        copy_ends(to, from, bytes, 4);
    } else if (bytes >= 2) {
        copy_ends(to, from, bytes, 2);
    } else if (bytes == 1) {
        *to = *from;
    }
}

/* A destination whose first `head` bytes lie before the line at which streaming can start. */
struct aligned_copy {
    char *to;
    const char *from;
    size_t head;
    bool streaming;
};

static ALWAYS_INLINE struct aligned_copy align_copy(const char *source,
                                                    const struct reduce_destination *destination) {
    const size_t head = bytes_before_streaming(destination, 1);
    return (struct aligned_copy){destination->data, source, head, destination->streaming};
}

static ALWAYS_INLINE void copy_run(struct aligned_copy copy, struct stretch run) {
    for (size_t offset = copy.head + run.first; offset < copy.head + run.end;
         offset += COPY_STRIDE) {
        vector values[COPY_VECTORS];
        UNROLLED for (size_t i = 0; i < COPY_VECTORS; i++) {
            values[i] = load(copy.from + offset + i * VECTOR_BYTES);
        }
        store_all(copy.to + offset, values, COPY_VECTORS, copy.streaming);
    }
}

/* All that follows `done` bytes of runs, and the head. Whole lines are still streamed. */
static ALWAYS_INLINE void copy_edges(struct aligned_copy copy, size_t done, size_t bytes) {
    size_t tail = copy.head + done;
    for (; copy.streaming && tail + CACHE_LINE <= bytes; tail += CACHE_LINE) {
        UNROLLED for (size_t offset = tail; offset < tail + CACHE_LINE; offset += VECTOR_BYTES) {
            stream(copy.to + offset, load(copy.from + offset));
        }
    }
    copy_short(copy.to, copy.from, copy.head);
    copy_short(copy.to + tail, copy.from + tail, bytes - tail);
}

/* Serves one or two destinations with one pass over the source. */
static NEVER_INLINE void copy_long(const char *source,
                                   const struct reduce_destination *destinations, bool has_two,
                                   size_t bytes) {
    const struct aligned_copy one = align_copy(source, &destinations[0]);
    const struct aligned_copy two = align_copy(source, &destinations[has_two]);
    const size_t in_runs = round_down(bytes - max_size(one.head, two.head), COPY_STRIDE);
    prefetch_ragged_ends(destinations, 1 + has_two, bytes);
    struct walk walk = walk_start(0, in_runs, 1);
    FOR_EACH_RUN(run, walk) {
        copy_run(one, run);
        if (has_two) {
            copy_run(two, run);
        }
    }
    copy_edges(one, in_runs, bytes);
    if (has_two) {
        copy_edges(two, in_runs, bytes);
    }
}

static void copy_bytes(const void *source, const struct reduce_destination *destinations,
                       int destination_count, size_t bytes) {
    if (bytes < SMALLEST_LONG_COPY) {
        for (int i = 0; i < destination_count; i++) {
            copy_short(destinations[i].data, source, bytes);
        }
        return;
    }
    for (int i = 0; i < destination_count; i += 2) {
        copy_long(source, &destinations[i], i + 1 < destination_count, bytes);
    }
}

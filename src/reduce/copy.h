/*
 * Copying to several destinations, of which some may be streaming. Past a few KiB, libc's memcpy
 * may use `rep movsb`, which on AMD is several times slower for lines that another core holds.
 */
#ifndef RONDO_REDUCE_COPY_H
#define RONDO_REDUCE_COPY_H

#include "reduce/vector.h"

enum {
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

static ALWAYS_INLINE void copy_edge(const char *source,
                                    const struct reduce_destination *destinations,
                                    int destination_count, size_t first, size_t end) {
    for (int i = 0; i < destination_count && first < end; i++) {
        copy_short((char *)destinations[i].data + first, source + first, end - first);
    }
}

/* Serves one or two destinations with one pass over the source. */
static void copy_strides(const char *source, const struct reduce_destination *destinations,
                         bool has_two, size_t first, size_t end) {
    char *one = destinations[0].data;
    char *two = destinations[has_two].data;
    const bool streams_one = destinations[0].streaming && can_stream(one + first);
    const bool streams_two = destinations[has_two].streaming && can_stream(two + first);
    for (size_t offset = first; offset < end; offset += COPY_STRIDE) {
        vector values[COPY_VECTORS];
        UNROLLED for (size_t i = 0; i < COPY_VECTORS; i++) {
            values[i] = load(source + offset + i * VECTOR_BYTES);
        }
        store_all(one + offset, values, COPY_VECTORS, streams_one);
        if (has_two) {
            store_all(two + offset, values, COPY_VECTORS, streams_two);
        }
    }
}

static NEVER_INLINE void copy_long(const char *source,
                                   const struct reduce_destination *destinations,
                                   int destination_count, size_t bytes) {
    for (int i = 0; i < destination_count; i += 2) {
        const struct reduce_destination *pair = &destinations[i];
        const int pair_count = i + 1 < destination_count ? 2 : 1;
        const size_t head = bytes_before_streaming(pair, pair_count);
        const size_t tail = head + round_down(bytes - head, COPY_STRIDE);
        copy_edge(source, pair, pair_count, 0, head);
        copy_strides(source, pair, pair_count == 2, head, tail);
        copy_edge(source, pair, pair_count, tail, bytes);
    }
}

static void copy_bytes(const void *source, const struct reduce_destination *destinations,
                       int destination_count, size_t bytes) {
    if (bytes <= COPY_STRIDE) {
        copy_edge(source, destinations, destination_count, 0, bytes);
    } else {
        copy_long(source, destinations, destination_count, bytes);
    }
}

#endif

/*
 * Spans on one thread of a Chrome trace must nest. Those that run side by side, or on no thread,
 * are laid out on tracks: made-up threads, each with as many rows as it takes.
 */
#ifndef RONDO_TRACE_TRACKS_H
#define RONDO_TRACE_TRACKS_H

#include <stdbool.h>
#include <stdint.h>

struct row {
    uint64_t track;
    int number; /* within the track, from 0 */
    int thread_id;
    bool is_new; /* the caller names it, and clears this */
    int64_t busy_until;

    /* In a track's first row only */
    int row_count;
    int latest_tried;
};

/* It starts as zeros. */
struct tracks {
    void *rows; /* a search tree */
    int row_count;
};

/* Books a row of the track that is free from `start` on. NULL without memory. */
struct row *tracks_book(struct tracks *tracks, uint64_t track, int64_t start, int64_t end);

void tracks_free(struct tracks *tracks);

#endif

#include "trace/tracks.h"

#include <search.h>
#include <stdlib.h>

enum {
    ROWS_TO_TRY = 8,
    FIRST_THREAD_ID = 10000000 /* above any that Linux gives */
};

static int compare_rows(const void *left, const void *right) {
    const struct row *a = left;
    const struct row *b = right;
    if (a->track != b->track) {
        return a->track < b->track ? -1 : 1;
    }
    return a->number - b->number;
}

static struct row *find_or_add(struct tracks *tracks, uint64_t track, int number) {
    const struct row fresh = {.track = track,
                              .number = number,
                              .thread_id = FIRST_THREAD_ID + tracks->row_count,
                              .is_new = true,
                              .busy_until = INT64_MIN};
    struct row *const *found = tfind(&fresh, &tracks->rows, compare_rows);
    if (found) {
        return *found;
    }
    struct row *row = malloc(sizeof *row);
    if (!row) {
        return NULL;
    }
    *row = fresh;
    if (!tsearch(row, &tracks->rows, compare_rows)) {
        free(row);
        return NULL;
    }
    tracks->row_count++;
    return row;
}

/* Thousands of keys can be pending, so it tries the first rows and then those next in turn. */
static struct row *find_free_row(struct tracks *tracks, struct row *first, int64_t start) {
    for (int attempt = 0; attempt < first->row_count && attempt < 2 * ROWS_TO_TRY; attempt++) {
        const bool is_in_turn = attempt >= ROWS_TO_TRY && first->row_count > 2 * ROWS_TO_TRY;
        const int number = is_in_turn ? ++first->latest_tried % first->row_count : attempt;
        struct row *row = find_or_add(tracks, first->track, number);
        if (!row || row->busy_until <= start) {
            return row;
        }
    }
    return find_or_add(tracks, first->track, first->row_count++);
}

struct row *tracks_book(struct tracks *tracks, uint64_t track, int64_t start, int64_t end) {
    struct row *first = find_or_add(tracks, track, 0);
    struct row *row = first ? find_free_row(tracks, first, start) : NULL;
    if (row) {
        row->busy_until = end;
    }
    return row;
}

void tracks_free(struct tracks *tracks) {
    tdestroy(tracks->rows, free);
    *tracks = (struct tracks){0};
}

/* Prints a ring as a Chrome trace. docs/reference/traces.md describes the format. */
#ifndef RONDO_TRACE_CHROME_H
#define RONDO_TRACE_CHROME_H

#include "trace/ring.h"
#include "util/hash_table.h"

#include <stdio.h>

/* `ring` is a private copy, and `owner` one of its ranks. A failure sets errno. */
bool chrome_print(FILE *file, size_t most_bytes, const struct ring *ring, int owner,
                  bool is_complete);

/* ---- What chrome.c shares with chrome_events.c ---- */

struct printer {
    FILE *file;
    const struct ring *ring;
    int rank;
    int64_t shift;          /* from the ring's times to the file's */
    struct hash_table rows; /* of the tracks; the printer frees them */
    bool is_named[RING_THREADS];
};

/*
 * Each starts with a comma. The event has been checked, and has an end; `is_unfinished` says that
 * it was given one. False without memory.
 */
bool print_event(struct printer *printer, const struct event *event, const char *text,
                 bool is_unfinished);

#endif

/* The state of printing one rank's trace, shared by chrome.c and chrome_events.c. */
#ifndef RONDO_TRACE_PRINTER_H
#define RONDO_TRACE_PRINTER_H

#include "trace/ring.h"
#include "trace/tracks.h"

#include <stdio.h>

struct printer {
    FILE *file;
    const struct ring *ring;
    int rank;
    int64_t shift; /* from the ring's times to the file's */
    struct tracks tracks;
    bool is_named[RING_THREADS];
};

/*
 * Each starts with a comma. The event has been checked, and has an end; `is_unfinished` says that
 * it was given one. False without memory.
 */
bool print_event(struct printer *printer, const struct event *event, const char *text,
                 bool is_unfinished);

#endif

/* Prints a ring as a Chrome trace. docs/profiler.md describes the format. */
#ifndef RONDO_TRACE_CHROME_H
#define RONDO_TRACE_CHROME_H

#include "trace/ring.h"

#include <stdio.h>

/* `ring` is a private copy, and `owner` one of its ranks. A failure sets errno. */
bool chrome_print(FILE *file, size_t most_bytes, const struct ring *ring, int owner,
                  bool is_complete);

#endif

/* A line on stderr that follows a long read, if stderr is a terminal. One runs at a time. */
#ifndef RONDO_ANALYZE_PROGRESS_H
#define RONDO_ANALYZE_PROGRESS_H

#include <stdint.h>

void progress_start(const char *activity, uint64_t total_bytes);

/* From any thread. */
void progress_add(uint64_t bytes);

/* Erases the line. */
void progress_stop(void);

#endif

/* How a rank of the benchmark fails: its process ends, and the launcher ends the others. */
#ifndef RONDO_BENCH_FATAL_H
#define RONDO_BENCH_FATAL_H

#include <stddef.h>

/* Sets the rank that this thread's messages name. */
void fatal_set_rank(int rank);

_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Ends the process unless this is called again within `seconds`. With 0 there is no limit. */
void fatal_after(int seconds);

/* calloc that does not return a failure. */
void *allocate_or_die(size_t count, size_t bytes);

#endif

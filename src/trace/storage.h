/*
 * The memory under the recorder's ring, and the file through which it outlives a kill. All of this
 * runs under the session's lock. A failure sets errno.
 */
#ifndef RONDO_TRACE_STORAGE_H
#define RONDO_TRACE_STORAGE_H

#include <stdbool.h>
#include <stddef.h>

/* Makes the ring empty, in private memory. Only the first call's `bytes` counts. */
bool storage_reset(size_t bytes);

/* Gives the ring a file, which stays locked while this process has it. */
bool storage_open_file(const char *path);
bool storage_has_file(void);

/*
 * Brings the file up to date, where it is a copy of the ring. Where it is the ring itself, this
 * fails if a store to it has: the ring then lacks its catalog, and the events until that store.
 */
bool storage_update_file(void);

/* The ring keeps its contents, in private memory. */
void storage_close_file(bool remove);

#endif

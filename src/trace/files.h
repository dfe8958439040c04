/*
 * The files of a trace: PREFIXrank3-HOST-PID.json for each rank, and PREFIXHOST-PID.ring while the
 * process may yet be killed. A failure sets errno. Paths have room for PATH_MAX bytes.
 */
#pragma once

#include "trace/ring.h"

#include <limits.h>
#include <stdio.h>

/* Makes it with its parents, and gives a path that outlasts a chdir. Failure gives it unchanged. */
bool files_make_folder(const char *folder, char *absolute);

/* Turns "out/profile.json" into "out" and "profile.". */
void files_split_path(const char *path, char *folder, char *prefix, size_t prefix_bytes);

/* Picks a trace number that overwrites nothing: pids repeat, above all in containers. */
void files_choose_number(const char *folder, struct ring_catalog *catalog);

bool files_name_ring(const char *folder, const struct ring_catalog *catalog, char *path);

bool files_is_ring(const char *path);

/* Prints one rank's trace. `ring` is a private copy, and `owner` one of its ranks. */
bool chrome_print(FILE *file, size_t most_bytes, const struct ring *ring, int owner,
                  bool is_complete);

typedef void file_visitor(const char *path);

/* Writes each rank's file, whole or not at all. The ring may be in use; `written` may be NULL. */
bool files_write(const char *folder, const struct ring *ring, bool is_complete,
                 file_visitor *written);

enum ring_outcome {
    RING_WRITTEN,
    RING_SKIPPED, /* its process lives, or has yet to fill it in */
    RING_FOREIGN, /* damaged, or of another version */
    RING_FAILED
};

/* Does that for another process's ring file. With `if_ended`, a ring that is written is removed. */
enum ring_outcome files_write_from(const char *ring_path, bool if_ended, file_visitor *written);

/*
 * storage.c: the memory under the recorder's ring, and the file through which it outlives a kill.
 * All of this runs under the tracer's lock.
 */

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

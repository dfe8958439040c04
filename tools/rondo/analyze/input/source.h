/* A file's text as UTF-8. It may be gzipped, and a byte-order mark may say UTF-16 or UTF-32. */
#pragma once

#include "util/text.h"

#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    CHUNK_BYTES = 64 << 10
};

struct source {
    struct text error; /* why the file could not be opened or read */
    bool is_gzip_cut;  /* the file has ended inside a gzip stream, whose text is still given */

    int descriptor;
    struct gzFile_s *gzip;           /* owns the descriptor, and passes other files through */
    int64_t offset;                  /* in the file, as zlib sees it */
    const struct encoding *encoding; /* NULL for UTF-8, which needs no converter */
    iconv_t converter;
    size_t held_bytes; /* read, but not yet handed on */
    char *next;
    char held[CHUNK_BYTES];
};

struct source *source_open(const char *path);
void source_close(struct source *source);

/* Returns 0 at the end, or after a failure. `capacity` is at least 4. */
size_t source_read(struct source *source, char *buffer, size_t capacity);

/* Or NULL, in a build that cannot read gzip. */
const char *source_zlib_version(void);

/* ---- A line on stderr that follows long reads, if stderr is a terminal ---- */

/* One runs at a time. */
void progress_bar_start(const char *activity, uint64_t total_bytes);

/* From any thread. */
void progress_bar_add(uint64_t bytes);

/* Erases the line. */
void progress_bar_stop(void);

/* A file's text as UTF-8. It may be gzipped, and a byte-order mark may say UTF-16 or UTF-32. */
#ifndef RONDO_ANALYZE_INPUT_SOURCE_H
#define RONDO_ANALYZE_INPUT_SOURCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct source;

/* A failure shows in source_error. */
struct source *source_open(const char *path);
void source_close(struct source *source);

/* Returns 0 at the end, or after a failure. `capacity` is at least 4. */
size_t source_read(struct source *source, char *buffer, size_t capacity);

/* Why the file could not be read, or NULL. */
const char *source_error(const struct source *source);

/* Whether the file has ended inside a gzip stream. The text up to there is still given. */
bool source_is_gzip_cut(const struct source *source);

/* Or NULL, in a build that cannot read gzip. */
const char *source_zlib_version(void);

/* ---- A line on stderr that follows long reads, if stderr is a terminal ---- */

/* One runs at a time. */
void progress_bar_start(const char *activity, uint64_t total_bytes);

/* From any thread. */
void progress_bar_add(uint64_t bytes);

/* Erases the line. */
void progress_bar_stop(void);

#endif

#include "rondo/analyze/report/report.h"

#include <errno.h>
#include <stdio_ext.h>
#include <string.h>

#ifdef RONDO_HAS_ZLIB
#include <zlib.h>

static ssize_t write_gzip(void *stream, const char *bytes, size_t count) {
    return (ssize_t)gzfwrite(bytes, 1, count, stream);
}

static int close_gzip(void *stream) {
    return gzclose(stream) == Z_OK ? 0 : EOF;
}

static FILE *create_gzip(const char *path) {
    const cookie_io_functions_t functions = {.write = write_gzip, .close = close_gzip};
    gzFile stream = gzopen(path, "we3");
    return stream ? allocated(fopencookie(stream, "w", functions)) : NULL;
}

#else

static FILE *create_gzip(const char *path) {
    (void)path;
    errno = ENOTSUP;
    return NULL;
}

#endif

/* `--merge *.json` would otherwise destroy the first rank's trace. */
static bool holds_trace(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode)) {
        return false;
    }
    struct input input = {.path = allocated(strdup(path))};
    input_read(&input, &(struct request){0});
    /* With an error, it may be a damaged one. */
    const bool is_trace = input.traces.count > 0 || input.errors.count > 0;
    input_free(&input);
    return is_trace;
}

void write_to_path(const char *path, report_writer *write, struct analysis *analysis) {
    if (holds_trace(path)) {
        add_message(&analysis->errors, "%s seems to be a trace, and will not be overwritten", path);
        return;
    }
    const char *suffix = strrchr(path, '.');
    FILE *file = suffix && strcmp(suffix, ".gz") == 0 ? create_gzip(path) : fopen(path, "we");
    if (file) {
        __fsetlocking(file, FSETLOCKING_BYCALLER);
        write(file, analysis);
        const bool is_written = !ferror(file);
        if (fclose(file) == 0 && is_written) {
            return;
        }
    }
    add_message(&analysis->errors, "cannot write %s: %s", path, strerror(errno));
}

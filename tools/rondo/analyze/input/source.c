#include "rondo/analyze/input/source.h"

#include "rondo/analyze/containers.h"
#include "util/clock.h"
#include "util/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

#ifdef RONDO_HAS_ZLIB
#include <zlib.h>
#endif

enum {
    LONGEST_CHARACTER = 4
};

/* The mark of UTF-32LE starts with that of UTF-16LE, so it comes first. */
static const struct encoding {
    const char *name;
    const char *mark;
    size_t unit_bytes;
} encodings[] = {{"UTF-32LE", "\xff\xfe\0\0", 4},
                 {"UTF-32BE", "\0\0\xfe\xff", 4},
                 {"UTF-16LE", "\xff\xfe", 2},
                 {"UTF-16BE", "\xfe\xff", 2}};

#ifdef RONDO_HAS_ZLIB

const char *source_zlib_version(void) {
    return zlibVersion();
}

static size_t read_file(struct source *source, char *buffer, size_t capacity) {
    if (!source->gzip) {
        source->gzip = allocated(gzdopen(source->descriptor, "rb"));
        gzbuffer(source->gzip, CHUNK_BYTES / 2);
    }
    const int got = gzread(source->gzip, buffer, (unsigned)capacity);
    int code = Z_OK;
    const char *message = gzerror(source->gzip, &code);
    source->is_gzip_cut |= code == Z_BUF_ERROR;
    if (got < 0) {
        /* zlib starts its message with a name for the file. */
        const char *space = strchr(message, ' ');
        text_add(&source->error, code == Z_DATA_ERROR ? "the gzip data is corrupt (%s)" : "%s",
                 code != Z_MEM_ERROR && space ? space + 1 : message);
        return 0;
    }
    const z_off_t offset = gzoffset(source->gzip); /* a pipe has none */
    progress_bar_add((uint64_t)(offset < 0 ? got : offset - source->offset));
    source->offset = offset;
    return (size_t)got;
}

static void close_file(struct source *source) {
    gzclose(source->gzip);
}

#else

const char *source_zlib_version(void) {
    return NULL;
}

static size_t read_file(struct source *source, char *buffer, size_t capacity) {
    const ssize_t got = TEMP_FAILURE_RETRY(read(source->descriptor, buffer, capacity));
    if (got < 0) {
        text_add(&source->error, "%s", strerror(errno));
        return 0;
    }
    progress_bar_add((uint64_t)got);
    return (size_t)got;
}

static void close_file(struct source *source) {
    close(source->descriptor);
}

#endif

/* Reads on until a whole character is held, or the file ends. */
static void hold_a_character(struct source *source) {
    size_t got = 1;
    while (source->held_bytes < LONGEST_CHARACTER && got > 0 && source->error.length == 0) {
        source->next = memmove(source->held, source->next, source->held_bytes);
        got =
            read_file(source, source->held + source->held_bytes, CHUNK_BYTES - source->held_bytes);
        source->held_bytes += got;
    }
}

static bool holds_prefix(const struct source *source, const char *prefix, size_t bytes) {
    return source->held_bytes >= bytes && memcmp(source->next, prefix, bytes) == 0;
}

static void open_converter(struct source *source, const struct encoding *encoding) {
    source->converter = iconv_open("UTF-8", encoding->name);
    if ((intptr_t)source->converter == -1) {
        text_add(&source->error, "this system cannot convert %s", encoding->name);
    } else {
        source->encoding = encoding;
    }
}

struct source *source_open(const char *path) {
    struct source *source = NEW(struct source);
    source->next = source->held;
    source->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (source->descriptor < 0) {
        text_add(&source->error, "%s", strerror(errno));
    }
    hold_a_character(source);
    if (!source_zlib_version() && holds_prefix(source, "\x1f\x8b", 2)) {
        text_add(&source->error,
                 "it is gzipped, and Rondo was built without zlib: unpack it first");
    }
    for (size_t i = 0; i < COUNT_OF(encodings); i++) {
        if (holds_prefix(source, encodings[i].mark, encodings[i].unit_bytes)) {
            open_converter(source, &encodings[i]);
            break;
        }
    }
    return source;
}

void source_close(struct source *source) {
    if (source->encoding) {
        iconv_close(source->converter);
    }
    if (source->descriptor >= 0) {
        close_file(source);
    }
    free(source);
}

static size_t read_converted(struct source *source, char *buffer, size_t capacity) {
    hold_a_character(source);
    size_t room = capacity;
    iconv(source->converter, &source->next, &source->held_bytes, &buffer, &room);
    if (room < capacity || source->held_bytes < source->encoding->unit_bytes) {
        return capacity - room;
    }
    /* The next unit is no character, such as half a surrogate pair. */
    source->next += source->encoding->unit_bytes;
    source->held_bytes -= source->encoding->unit_bytes;
    *buffer = '?';
    return 1;
}

size_t source_read(struct source *source, char *buffer, size_t capacity) {
    if (source->error.length > 0) {
        return 0;
    }
    if (source->encoding) {
        return read_converted(source, buffer, capacity);
    }
    if (source->held_bytes == 0) {
        return read_file(source, buffer, capacity);
    }
    const size_t bytes = min_size(source->held_bytes, capacity);
    memcpy(buffer, source->next, bytes);
    source->next += bytes;
    source->held_bytes -= bytes;
    return bytes;
}

/* ---- The progress bar ---- */

/* For the eye: a short read shows nothing, and a long one does not flicker. */
#define FIRST_DELAY (500 * MILLISECOND)
#define PERIOD (100 * MILLISECOND)

/* The plain fields change only while no other thread runs. The atomic ones guard no data. */
static struct {
    const char *activity; /* or NULL, if nothing is to be shown */
    uint64_t total_bytes;
    atomic_uint_least64_t done_bytes;
    atomic_int_least64_t next_time;
    atomic_bool is_shown;
} bar;

void progress_bar_start(const char *activity, uint64_t total_bytes) {
    bar.activity = isatty(STDERR_FILENO) ? activity : NULL;
    bar.total_bytes = total_bytes;
    bar.done_bytes = 0;
    bar.next_time = clock_now() + FIRST_DELAY;
}

void progress_bar_add(uint64_t bytes) {
    if (!bar.activity) {
        return;
    }
    const uint64_t done = atomic_fetch_add(&bar.done_bytes, bytes) + bytes;
    const int64_t now = clock_now();
    int64_t due = bar.next_time;
    if (now < due || !atomic_compare_exchange_strong(&bar.next_time, &due, now + PERIOD)) {
        return;
    }
    bar.is_shown = true;
    /* A pipe has no size. */
    if (done > bar.total_bytes) {
        fprintf(stderr, "\r%s: %.1f MiB\033[K", bar.activity, (double)done / MIB);
    } else {
        fprintf(stderr, "\r%s: %.0f%% of %.1f MiB\033[K", bar.activity,
                100.0 * (double)done / (double)bar.total_bytes, (double)bar.total_bytes / MIB);
    }
}

void progress_bar_stop(void) {
    if (atomic_exchange(&bar.is_shown, false)) {
        fputs("\r\033[K", stderr);
    }
    bar.activity = NULL;
}

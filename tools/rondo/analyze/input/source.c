#include "rondo/analyze/input/source.h"

#include "rondo/analyze/list.h"
#include "rondo/analyze/progress.h"
#include "util/text.h"
#include "util/util.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#ifdef RONDO_HAS_ZLIB
#include <zlib.h>
#endif

enum {
    CHUNK_BYTES = 64 << 10,
    LONGEST_CHARACTER = 4
};

struct chunk {
    char *next;
    size_t left;
    char bytes[CHUNK_BYTES];
};

struct source {
    int descriptor;
    struct text error;
    struct chunk stored; /* as in the file */
    bool is_gzip;
#ifdef RONDO_HAS_ZLIB
    z_stream inflater;
    bool is_between_members;
#endif
    struct chunk plain; /* uncompressed, but not yet converted */
    size_t unit_bytes;  /* of the encoding: above 1, there is a converter */
    iconv_t converter;
};

typedef size_t byte_reader(struct source *source, char *buffer, size_t capacity);

/* Returns whether the chunk holds `wanted` bytes. */
static bool fill(struct source *source, struct chunk *chunk, size_t wanted, byte_reader *reader) {
    while (chunk->left < wanted) {
        if (chunk->left > 0) {
            memmove(chunk->bytes, chunk->next, chunk->left);
        }
        chunk->next = chunk->bytes;
        const size_t got = reader(source, chunk->bytes + chunk->left, CHUNK_BYTES - chunk->left);
        if (got == 0) {
            return false;
        }
        chunk->left += got;
    }
    return true;
}

static void consume(struct chunk *chunk, size_t bytes) {
    chunk->next += bytes;
    chunk->left -= bytes;
}

static size_t take(struct chunk *chunk, char *buffer, size_t capacity) {
    const size_t bytes = min_size(chunk->left, capacity);
    memcpy(buffer, chunk->next, bytes);
    consume(chunk, bytes);
    return bytes;
}

static size_t read_stored(struct source *source, char *buffer, size_t capacity) {
    if (source_error(source)) {
        return 0;
    }
    const ssize_t got = TEMP_FAILURE_RETRY(read(source->descriptor, buffer, capacity));
    if (got < 0) {
        text_add(&source->error, "%s", strerror(errno));
        return 0;
    }
    progress_add((uint64_t)got);
    return (size_t)got;
}

static bool is_at_gzip_member(struct source *source) {
    return fill(source, &source->stored, 2, read_stored) &&
           memcmp(source->stored.next, "\x1f\x8b", 2) == 0;
}

#ifdef RONDO_HAS_ZLIB

const char *source_zlib_version(void) {
    return zlibVersion();
}

static void open_gzip(struct source *source) {
    const int gzip_only = 16;
    if (inflateInit2(&source->inflater, MAX_WBITS + gzip_only) != Z_OK) {
        text_add(&source->error, "zlib could not start");
    }
}

static void close_gzip(struct source *source) {
    inflateEnd(&source->inflater);
}

/* Padding may lie between members. Anything else would be lost without a word. */
static bool find_next_member(struct source *source) {
    while (fill(source, &source->stored, 1, read_stored)) {
        if (is_at_gzip_member(source)) {
            return true;
        }
        if (*source->stored.next && !strchr(" \t\r\n", *source->stored.next)) {
            text_add(&source->error, "the gzip data is followed by something else");
            break;
        }
        consume(&source->stored, 1);
    }
    return false;
}

/* A cut stream ends without an error: the scanner reports that. */
static size_t read_gzip(struct source *source, char *buffer, size_t capacity) {
    z_stream *inflater = &source->inflater;
    inflater->next_out = (Bytef *)buffer;
    inflater->avail_out = (uInt)capacity;
    while (inflater->avail_out == capacity && !source_error(source)) {
        if (source->is_between_members && !find_next_member(source)) {
            break;
        }
        const bool has_input = fill(source, &source->stored, 1, read_stored);
        inflater->next_in = (Bytef *)source->stored.next;
        inflater->avail_in = (uInt)source->stored.left;
        const int result = inflate(inflater, Z_NO_FLUSH);
        consume(&source->stored, source->stored.left - inflater->avail_in);
        source->is_between_members = result == Z_STREAM_END;
        if (result == Z_STREAM_END) {
            inflateReset(inflater);
        } else if (result != Z_OK && result != Z_BUF_ERROR) {
            text_add(&source->error, "the gzip data is corrupt (%s)",
                     inflater->msg ? inflater->msg : zError(result));
        } else if (!has_input) {
            break;
        }
    }
    return capacity - inflater->avail_out;
}

#else

const char *source_zlib_version(void) {
    return NULL;
}

static void open_gzip(struct source *source) {
    text_add(&source->error, "it is gzipped, and Rondo was built without zlib: unpack it first");
}

static void close_gzip(struct source *source) {
    (void)source;
}

/* It reads nothing, since the source has failed. */
#define read_gzip read_stored

#endif

static size_t read_plain(struct source *source, char *buffer, size_t capacity) {
    if (source->is_gzip) {
        return read_gzip(source, buffer, capacity);
    }
    return source->stored.left > 0 ? take(&source->stored, buffer, capacity)
                                   : read_stored(source, buffer, capacity);
}

/* JSON starts with an ASCII character, so zeros tell the encoding where no mark does. */
static const char *wide_encoding(const char *start, size_t *unit_bytes) {
    const bool has_little_mark = memcmp(start, "\xff\xfe", 2) == 0;
    const bool is_little = has_little_mark || (start[0] && !start[1]);
    const bool is_big = memcmp(start, "\xfe\xff", 2) == 0 || !start[0];
    if (is_little) {
        *unit_bytes = start[2] || start[3] ? 2 : 4;
        return *unit_bytes == 2 ? "UTF-16LE" : "UTF-32LE";
    }
    if (is_big) {
        *unit_bytes = start[1] ? 2 : 4;
        return *unit_bytes == 2 ? "UTF-16BE" : "UTF-32BE";
    }
    return NULL;
}

static void open_converter(struct source *source) {
    size_t unit_bytes = 1;
    const char *encoding = fill(source, &source->plain, LONGEST_CHARACTER, read_plain)
                               ? wide_encoding(source->plain.next, &unit_bytes)
                               : NULL;
    if (!encoding) {
        return;
    }
    source->converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)source->converter == -1) {
        text_add(&source->error, "this system cannot convert %s", encoding);
    } else {
        source->unit_bytes = unit_bytes;
    }
}

static size_t read_converted(struct source *source, char *buffer, size_t capacity) {
    struct chunk *plain = &source->plain;
    fill(source, plain, LONGEST_CHARACTER, read_plain);
    if (plain->left < source->unit_bytes) {
        return 0;
    }
    size_t room = capacity;
    iconv(source->converter, &plain->next, &plain->left, &buffer, &room);
    if (room < capacity) {
        return capacity - room;
    }
    /* The first unit is no character. */
    consume(plain, source->unit_bytes);
    *buffer = '?';
    return 1;
}

struct source *source_open(const char *path) {
    struct source *source = NEW(struct source);
    source->unit_bytes = 1;
    source->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (source->descriptor < 0) {
        text_add(&source->error, "%s", strerror(errno));
    }
    source->is_gzip = is_at_gzip_member(source);
    if (source->is_gzip) {
        open_gzip(source);
    }
    open_converter(source);
    return source;
}

void source_close(struct source *source) {
    if (source->unit_bytes > 1) {
        iconv_close(source->converter);
    }
    if (source->is_gzip) {
        close_gzip(source);
    }
    if (source->descriptor >= 0) {
        close(source->descriptor);
    }
    free(source);
}

size_t source_read(struct source *source, char *buffer, size_t capacity) {
    if (source->unit_bytes > 1) {
        return read_converted(source, buffer, capacity);
    }
    return source->plain.left > 0 ? take(&source->plain, buffer, capacity)
                                  : read_plain(source, buffer, capacity);
}

const char *source_error(const struct source *source) {
    return source->error.length > 0 ? source->error.string : NULL;
}

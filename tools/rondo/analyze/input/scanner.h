/*
 * A streaming JSON tokenizer that also reads what profilers write by mistake: bare words, missing
 * values, dangling commas, and strings with raw quotes, backslashes or control characters. It fails
 * where a trace starts inside another.
 */
#pragma once

#include "rondo/analyze/input/source.h"
#include "util/text.h"

#include <stdbool.h>
#include <stdint.h>

enum {
    DEEPEST_NESTING = 128,
    LONGEST_STRING = 4 << 20
};

enum token {
    TOKEN_STRING,
    TOKEN_WORD, /* a number or any other bare value; empty if the value is missing */
    TOKEN_OBJECT,
    TOKEN_ARRAY,
    TOKEN_CLOSE, /* of the object or array that the caller is in */
    TOKEN_JUNK,
    TOKEN_END /* of the text; also after an error */
};

struct scanner {
    /* A string's or a word's, until the next call. It is not terminated, and holds no zero. */
    const char *text;
    size_t length;
    int depth;
    struct text error; /* with its offset */

    struct source *source;
    char *buffer;
    size_t capacity;
    char *next;
    char *end; /* zeros follow, so loops need no other bound */
    uint64_t buffer_offset;
    bool is_drained;
    bool has_events_key; /* in this outermost value */
};

void scanner_open(struct scanner *scanner, const char *path);
void scanner_close(struct scanner *scanner);

/* In the uncompressed UTF-8 text. */
uint64_t scanner_offset(const struct scanner *scanner);

/* Ends the scan with an error, unless it has one. Returns TOKEN_END. */
enum token scanner_fail(struct scanner *scanner, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The start of a value that is in no other: never a string or a word. */
enum token scan_outermost(struct scanner *scanner);

/* In an object: a key as TOKEN_STRING, and then its value. */
enum token scan_key(struct scanner *scanner);
enum token scan_value(struct scanner *scanner);

/* In an array. */
enum token scan_element(struct scanner *scanner);

/* In the array of events. */
enum token scan_event(struct scanner *scanner);

/* Passes the value that began with `token`. Returns TOKEN_CLOSE, or what stopped it. */
enum token scan_rest(struct scanner *scanner, enum token token);

/* For a binary file: the next bytes, until the next call. NULL if it has fewer, or after an error.
 */
const char *scan_bytes(struct scanner *scanner, size_t count);

/* After junk in an array of objects at `depth`: moves on to where another seems to start. */
void scan_recover(struct scanner *scanner, int depth);

static inline bool is_scalar(enum token token) {
    return token <= TOKEN_WORD;
}

static inline bool is_value(enum token token) {
    return token < TOKEN_CLOSE;
}

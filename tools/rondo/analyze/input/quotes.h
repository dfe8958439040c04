/* Where a string ends and what it means, if its writer may not have escaped it. */
#ifndef RONDO_ANALYZE_INPUT_QUOTES_H
#define RONDO_ANALYZE_INPUT_QUOTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum string_place {
    STRING_KEY,
    STRING_VALUE,
    STRING_ELEMENT
};

enum {
    QUOTE_LOOKAHEAD = 8 << 10, /* how much text may be needed to tell what a quote is */
    TEXT_PADDING = 16          /* zeros at the end of the text, which is read a block at a time */
};

/*
 * `start` follows the opening quote, and the padding starts at `end`. Returns `end` if the string
 * goes on. For valid JSON it always gives the true closing quote. `is_plain` says that there is
 * nothing for unescape to do.
 */
char *find_closing_quote(char *start, char *end, enum string_place place, bool *is_plain);

/* Works in place, and returns the new length. */
size_t unescape(char *text, size_t length);

/* And control characters, but not a zero. */
static inline char *skip_spaces(char *at) {
    while ((unsigned char)(*at - 1) < ' ') {
        at++;
    }
    return at;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's low byte comes first");

/* Or the next zero. */
static inline char *next_quote_or_backslash(char *at) {
    typedef char block __attribute__((vector_size(TEXT_PADDING)));
    typedef uint64_t words __attribute__((vector_size(TEXT_PADDING)));
    for (;; at += sizeof(block)) {
        block bytes;
        memcpy(&bytes, at, sizeof bytes);
        const words hits = (words)((bytes == '"') | (bytes == '\\') | (bytes == 0));
        if (hits[0] | hits[1]) {
            const int bit = hits[0] ? __builtin_ctzll(hits[0]) : 64 + __builtin_ctzll(hits[1]);
            return at + bit / 8;
        }
    }
}

#endif

/* Where a string ends and what it means, if its writer may not have escaped it. */
#ifndef RONDO_ANALYZE_INPUT_QUOTES_H
#define RONDO_ANALYZE_INPUT_QUOTES_H

#include <stdbool.h>
#include <stddef.h>

enum string_place {
    STRING_KEY,
    STRING_VALUE,
    STRING_ELEMENT
};

/* How far past a quote the text may be needed, to tell whether it closes the string. */
enum {
    QUOTE_LOOKAHEAD = 8 << 10
};

/*
 * `start` follows the opening quote, and a zero stands at `end`. Returns `end` if the string goes
 * on. For valid JSON it always gives the true closing quote. `is_plain` says that there is nothing
 * for unescape to do.
 */
char *find_closing_quote(char *start, char *end, enum string_place place, bool *is_plain);

/* Works in place, and returns the new length. */
size_t unescape(char *text, size_t length);

static inline char *skip_spaces(char *at) {
    while (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t') {
        at++;
    }
    return at;
}

#endif

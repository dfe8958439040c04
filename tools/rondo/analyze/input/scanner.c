#include "rondo/analyze/input/scanner.h"

#include "rondo/analyze/containers.h"
#include "rondo/analyze/input/quotes.h"
#include "util/util.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define EVENTS_KEY "\"traceEvents\":"

enum {
    EVENTS_KEY_LENGTH = sizeof "traceEvents" - 1,
    FIRST_CAPACITY = 128 << 10
};

void scanner_open(struct scanner *scanner, const char *path) {
    char *buffer = allocated(calloc(1, FIRST_CAPACITY + TEXT_PADDING));
    *scanner = (struct scanner){.source = source_open(path),
                                .buffer = buffer,
                                .capacity = FIRST_CAPACITY,
                                .next = buffer,
                                .end = buffer};
}

void scanner_close(struct scanner *scanner) {
    source_close(scanner->source);
    free(scanner->buffer);
}

uint64_t scanner_offset(const struct scanner *scanner) {
    return scanner->buffer_offset + (uint64_t)(scanner->next - scanner->buffer);
}

enum token scanner_fail(struct scanner *scanner, const char *format, ...) {
    if (scanner->error.length == 0) {
        char cause[STATUS_TEXT_BYTES];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        text_add(&scanner->error, "offset %" PRIu64 ": %s", scanner_offset(scanner), cause);
    }
    scanner->is_drained = true;
    scanner->next = scanner->end;
    return TOKEN_END;
}

static enum token fail_as_too_long(struct scanner *scanner) {
    return scanner_fail(scanner, "a string is longer than the limit of %d bytes", LONGEST_STRING);
}

/* Keeps what follows `next`, and adds to it. A token that ran into the end is scanned again. */
__attribute__((cold, noinline)) static void refill(struct scanner *scanner) {
    size_t length = (size_t)(scanner->end - scanner->next);
    scanner->buffer_offset = scanner_offset(scanner);
    memmove(scanner->buffer, scanner->next, length);
    if (length > scanner->capacity / 2) {
        scanner->capacity *= 2;
        scanner->buffer = allocated(realloc(scanner->buffer, scanner->capacity + TEXT_PADDING));
    }
    while (!scanner->is_drained && scanner->capacity - length > CACHE_LINE) {
        const size_t got =
            source_read(scanner->source, scanner->buffer + length, scanner->capacity - length);
        length += got;
        scanner->is_drained = got == 0;
    }
    scanner->next = scanner->buffer;
    scanner->end = scanner->buffer + length;
    memset(scanner->end, 0, TEXT_PADDING);
    if (scanner->source->error.length > 0) {
        scanner->next = scanner->end;
        scanner_fail(scanner, "%s", scanner->source->error.string);
    }
}

static bool needs_more(const struct scanner *scanner, const char *at) {
    return UNLIKELY(scanner->end - at < QUOTE_LOOKAHEAD) && !scanner->is_drained;
}

/* The first character after any spaces; zero at the end. */
static inline char peek(struct scanner *scanner) {
    scanner->next = skip_spaces(scanner->next);
    while (needs_more(scanner, scanner->next)) {
        refill(scanner);
        scanner->next = skip_spaces(scanner->next);
    }
    return *scanner->next;
}

static inline char peek_past_commas(struct scanner *scanner) {
    while (peek(scanner) == ',') {
        scanner->next++;
    }
    return *scanner->next;
}

static enum token junk_or_end(const struct scanner *scanner) {
    return scanner->next == scanner->end ? TOKEN_END : TOKEN_JUNK;
}

/* ---- A trace that starts where another was cut off, which tolerance would join to it ---- */

static bool is_events_key(const char *at) {
    return *at == '"' && strncmp(at, EVENTS_KEY, strlen(EVENTS_KEY)) == 0;
}

/* The letter tells a key from the end of a string. */
static bool opens_array_of_objects(char *at) {
    if (*at != '[' || *(at = skip_spaces(at + 1)) != '{') {
        return false;
    }
    at = skip_spaces(at + 1);
    return *at == '"' && isalpha((unsigned char)at[1]);
}

/* A name that is itself JSON closes its braces. */
static char *find_trace_in_string(char *opening_quote, const char *closing_quote) {
    char *open_array = NULL;
    for (char *at = opening_quote; at <= closing_quote; at++) {
        if (is_events_key(at)) {
            return at;
        }
        if (*at == '}' || opens_array_of_objects(at)) {
            open_array = *at == '[' ? at : NULL;
        }
    }
    return open_array;
}

static enum token fail_at_other_trace(struct scanner *scanner, char *at) {
    scanner->next = at;
    return scanner_fail(scanner, "a trace that is cut off runs into another: split the file before "
                                 "each trace, so that their ranks are not mixed");
}

/* ---- Tokens ---- */

static enum token scan_string(struct scanner *scanner, enum string_place place) {
    for (;; refill(scanner)) {
        if (scanner->next == scanner->end) {
            return TOKEN_END;
        }
        char *start = scanner->next + 1;
        bool is_plain = true;
        char *quote = find_closing_quote(start, scanner->end, place, &is_plain);
        const size_t length = (size_t)(quote - start);
        if (length > LONGEST_STRING) {
            return fail_as_too_long(scanner);
        }
        if (needs_more(scanner, quote)) {
            continue;
        }
        if (quote == scanner->end) {
            scanner->next = quote;
            return TOKEN_END;
        }
        if (place == STRING_KEY && scanner->depth == 1 && !scanner->has_events_key &&
            is_events_key(scanner->next)) {
            scanner->has_events_key = true;
        } else if (!is_plain || place == STRING_KEY) {
            char *other_trace = find_trace_in_string(scanner->next, quote);
            if (other_trace) {
                return fail_at_other_trace(scanner, other_trace);
            }
        }
        scanner->text = start;
        scanner->length = is_plain ? length : unescape(start, length);
        scanner->next = quote + 1;
        return TOKEN_STRING;
    }
}

static inline enum token scan_word(struct scanner *scanner) {
    static const bool ends_word[256] = {
        [0] = true,   ['\n'] = true, ['"'] = true, [','] = true,
        ['['] = true, [']'] = true,  ['{'] = true, ['}'] = true,
    };
    for (;; refill(scanner)) {
        char *at = scanner->next;
        while (!ends_word[(unsigned char)*at]) {
            at++;
        }
        size_t length = (size_t)(at - scanner->next);
        if (length > LONGEST_STRING) {
            return fail_as_too_long(scanner);
        }
        if (needs_more(scanner, at)) {
            continue;
        }
        while (length > 0 && (unsigned char)scanner->next[length - 1] <= ' ') {
            length--;
        }
        scanner->text = scanner->next;
        scanner->length = length;
        scanner->next = at;
        return *at ? TOKEN_WORD : junk_or_end(scanner);
    }
}

static enum token scan_opening(struct scanner *scanner) {
    if (++scanner->depth > DEEPEST_NESTING) {
        return scanner_fail(scanner, "nesting is deeper than the limit of %d", DEEPEST_NESTING);
    }
    return *scanner->next++ == '{' ? TOKEN_OBJECT : TOKEN_ARRAY;
}

static enum token scan_closing(struct scanner *scanner) {
    scanner->depth--;
    scanner->next++;
    return TOKEN_CLOSE;
}

static inline enum token scan_any(struct scanner *scanner, char first, enum string_place place) {
    if (first == '"') {
        return scan_string(scanner, place);
    }
    return first == '{' || first == '[' ? scan_opening(scanner) : scan_word(scanner);
}

enum token scan_outermost(struct scanner *scanner) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    while (peek(scanner) && strncmp(scanner->next, byte_order_mark, strlen(byte_order_mark)) == 0) {
        scanner->next += strlen(byte_order_mark);
    }
    scanner->depth = 0;
    scanner->has_events_key = false;
    const char first = *scanner->next;
    return first == '{' || first == '[' ? scan_opening(scanner) : junk_or_end(scanner);
}

enum token scan_key(struct scanner *scanner) {
    const char first = peek_past_commas(scanner);
    if (first == '}') {
        return scan_closing(scanner);
    }
    if (first != '"') {
        return junk_or_end(scanner);
    }
    /* Most of a trace is short, plain keys. */
    char *start = scanner->next + 1;
    char *quote = next_quote_or_backslash(start);
    if (UNLIKELY(*quote != '"' || quote[1] != ':' || quote - start > LONGEST_STRING ||
                 (quote - start == EVENTS_KEY_LENGTH && is_events_key(scanner->next)))) {
        return scan_string(scanner, STRING_KEY);
    }
    scanner->text = start;
    scanner->length = (size_t)(quote - start);
    scanner->next = quote + 1;
    return TOKEN_STRING;
}

enum token scan_value(struct scanner *scanner) {
    if (peek(scanner) != ':') {
        return junk_or_end(scanner);
    }
    scanner->next++;
    return scan_any(scanner, peek(scanner), STRING_VALUE);
}

enum token scan_element(struct scanner *scanner) {
    const char first = peek_past_commas(scanner);
    if (first == ']') {
        return scan_closing(scanner);
    }
    return first == '}' ? TOKEN_JUNK : scan_any(scanner, first, STRING_ELEMENT);
}

enum token scan_event(struct scanner *scanner) {
    peek_past_commas(scanner);
    return opens_array_of_objects(scanner->next) ? fail_at_other_trace(scanner, scanner->next)
                                                 : scan_element(scanner);
}

enum token scan_rest(struct scanner *scanner, enum token token) {
    if (token != TOKEN_OBJECT && token != TOKEN_ARRAY) {
        return is_scalar(token) ? TOKEN_CLOSE : token;
    }
    for (;;) {
        enum token inner = token == TOKEN_OBJECT ? scan_key(scanner) : scan_element(scanner);
        if (!is_value(inner)) {
            return inner;
        }
        inner = scan_rest(scanner, token == TOKEN_OBJECT ? scan_value(scanner) : inner);
        if (inner != TOKEN_CLOSE) {
            return inner;
        }
    }
}

void scan_recover(struct scanner *scanner, int depth) {
    scanner->depth = depth;
    /* The object of an event's arguments follows a colon, and so does a list of such objects. */
    int open_lists = 0;
    for (char previous = 0;; previous = *scanner->next++) {
        const char current = peek(scanner);
        if (is_events_key(scanner->next) || (!previous && opens_array_of_objects(scanner->next))) {
            fail_at_other_trace(scanner, scanner->next);
        }
        if (scanner->next == scanner->end ||
            (current == '{' && previous != ':' && open_lists == 0)) {
            return;
        }
        open_lists += current == '[' && (previous == ':' || open_lists > 0);
        open_lists -= current == ']' && open_lists > 0;
    }
}

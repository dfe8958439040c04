#include "rondo/analyze/input/scanner.h"

#include "rondo/analyze/containers.h"
#include "util/util.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define EVENTS_KEY "\"traceEvents\":"

enum {
    EVENTS_KEY_LENGTH = sizeof "traceEvents" - 1,
    FIRST_CAPACITY = 128 << 10,
    QUOTE_LOOKAHEAD = 8 << 10, /* how much text may be needed to tell what a quote is */
    TEXT_PADDING = 16,         /* zeros at the end of the text, which is read a block at a time */
    STAND_IN = '?',            /* for a zero, or half a surrogate pair */
    UNICODE_ESCAPE_BYTES = 6
};

/* ---- Where a string ends and what it means, if its writer may not have escaped it ---- */

enum string_place {
    STRING_KEY,
    STRING_VALUE,
    STRING_ELEMENT
};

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

/* In these tests a zero counts as a yes: the text was cut there. */
static bool starts_key(char *at) {
    if (*at != '"') {
        return !*at;
    }
    at = next_quote_or_backslash(at + 1);
    while (*at == '\\' && at[1]) {
        at = next_quote_or_backslash(at + 2);
    }
    if (*at != '"') {
        return true;
    }
    at = skip_spaces(at + 1);
    return *at == ':' || !*at;
}

/* Whether the text after a quote is what JSON has after a string in this place. */
static bool follows_string(char *at, enum string_place place) {
    at = skip_spaces(at);
    if (place == STRING_KEY || !*at) {
        return true;
    }
    if (place == STRING_ELEMENT) {
        return *at == ',' || *at == ']';
    }
    if (*at == ',') {
        at = skip_spaces(at + 1);
        if (*at != '}') {
            return starts_key(at);
        }
    }
    return *at == '}' && strchr(",}]{[\xef", *skip_spaces(at + 1));
}

/*
 * Whether \" ends a Windows path: only punctuation lies between it and the start of a key. Valid
 * JSON never looks so, since it has no letter after a closing quote.
 */
static bool follows_path(const char *at, const char *end) {
    const size_t length = strspn(at, ",{}] \t\r\n");
    if (at + length == end) {
        return memchr(at, '}', length) != NULL;
    }
    return memchr(at, ',', length) && at[length] == '"' && isalpha((unsigned char)at[length + 1]);
}

static bool starts_event_key(const char *at) {
    static const char *const keys[] = {"\"ph\":", "\"pid\":", "\"ts\":", "\"args\":"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (strncmp(at, keys[i], strlen(keys[i])) == 0) {
            return true;
        }
    }
    return false;
}

/*
 * Looks past a quote that JSON would not have there. A name that is itself JSON ends only when its
 * braces are closed. No name runs on into the rest of its event: that is other damage.
 */
static char *find_after_raw_quote(char *start, char *raw_quote, char *end,
                                  enum string_place place) {
    char *first_candidate = end;
    long open_braces = 0;
    for (char *at = start; at < end && at - first_candidate < QUOTE_LOOKAHEAD / 2; at++) {
        open_braces += (*at == '{') - (*at == '}');
        if (*at == '"' && open_braces <= 0 && starts_event_key(at)) {
            return first_candidate == end ? raw_quote : first_candidate;
        }
        if (*at == '"' && at >= raw_quote && follows_string(at + 1, place)) {
            if (open_braces <= 0) {
                return at;
            }
            first_candidate = first_candidate == end ? at : first_candidate;
        }
    }
    return first_candidate;
}

/*
 * `start` follows the opening quote, and the padding starts at `end`. Returns `end` if the string
 * goes on. For valid JSON it always gives the true closing quote. `is_plain` says that there is
 * nothing for unescape to do.
 */
static char *find_closing_quote(char *start, char *end, enum string_place place, bool *is_plain) {
    *is_plain = true;
    for (char *at = next_quote_or_backslash(start); at < end; at = next_quote_or_backslash(at)) {
        if (*at == '"' && follows_string(at + 1, place)) {
            return at;
        }
        *is_plain = false;
        if (*at == '"') {
            return find_after_raw_quote(start, at, end, place);
        }
        if (*at == '\\' && at[1] == '"' && follows_path(at + 2, end)) {
            return at + 1;
        }
        at += *at == '\\' && at[1] ? 2 : 1;
    }
    return end;
}

/* The code of \uXXXX, or -1. */
static long unicode_escape(const char *at, const char *end) {
    char digits[5] = "";
    if (end - at < UNICODE_ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u') {
        return -1;
    }
    memcpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

/* The character for a two-byte escape, or 0. */
static char short_escape(const char *at, const char *end) {
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = end - at >= 2 ? strchr(letters, at[1]) : NULL;
    return (char)(letter ? meanings[letter - letters] : 0);
}

static bool has_only_valid_escapes(const char *at, const char *end) {
    for (; at < end; at++) {
        if (*at == '\\') {
            if (!short_escape(at, end) && unicode_escape(at, end) < 0) {
                return false;
            }
            at++;
        }
    }
    return true;
}

static char *put_utf8(char *out, long code) {
    if (code < 0x80) {
        *out++ = (char)code;
        return out;
    }
    const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)(0xff80 >> trailing | code >> 6 * trailing);
    for (int i = trailing - 1; i >= 0; i--) {
        *out++ = (char)(0x80 | (code >> 6 * i & 0x3f));
    }
    return out;
}

static long take_unicode_escapes(const char **at, const char *end) {
    const long code = unicode_escape(*at, end);
    *at += UNICODE_ESCAPE_BYTES;
    const long low = unicode_escape(*at, end);
    if (code >> 10 == 0xd800 >> 10 && low >> 10 == 0xdc00 >> 10) {
        *at += UNICODE_ESCAPE_BYTES;
        return 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    }
    return code == 0 || (code >= 0xd800 && code <= 0xdfff) ? STAND_IN : code;
}

/* Works in place, and returns the new length. */
static size_t unescape(char *text, size_t length) {
    const char *end = text + length;
    /* One bad escape shows that the writer escapes nothing, so C:\new\dir keeps its n. */
    const bool is_escaped = has_only_valid_escapes(text, end);
    char *out = text;
    for (const char *at = text; at < end;) {
        if (*at != '\\' || !is_escaped) {
            *out++ = (char)(*at ? *at : STAND_IN);
            at++;
        } else if (at[1] == 'u') {
            out = put_utf8(out, take_unicode_escapes(&at, end));
        } else {
            *out++ = short_escape(at, end);
            at += 2;
        }
    }
    return (size_t)(out - text);
}

/* ---- The buffer ---- */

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

const char *scan_bytes(struct scanner *scanner, size_t count) {
    if (count > LONGEST_STRING) {
        fail_as_too_long(scanner);
        return NULL;
    }
    while ((size_t)(scanner->end - scanner->next) < count) {
        if (scanner->is_drained) {
            scanner->next = scanner->end;
            return NULL;
        }
        refill(scanner);
    }
    scanner->next += count;
    return scanner->next - count;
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

#include "rondo/analyze/input/quotes.h"

#include "util/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    STAND_IN = '?', /* for a zero, or half a surrogate pair */
    UNICODE_ESCAPE_BYTES = 6
};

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

char *find_closing_quote(char *start, char *end, enum string_place place, bool *is_plain) {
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

size_t unescape(char *text, size_t length) {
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

#include "util/text.h"

#include <stdarg.h>
#include <stdbool.h>
#include <string.h>

void text_add(struct text *text, const char *format, ...) {
    char *end = text->string + text->length;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(end, sizeof text->string - text->length, format, arguments);
    va_end(arguments);
    text->length += strlen(end);
}

enum {
    REPLACEMENT_CHARACTER = 0xfffd,
    LAST_CHARACTER = 0x10ffff
};

struct character {
    unsigned code;
    int bytes;
    bool is_valid; /* else it stands for one stray byte */
};

static struct character decode(const char *text) {
    static const unsigned least_code[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const struct character stray = {.code = REPLACEMENT_CHARACTER, .bytes = 1};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80) {
        return (struct character){.code = bytes[0], .bytes = 1, .is_valid = true};
    }
    int length = 0;
    while (bytes[0] & 0x80U >> length) {
        length++;
    }
    if (length < 2 || length > 4) {
        return stray;
    }
    unsigned code = bytes[0] & 0x7fU >> length;
    for (int i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return stray;
        }
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    if (code < least_code[length] || code > LAST_CHARACTER || is_surrogate) {
        return stray;
    }
    return (struct character){.code = code, .bytes = length, .is_valid = true};
}

/* With those that break a line or change the direction of writing. */
static bool is_control(unsigned code) {
    return code < ' ' || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

void print_for_terminal(FILE *file, const char *text) {
    while (*text) {
        const struct character character = decode(text);
        if (character.is_valid && !is_control(character.code)) {
            fwrite(text, 1, (size_t)character.bytes, file);
            text += character.bytes;
        } else {
            /* The rest of a long control character comes round as stray bytes. */
            fprintf(file, "\\x%02x", (unsigned char)*text++);
        }
    }
}

static bool needs_json_escape(const struct character *character) {
    const unsigned code = character->code;
    return !character->is_valid || is_control(code) || code == '"' || code == '\\' || code == '<';
}

void print_json_string(FILE *file, const char *text) {
    const char *unwritten = text;
    fputc('"', file);
    while (*text) {
        const struct character character = decode(text);
        if (needs_json_escape(&character)) {
            fwrite(unwritten, 1, (size_t)(text - unwritten), file);
            fprintf(file, "\\u%04x", character.code);
            unwritten = text + character.bytes;
        }
        text += character.bytes;
    }
    fputs(unwritten, file);
    fputc('"', file);
}

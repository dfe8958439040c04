#include "rondo/analyze/input/record.h"

#include <math.h>

enum {
    SLOT_COUNT = 1024,
    LONGEST_ARRAY_TEXT = 256
};

#define FIELD_ROW(constant, scope, key) [constant] = {key, sizeof(key) - 1, scope},

static const struct {
    const char *key;
    size_t length;
    enum scope scope;
} fields[FIELD_COUNT] = {FOR_EACH_FIELD(FIELD_ROW)};

/* A hash table of the fields, since every key of every event is looked up. */
static uint8_t slots[SLOT_COUNT];

static size_t first_slot(const char *key, size_t length) {
    return (length * 37 + (size_t)key[0] * 11 + (size_t)key[length - 1] * 3) % SLOT_COUNT;
}

__attribute__((constructor)) static void fill_slots(void) {
    for (int field = FIELD_UNKNOWN + 1; field < FIELD_COUNT; field++) {
        size_t slot = first_slot(fields[field].key, fields[field].length);
        while (slots[slot]) {
            slot = (slot + 1) % SLOT_COUNT;
        }
        slots[slot] = (uint8_t)field;
    }
}

/* The keys are too short to be worth a call of memcmp. */
static inline bool is_key(const char *key, const char *text) {
    while (*key && *key == *text) {
        key++;
        text++;
    }
    return !*key;
}

static inline enum field find_field(const struct scanner *scanner, enum scope scope) {
    if (scanner->length == 0) {
        return FIELD_UNKNOWN;
    }
    for (size_t slot = first_slot(scanner->text, scanner->length);; slot++) {
        const enum field field = slots[slot % SLOT_COUNT];
        if (field == FIELD_UNKNOWN ||
            (fields[field].length == scanner->length && fields[field].scope == scope &&
             is_key(fields[field].key, scanner->text))) {
            return field;
        }
    }
}

enum field record_find_field(const struct scanner *scanner, enum scope scope) {
    return find_field(scanner, scope);
}

void record_clear(struct record *record) {
    memset(record->offsets, 0, sizeof record->offsets);
    record->texts.count = 0;
}

static inline void append(struct record *record, const char *text, size_t length, char terminator) {
    ARRAY_RESERVE(&record->texts, length + 1);
    memcpy(record->texts.items + record->texts.count, text, length);
    record->texts.count += length;
    record->texts.items[record->texts.count++] = terminator;
}

/* Of [[2, 3], [4]] it keeps "2 3 ". */
static enum token read_array(struct record *record, struct scanner *scanner, size_t limit) {
    for (;;) {
        enum token token = scan_element(scanner);
        if (!is_value(token)) {
            return token;
        }
        if (is_scalar(token) && record->texts.count + scanner->length < limit) {
            append(record, scanner->text, scanner->length, ' ');
            continue;
        }
        token =
            token == TOKEN_ARRAY ? read_array(record, scanner, limit) : scan_rest(scanner, token);
        if (token != TOKEN_CLOSE) {
            return token;
        }
        limit = 0;
    }
}

enum token record_read_value(struct record *record, enum field field, struct scanner *scanner,
                             enum token token) {
    if (field == FIELD_UNKNOWN || record_has(record, field) || !is_value(token)) {
        return scan_rest(scanner, token);
    }
    if (record->texts.count == 0) {
        append(record, "", 0, 0);
    }
    record->offsets[field] = (uint32_t)record->texts.count;
    if (is_scalar(token)) {
        append(record, scanner->text, scanner->length, 0);
        return TOKEN_CLOSE;
    }
    token = token == TOKEN_ARRAY
                ? read_array(record, scanner, record->texts.count + LONGEST_ARRAY_TEXT)
                : scan_rest(scanner, token);
    append(record, "", 0, 0);
    return token;
}

enum token record_read(struct record *record, enum scope scope, struct scanner *scanner) {
    enum token token;
    while ((token = scan_key(scanner)) == TOKEN_STRING) {
        const enum field field = find_field(scanner, scope);
        token = scan_value(scanner);
        if (field == FIELD_UNKNOWN && is_scalar(token)) {
            continue;
        }
        token = field == FIELD_ARGS && token == TOKEN_OBJECT
                    ? record_read(record, SCOPE_ARGS, scanner)
                    : record_read_value(record, field, scanner, token);
        if (token != TOKEN_CLOSE) {
            break;
        }
    }
    return token;
}

static bool is_digit(char character) {
    return character >= '0' && character <= '9';
}

/* A long double has the 64 bits that the nanoseconds since 1970 need. */
static const char *parse_unusual_decimal(const char *text, int scale, int64_t *value) {
    char *end = NULL;
    const long double number = strtold(text, &end) * powl(10, scale);
    if (fabsl(number) >= (long double)INT64_MAX) {
        return NULL;
    }
    *value = llroundl(number);
    return end;
}

/* Most of a trace's numbers are plain digits, which strtold would read several times as slowly. */
const char *decimal_parse(const char *text, int scale, int64_t *value) {
    const char *first = text + (*text == '-');
    const char *at = first;
    uint64_t number = 0;
    for (; is_digit(*at); at++) {
        number = 10 * number + (uint64_t)(*at - '0');
    }
    if (at == first) {
        return NULL;
    }
    const bool surely_fits = at - first + scale <= (*first < '9' ? 19 : 18);
    at += *at == '.';
    for (int place = 0; place < scale; place++) {
        number = 10 * number + (uint64_t)(is_digit(*at) ? *at++ - '0' : 0);
    }
    number += is_digit(*at) && *at >= '5';
    while (is_digit(*at)) {
        at++;
    }
    if (!surely_fits || *at == 'e' || *at == 'E') {
        return parse_unusual_decimal(text, scale, value);
    }
    *value = *text == '-' ? -(int64_t)number : (int64_t)number;
    return at;
}

int64_t record_count(const struct record *record, enum field field) {
    int64_t value = 0;
    const char *end = decimal_parse(record_text(record, field), 0, &value);
    return end && !*end && value >= 0 ? value : -1;
}

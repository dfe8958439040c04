/* Reads numbers exactly: a double would keep only 0.25 us of a time since 1970. */
#include "rondo/analyze/input/record.h"

static bool is_digit(char character) {
    return character >= '0' && character <= '9';
}

static const char *skip_digits(const char *at) {
    while (is_digit(*at)) {
        at++;
    }
    return at;
}

/* Returns where the exponent ends, if there is one. */
static const char *parse_exponent(const char *at, long *exponent) {
    const long limit = 1L << 30;
    if ((*at != 'e' && *at != 'E') || !is_digit(at[at[1] == '-' || at[1] == '+' ? 2 : 1])) {
        return at;
    }
    char *end = NULL;
    const long parsed = strtol(at + 1, &end, 10);
    *exponent = parsed < -limit ? -limit : parsed > limit ? limit : parsed;
    return end;
}

static const char *parse_in_general(const char *text, int scale, int64_t *value) {
    const bool is_negative = *text == '-';
    const char *at = text + is_negative;
    const char *point = skip_digits(at);
    const char *digits_end = *point == '.' ? skip_digits(point + 1) : point;
    if (point == at) {
        return NULL;
    }
    long exponent = 0;
    const char *end = parse_exponent(digits_end, &exponent);

    int64_t magnitude = 0;
    long whole_digits = (point - at) + exponent + scale;
    for (; whole_digits > 0 && (at < digits_end || magnitude != 0); whole_digits--) {
        const int digit = at < digits_end ? *at++ - '0' : 0;
        at += at == point && at < digits_end;
        if (magnitude >= INT64_MAX / 10) {
            return NULL;
        }
        magnitude = 10 * magnitude + digit;
    }
    magnitude += whole_digits == 0 && at < digits_end && *at >= '5';
    *value = is_negative ? -magnitude : magnitude;
    return end;
}

/* Most numbers have few enough digits to be read in one pass, with no rounding or overflow. */
const char *decimal_parse(const char *text, int scale, int64_t *value) {
    const char *at = text;
    uint64_t number = 0;
    for (; is_digit(*at); at++) {
        number = 10 * number + (uint64_t)(*at - '0');
    }
    const long digits = at - text + scale;
    const bool is_simple = at > text && digits <= (*text < '9' ? 19 : 18);
    at += *at == '.';
    for (int place = 0; place < scale; place++) {
        const bool has_digit = is_digit(*at);
        number = 10 * number + (uint64_t)(has_digit ? *at - '0' : 0);
        at += has_digit;
    }
    if (!is_simple || *at) {
        return parse_in_general(text, scale, value);
    }
    *value = (int64_t)number;
    return at;
}

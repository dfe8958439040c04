#include "support/reference.h"

#include <math.h>
#include <string.h>

/* An element is handled as its bits, in the low end of a uint64_t. */
struct layout {
    size_t bytes;
    bool is_signed;
    int mantissa_bits; /* 0 for an integer */
    int bias;
    uint64_t largest; /* the bits of the largest finite value */
    bool has_infinity;
};

static const struct layout layouts[] = {
    [RONDO_INT8] = {.bytes = 1, .is_signed = true},
    [RONDO_UINT8] = {.bytes = 1},
    [RONDO_INT32] = {.bytes = 4, .is_signed = true},
    [RONDO_UINT32] = {.bytes = 4},
    [RONDO_INT64] = {.bytes = 8, .is_signed = true},
    [RONDO_UINT64] = {.bytes = 8},
    [RONDO_FLOAT16] = {2, true, 10, 15, 0x7bff, true},
    [RONDO_FLOAT32] = {4, true, 23, 127, 0x7f7fffff, true},
    [RONDO_FLOAT64] = {8, true, 52, 1023, 0x7fefffffffffffff, true},
    [RONDO_BFLOAT16] = {2, true, 7, 127, 0x7f7f, true},
    [RONDO_FLOAT8_E4M3] = {1, true, 3, 7, 0x7e, false},
    [RONDO_FLOAT8_E5M2] = {1, true, 2, 15, 0x7b, true},
};

_Static_assert(sizeof layouts / sizeof *layouts == REFERENCE_TYPE_COUNT,
               "REFERENCE_TYPE_COUNT counts the rows of layouts");

size_t reference_type_bytes(rondo_type type) {
    return layouts[type].bytes;
}

/* ---- Bits ---- */

static uint64_t get(const struct layout *layout, const void *data, size_t index) {
    const unsigned char *element = (const unsigned char *)data + index * layout->bytes;
    uint16_t bits16;
    uint32_t bits32;
    uint64_t bits64;
    switch (layout->bytes) {
    case 1:
        return *element;
    case 2:
        memcpy(&bits16, element, sizeof bits16);
        return bits16;
    case 4:
        memcpy(&bits32, element, sizeof bits32);
        return bits32;
    default:
        memcpy(&bits64, element, sizeof bits64);
        return bits64;
    }
}

/* Drops the bits that do not fit. Every supported CPU is little-endian. */
static void put(const struct layout *layout, void *data, size_t index, uint64_t bits) {
    unsigned char *element = (unsigned char *)data + index * layout->bytes;
    switch (layout->bytes) {
    case 1:
        memcpy(element, &bits, 1);
        break;
    case 2:
        memcpy(element, &bits, 2);
        break;
    case 4:
        memcpy(element, &bits, 4);
        break;
    default:
        memcpy(element, &bits, 8);
    }
}

static bool is_float(const struct layout *layout) {
    return layout->mantissa_bits != 0;
}

static uint64_t top_bit(const struct layout *layout) {
    return (uint64_t)1 << (8 * layout->bytes - 1);
}

static uint64_t magnitude_mask(const struct layout *layout) {
    return top_bit(layout) - 1;
}

static uint64_t mantissa_mask(const struct layout *layout) {
    return ((uint64_t)1 << layout->mantissa_bits) - 1;
}

static bool is_nan(const struct layout *layout, uint64_t bits) {
    const uint64_t last_number = layout->largest + layout->has_infinity;
    return is_float(layout) && (bits & magnitude_mask(layout)) > last_number;
}

/* ---- Floating point. A double holds any value of any type exactly. ---- */

static double double_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint64_t bits_from_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static double power_of_two(int exponent) {
    return double_from_bits((uint64_t)(exponent + 1023) << 52);
}

static double decode(const struct layout *layout, uint64_t bits) {
    if (is_nan(layout, bits)) {
        return NAN;
    }
    if (layout->bytes == sizeof(double)) {
        return double_from_bits(bits);
    }
    const double sign = copysign(1, double_from_bits(bits << (64 - 8 * layout->bytes)));
    const uint64_t magnitude = bits & magnitude_mask(layout);
    if (magnitude > layout->largest) {
        return sign * INFINITY;
    }
    int exponent = (int)(magnitude >> layout->mantissa_bits);
    int significand = (int)(magnitude & mantissa_mask(layout));
    if (exponent == 0) {
        exponent = 1;
    } else {
        significand += 1 << layout->mantissa_bits;
    }
    return sign * significand * power_of_two(exponent - layout->bias - layout->mantissa_bits);
}

static uint64_t encode(const struct layout *layout, double value) {
    if (isnan(value)) {
        return magnitude_mask(layout);
    }
    if (layout->bytes == sizeof(double)) {
        return bits_from_double(value);
    }
    const uint64_t sign = signbit(value) ? top_bit(layout) : 0;
    const bool saturates = layout->bytes == 1;
    const uint64_t overflow = saturates ? layout->largest : layout->largest + 1;
    if (isinf(value)) {
        return sign | overflow;
    }
    const int lowest_exponent = 1 - layout->bias;
    int exponent = (int)(bits_from_double(fabs(value)) >> 52) - 1023;
    if (exponent < lowest_exponent) {
        exponent = lowest_exponent;
    }
    /* Count units in the last place, to nearest even. The leading 1 carries into the exponent. */
    const double units = rint(fabs(value) * power_of_two(layout->mantissa_bits - exponent));
    const uint64_t magnitude =
        ((uint64_t)(exponent - lowest_exponent) << layout->mantissa_bits) + (uint64_t)units;
    return sign | (magnitude > layout->largest ? overflow : magnitude);
}

static bool is_below(double a, double b) {
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static double combine_floats(const struct layout *layout, int op, double a, double b) {
    const bool is_double = layout->bytes == sizeof(double);
    switch (op) {
    case RONDO_MAX:
        return isnan(a) || is_below(a, b) ? b : a;
    case RONDO_MIN:
        return isnan(a) || is_below(b, a) ? b : a;
    case RONDO_PROD:
        return is_double ? a * b : (float)a * (float)b;
    default:
        return is_double ? a + b : (float)a + (float)b;
    }
}

struct reduction {
    const struct layout *layout;
    const void *const *inputs;
    int rank_count;
    int op;
    const void *scalars;
};

static double float_of_rank(const struct reduction *reduction, size_t index, int rank) {
    const struct layout *layout = reduction->layout;
    const double value = decode(layout, get(layout, reduction->inputs[rank], index));
    if (reduction->op != REFERENCE_PREMUL_SUM) {
        return value;
    }
    const double scalar = decode(layout, get(layout, reduction->scalars, (size_t)rank));
    return combine_floats(layout, RONDO_PROD, value, scalar);
}

static double float_of_ranks(const struct reduction *reduction, size_t index, int first,
                             int length) {
    if (length == 1) {
        return float_of_rank(reduction, index, first);
    }
    int split = 1;
    while (2 * split < length) {
        split *= 2;
    }
    const double left = float_of_ranks(reduction, index, first, split);
    const double right = float_of_ranks(reduction, index, first + split, length - split);
    return combine_floats(reduction->layout, reduction->op, left, right);
}

static uint64_t reduce_floats(const struct reduction *reduction, size_t index) {
    const int rank_count = reduction->rank_count;
    double value = float_of_ranks(reduction, index, 0, rank_count);
    if (reduction->op == RONDO_AVG) {
        const bool is_double = reduction->layout->bytes == sizeof(double);
        value = is_double ? value / rank_count : (float)value / (float)rank_count;
    }
    return encode(reduction->layout, value);
}

/* ---- Integers, for which order does not matter ---- */

/* Wraps to the type's width, then extends to 64 bits. */
static uint64_t extend(const struct layout *layout, uint64_t bits) {
    const size_t spare = 64 - 8 * layout->bytes;
    if (layout->is_signed) {
        return (uint64_t)((int64_t)(bits << spare) >> spare);
    }
    return bits << spare >> spare;
}

static uint64_t combine_integers(const struct layout *layout, int op, uint64_t a, uint64_t b) {
    const bool a_is_less = layout->is_signed ? (int64_t)a < (int64_t)b : a < b;
    switch (op) {
    case RONDO_MAX:
        return a_is_less ? b : a;
    case RONDO_MIN:
        return a_is_less ? a : b;
    case RONDO_PROD:
        return a * b;
    default:
        return a + b;
    }
}

static uint64_t reduce_integers(const struct reduction *reduction, size_t index) {
    const struct layout *layout = reduction->layout;
    uint64_t total = 0;
    for (int rank = 0; rank < reduction->rank_count; rank++) {
        uint64_t value = extend(layout, get(layout, reduction->inputs[rank], index));
        if (reduction->op == REFERENCE_PREMUL_SUM) {
            value *= get(layout, reduction->scalars, (size_t)rank);
        }
        total = rank == 0 ? value : combine_integers(layout, reduction->op, total, value);
    }
    if (reduction->op != RONDO_AVG) {
        return total;
    }
    if (layout->is_signed) {
        return (uint64_t)((int64_t)extend(layout, total) / reduction->rank_count);
    }
    return extend(layout, total) / (uint64_t)reduction->rank_count;
}

void reference_reduce(void *output, const void *const *inputs, int rank_count, size_t count,
                      rondo_type type, int op, const void *scalars) {
    const struct layout *layout = &layouts[type];
    const struct reduction reduction = {layout, inputs, rank_count, op, scalars};
    for (size_t i = 0; i < count; i++) {
        put(layout, output, i,
            is_float(layout) ? reduce_floats(&reduction, i) : reduce_integers(&reduction, i));
    }
}

/* ---- Test data ---- */

/* A bijection in which every output bit depends on every input bit (SplitMix64's constants). */
static uint64_t mix(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

/*
 * The index alone picks an element's theme. Awkward values of different ranks then meet each other,
 * and the share of ordinary results does not fall as ranks are added.
 */
enum theme {
    THEME_ZEROS = 1,
    THEME_SUBNORMALS,
    THEME_NOT_FINITE,
    THEME_CANCELLING,
    THEME_ANY_BITS,
    THEME_PERIOD = 37 /* the remaining themes are all ordinary */
};

static uint64_t theme_of(size_t index) {
    /* A stride that spreads the themes out, and leaves the first three elements ordinary. */
    return index * 10 % THEME_PERIOD;
}

static uint64_t exponent_field(const struct layout *layout, int exponent) {
    return (uint64_t)(exponent + layout->bias) << layout->mantissa_bits;
}

static uint64_t draw_magnitude(const struct layout *layout, uint64_t theme, uint64_t random) {
    const uint64_t mantissa = random & mantissa_mask(layout);
    const int choice = (int)(random >> 60) & 3;
    /* From 1/4 to 4, so that long products stay in range. */
    const uint64_t ordinary = exponent_field(layout, choice - 2) | mantissa;
    const uint64_t huge = layout->largest & ~mantissa_mask(layout);
    switch (theme) {
    case THEME_ZEROS:
        return 0;
    case THEME_SUBNORMALS:
        return mantissa;
    case THEME_NOT_FINITE: {
        /* Where there is an infinity, the bits after it are NaNs, both signalling and quiet. */
        const uint64_t beyond = layout->largest + 1;
        const uint64_t choices[] = {ordinary, layout->largest, beyond, beyond | mantissa};
        return choices[choice];
    }
    case THEME_CANCELLING:
        /* Whether a tiny value survives depends on when the huge ones cancel. */
        return choice < 2 ? huge : exponent_field(layout, 1 - layout->bias) | mantissa;
    case THEME_ANY_BITS:
        return random & magnitude_mask(layout);
    default:
        return ordinary;
    }
}

static uint64_t draw(const struct layout *layout, uint64_t theme, uint64_t random) {
    if (is_float(layout)) {
        const uint64_t sign = (random >> 63) * top_bit(layout);
        return sign | draw_magnitude(layout, theme, random);
    }
    if (theme == THEME_NOT_FINITE) {
        const uint64_t extremes[] = {0, top_bit(layout) - 1, top_bit(layout), UINT64_MAX};
        return extremes[random % 4];
    }
    /* A long product wraps to zero unless its factors are odd. */
    return theme % 4 == 1 ? random : random | 1;
}

void reference_fill(void *data, size_t count, rondo_type type, uint64_t seed) {
    const struct layout *layout = &layouts[type];
    const uint64_t stream = mix(seed);
    for (size_t i = 0; i < count; i++) {
        put(layout, data, i, draw(layout, theme_of(i), mix(stream + i)));
    }
}

/* ---- Comparison ---- */

static uint64_t get_with_nans_alike(const struct layout *layout, const void *data, size_t index) {
    const uint64_t bits = get(layout, data, index);
    return is_nan(layout, bits) ? magnitude_mask(layout) : bits;
}

size_t reference_first_difference(const void *a, const void *b, size_t count, rondo_type type) {
    const struct layout *layout = &layouts[type];
    for (size_t i = 0; i < count; i++) {
        if (get_with_nans_alike(layout, a, i) != get_with_nans_alike(layout, b, i)) {
            return i;
        }
    }
    return count;
}

uint64_t reference_hash(const void *data, size_t count, rondo_type type) {
    uint64_t hash = 0;
    for (size_t i = 0; i < count; i++) {
        hash = mix(hash ^ get_with_nans_alike(&layouts[type], data, i));
    }
    return hash;
}

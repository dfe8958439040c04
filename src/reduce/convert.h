/*
 * Conversions between elements and the combining precision. A vector of elements widens to one, two
 * or four vectors, its parts. Narrowing rounds to nearest even, and needs canonical NaNs.
 */
#pragma once

#include "reduce/vector.h"

enum {
    FLOAT32_MANTISSA_BITS = 23,
    FLOAT32_BIAS = 127,
    FLOAT32_MAGNITUDE = 0x7fffffff,
    FLOAT32_INFINITY = 0x7f800000
};

/* ---- Types that combine as they are ---- */

static inline void widen_nothing(vector elements, vector *parts) {
    parts[0] = elements;
}

static inline vector narrow_nothing(const vector *parts) {
    return parts[0];
}

/*
 * ---- Narrow types, converted by shifts ----
 *
 * An element stays in its 32-bit lane, so the parts are unzipped: with two of them, one has the
 * even elements and the other the odd.
 */

static inline void widen_bfloat16(vector elements, vector *parts) {
    parts[0] = elements << 16;
    parts[1] = elements & 0xffff0000;
}

/* Rounds half up, then makes even those that were ties: the ones with nothing left over. */
static inline vector narrow_bfloat16(const vector *parts) {
    const vector even = parts[0] + 0x8000;
    const vector odd = parts[1] + 0x8000;
    const vector rounded = merge_halves(even >> 16, odd);
    const uint16_vector left_over = (uint16_vector)merge_halves(even, odd << 16);
    return rounded & ~((vector)(left_over == 0) & 0x00010001);
}

/* A type with a smaller exponent than float32's. The last three fields are the bits of values. */
struct small_float {
    int bits;
    int mantissa_bits;
    int bias;
    int largest;
    int overflow; /* what too large a value becomes */
    int nan;
};

static inline vector float32_power_of_two(int exponent) {
    return splat((uint32_t)(exponent + FLOAT32_BIAS) << FLOAT32_MANTISSA_BITS);
}

static ALWAYS_INLINE vector widen_lanes(struct small_float type, vector lanes) {
    const vector sign = lanes >> (type.bits - 1) << 31;
    const int32_vector magnitude = (int32_vector)lanes & ((1 << (type.bits - 1)) - 1);

    const vector normal = ((vector)magnitude << (FLOAT32_MANTISSA_BITS - type.mantissa_bits)) +
                          float32_power_of_two(-type.bias);
    const float32_vector subnormal =
        __builtin_convertvector(magnitude, float32_vector) *
        (float32_vector)float32_power_of_two(1 - type.bias - type.mantissa_bits);
    vector value = SELECT(magnitude < (1 << type.mantissa_bits), subnormal, normal);

    /* The mantissa already tells an infinity from a NaN, and is not 0 in a type with only NaN. */
    value |= (vector)(magnitude > type.largest) & FLOAT32_INFINITY;
    return sign | value;
}

static ALWAYS_INLINE vector narrow_lanes(struct small_float type, vector value) {
    const int dropped_bits = FLOAT32_MANTISSA_BITS - type.mantissa_bits;
    const vector sign = value >> 31 << (type.bits - 1);
    const vector magnitude = value & FLOAT32_MAGNITUDE;

    const vector almost_half = splat((1U << (dropped_bits - 1)) - 1);
    const vector is_odd = (magnitude >> dropped_bits) & 1;
    const vector normal =
        (magnitude - float32_power_of_two(-type.bias) + almost_half + is_odd) >> dropped_bits;

    /* The last place of this addend is the least subnormal, so the addition does the rounding. */
    const vector addend = float32_power_of_two(1 - type.bias + dropped_bits);
    const vector subnormal = (vector)((float32_vector)magnitude + (float32_vector)addend) - addend;

    const int32_vector least_normal = (int32_vector)float32_power_of_two(1 - type.bias);
    vector lanes = SELECT((int32_vector)magnitude < least_normal, subnormal, normal);
    lanes = SELECT((int32_vector)lanes > type.overflow, splat((uint32_t)type.overflow), lanes);
    const int32_vector is_nan = (int32_vector)magnitude > FLOAT32_INFINITY;
    return SELECT(is_nan, splat((uint32_t)type.nan), sign | lanes);
}

static ALWAYS_INLINE void widen_small_float(struct small_float type, vector elements,
                                            vector *parts) {
    const int part_count = 32 / type.bits;
    UNROLLED for (int i = 0; i < part_count; i++) {
        parts[i] = widen_lanes(type, elements >> (i * type.bits));
    }
}

static ALWAYS_INLINE vector narrow_small_float(struct small_float type, const vector *parts) {
    vector elements = {0};
    const int part_count = 32 / type.bits;
    UNROLLED for (int i = 0; i < part_count; i++) {
        elements |= narrow_lanes(type, parts[i]) << (i * type.bits);
    }
    return elements;
}

/* These are long, and inlining them in every loop would only slow the build. */
#define DEFINE_SMALL_FLOAT(name, ...)                                                              \
    static NEVER_INLINE void widen_##name(vector elements, vector *parts) {                        \
        widen_small_float((struct small_float){__VA_ARGS__}, elements, parts);                     \
    }                                                                                              \
    static NEVER_INLINE vector narrow_##name(const vector *parts) {                                \
        return narrow_small_float((struct small_float){__VA_ARGS__}, parts);                       \
    }

DEFINE_SMALL_FLOAT(float8_e4m3, 8, 3, 7, .largest = 0x7e, .overflow = 0x7e, .nan = 0x7f)
DEFINE_SMALL_FLOAT(float8_e5m2, 8, 2, 15, .largest = 0x7b, .overflow = 0x7b, .nan = 0x7e)

#if HAS_FLOAT16_INSTRUCTIONS

/* The instruction set defines these two. Its parts are the low and the high half, in order. */
static inline void widen_float16(vector elements, vector *parts);
static inline vector narrow_float16(const vector *parts);

#else

DEFINE_SMALL_FLOAT(float16, 16, 10, 15, .largest = 0x7bff, .overflow = 0x7c00, .nan = 0x7e00)

#endif

/* ---- Between the order of memory and unzipped parts ---- */

static ALWAYS_INLINE void unzip_parts(vector *parts, size_t part_count) {
    unzip(&parts[0], &parts[1]);
    if (part_count == 4) {
        unzip(&parts[2], &parts[3]);
        unzip(&parts[0], &parts[2]);
        unzip(&parts[1], &parts[3]);
    }
}

static ALWAYS_INLINE void zip_parts(vector *parts, size_t part_count) {
    if (part_count == 4) {
        zip(&parts[1], &parts[3]);
        zip(&parts[0], &parts[2]);
        zip(&parts[2], &parts[3]);
    }
    zip(&parts[0], &parts[1]);
}

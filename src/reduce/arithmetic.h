/* Each type's operators on vectors in its combining precision. */
#pragma once

#include "reduce/convert.h"

typedef vector combine_function(vector left, vector right);

struct arithmetic {
    combine_function *sum;
    combine_function *prod;
    combine_function *max;
    combine_function *min;
    vector (*divide)(vector sum, int rank_count);
    void (*canonicalize)(vector *values, size_t count); /* gives every NaN the same bits */
    combine_function *bitwise_and;
    combine_function *bitwise_or;
    combine_function *bitwise_xor;
};

#define NAN_LANES(values) ((values) != (values))

static inline void canonicalize_nothing(vector *values, size_t count) {
    (void)values;
    (void)count;
}

/* NaNs are rare, and a sum keeps them: one test of it usually clears all the vectors. */
static inline void canonicalize_float32(vector *values, size_t count) {
    float32_vector sum = (float32_vector)values[0];
    UNROLLED for (size_t i = 1; i < count; i++) {
        sum += (float32_vector)values[i];
    }
    if (UNLIKELY(may_have_nan(sum))) {
        UNROLLED for (size_t i = 0; i < count; i++) {
            values[i] = SELECT(NAN_LANES((float32_vector)values[i]), splat(0x7fc00000), values[i]);
        }
    }
}

static inline void canonicalize_float64(vector *values, size_t count) {
    const uint64_vector nan = (uint64_vector){0} + 0x7ff8000000000000;
    UNROLLED for (size_t i = 0; i < count; i++) {
        values[i] = SELECT(NAN_LANES((float64_vector)values[i]), nan, values[i]);
    }
}

static inline vector bitwise_and(vector left, vector right) {
    return left & right;
}

static inline vector bitwise_or(vector left, vector right) {
    return left | right;
}

static inline vector bitwise_xor(vector left, vector right) {
    return left ^ right;
}

#define DEFINE_SUM_AND_PROD(name, lanes)                                                           \
    static inline vector name##_sum(vector left, vector right) {                                   \
        return (vector)((lanes)left + (lanes)right);                                               \
    }                                                                                              \
    static inline vector name##_prod(vector left, vector right) {                                  \
        return (vector)((lanes)left * (lanes)right);                                               \
    }

#define DEFINE_ARITHMETIC(name, canonicalize)                                                      \
    static const struct arithmetic name##_arithmetic = {name##_sum,  name##_prod,   name##_max,    \
                                                        name##_min,  name##_divide, canonicalize,  \
                                                        bitwise_and, bitwise_or,    bitwise_xor};

/*
 * Unsigned lanes wrap. `quotient` is the type to divide in: a double is exact enough for 32 bits,
 * and has vector instructions.
 */
#define DEFINE_INTEGER(name, unsigned_name, quotient)                                              \
    DEFINE_SUM_AND_PROD(name, unsigned_name##_vector)                                              \
    static inline vector name##_max(vector left, vector right) {                                   \
        return SELECT((name##_vector)left < (name##_vector)right, right, left);                    \
    }                                                                                              \
    static inline vector name##_min(vector left, vector right) {                                   \
        return SELECT((name##_vector)left < (name##_vector)right, left, right);                    \
    }                                                                                              \
    static NEVER_INLINE vector name##_divide(vector sum, int rank_count) {                         \
        name##_t lanes[VECTOR_BYTES / sizeof(name##_t)];                                           \
        store((char *)lanes, sum);                                                                 \
        for (size_t i = 0; i < COUNT_OF(lanes); i++) {                                             \
            lanes[i] = (name##_t)((quotient)lanes[i] / (quotient)rank_count);                      \
        }                                                                                          \
        return load((const char *)lanes);                                                          \
    }                                                                                              \
    DEFINE_ARITHMETIC(name, canonicalize_nothing)

/* Equal values differ at most in the sign of zero, which the bitwise operation settles. */
#define DEFINE_FLOAT_EXTREME(name, op, beats, when_equal)                                          \
    static inline vector name##_##op(vector left, vector right) {                                  \
        const name##_vector a = (name##_vector)left;                                               \
        const name##_vector b = (name##_vector)right;                                              \
        return SELECT(a == b, left when_equal right, SELECT((b beats a) | NAN_LANES(a), b, a));    \
    }

#define DEFINE_FLOAT(name, lane)                                                                   \
    DEFINE_SUM_AND_PROD(name, name##_vector)                                                       \
    DEFINE_FLOAT_EXTREME(name, max, >, &)                                                          \
    DEFINE_FLOAT_EXTREME(name, min, <, |)                                                          \
    static inline vector name##_divide(vector sum, int rank_count) {                               \
        return (vector)((name##_vector)sum / (lane)rank_count);                                    \
    }                                                                                              \
    DEFINE_ARITHMETIC(name, canonicalize_##name)

DEFINE_INTEGER(int8, uint8, float)
DEFINE_INTEGER(uint8, uint8, float)
DEFINE_INTEGER(int16, uint16, float)
DEFINE_INTEGER(uint16, uint16, float)
DEFINE_INTEGER(int32, uint32, double)
DEFINE_INTEGER(uint32, uint32, double)
DEFINE_INTEGER(int64, uint64, int64_t)
DEFINE_INTEGER(uint64, uint64, uint64_t)
DEFINE_FLOAT(float32, float)
DEFINE_FLOAT(float64, double)

/*
 * (a + bi)(c + di) is (ac - bd) + (ad + bc)i: `left`'s real parts times `right`, plus its imaginary
 * parts times `right` swapped, of which the real ones are negated. A part has `width` 32-bit lanes.
 */
#define DEFINE_COMPLEX(name, part, width)                                                          \
    static inline vector name##_prod(vector left, vector right) {                                  \
        const vector signs = {LANES(REAL_SIGN_##width)};                                           \
        const vector straight = part##_prod(SHUFFLE(left, left, REAL_LANE_##width), right);        \
        const vector crossed = part##_prod(SHUFFLE(left, left, IMAGINARY_LANE_##width),            \
                                           SHUFFLE(right, right, SWAPPED_LANE_##width));           \
        return part##_sum(straight, crossed ^ signs);                                              \
    }                                                                                              \
    static const struct arithmetic name##_arithmetic = {.prod = name##_prod,                       \
                                                        .canonicalize = canonicalize_##part};

#define REAL_LANE_1(i) ((i) & ~1)
#define REAL_LANE_2(i) ((i) & ~2)
#define IMAGINARY_LANE_1(i) ((i) | 1)
#define IMAGINARY_LANE_2(i) ((i) | 2)
#define SWAPPED_LANE_1(i) ((i) ^ 1)
#define SWAPPED_LANE_2(i) ((i) ^ 2)
#define REAL_SIGN_1(i) ((i) % 2 == 0 ? 0x80000000 : 0)
#define REAL_SIGN_2(i) ((i) % 4 == 1 ? 0x80000000 : 0)

DEFINE_COMPLEX(complex64, float32, 1)
DEFINE_COMPLEX(complex128, float64, 2)

/* How a type's elements reach their arithmetic, and come back. */
struct codec {
    const struct arithmetic *arithmetic;
    void (*widen)(vector elements, vector *parts);
    vector (*narrow)(const vector *parts);
    bool unzips; /* its parts are not in the order of memory */
};

static const struct codec codecs[] = {
    [RONDO_INT8] = {&int8_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_UINT8] = {&uint8_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_INT32] = {&int32_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_UINT32] = {&uint32_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_INT64] = {&int64_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_UINT64] = {&uint64_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_FLOAT16] = {&float32_arithmetic, widen_float16, narrow_float16,
                       !HAS_FLOAT16_INSTRUCTIONS},
    [RONDO_FLOAT32] = {&float32_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_FLOAT64] = {&float64_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_BFLOAT16] = {&float32_arithmetic, widen_bfloat16, narrow_bfloat16, true},
    [RONDO_FLOAT8_E4M3] = {&float32_arithmetic, widen_float8_e4m3, narrow_float8_e4m3, true},
    [RONDO_FLOAT8_E5M2] = {&float32_arithmetic, widen_float8_e5m2, narrow_float8_e5m2, true},
    [RONDO_INT16] = {&int16_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_UINT16] = {&uint16_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_COMPLEX64] = {&complex64_arithmetic, widen_nothing, narrow_nothing, false},
    [RONDO_COMPLEX128] = {&complex128_arithmetic, widen_nothing, narrow_nothing, false},
};

_Static_assert(COUNT_OF(codecs) == TYPE_COUNT, "each type but bool has a row in codecs");

/* Floats as a GPU has them. Of those with 8 and 16 bits, the kernels need only conversions. */
#pragma once

#include <bit>
#include <stdint.h>
#include <string.h>
#include <type_traits>
#include <utility>

inline bool isnan(double value) {
    return value != value;
}

/* Unlike the C library's, these take -0 as less than +0, and pass over signalling NaNs too. */
template <class T> inline T lesser(T a, T b) {
    return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

template <class T> inline T greater(T a, T b) {
    return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

inline double fmin(double a, double b) {
    return lesser(a, b);
}

inline double fmax(double a, double b) {
    return greater(a, b);
}

/* Its arithmetic gives only one NaN, where a CPU's passes on that of either operand. */
struct Float32 {
    float value;

    Float32() = default;

    Float32(float result) : value(result == result ? result : std::bit_cast<float>(INT32_MAX)) {
    }

    friend Float32 operator+(Float32 a, Float32 b) {
        return a.value + b.value;
    }
    friend Float32 operator-(Float32 a, Float32 b) {
        return a.value - b.value;
    }
    friend Float32 operator*(Float32 a, Float32 b) {
        return a.value * b.value;
    }
    friend Float32 operator/(Float32 a, Float32 b) {
        return a.value / b.value;
    }
    friend Float32 fmin(Float32 a, Float32 b) {
        return lesser(a.value, b.value);
    }
    friend Float32 fmax(Float32 a, Float32 b) {
        return greater(a.value, b.value);
    }
};

/* `largest` is the bits of the largest finite value. Beyond it lie infinity, if any, and NaNs. */
template <class Bits, int mantissa_bits, uint32_t largest, bool saturates> struct NarrowFloat {
    static constexpr int sign_position = 8 * sizeof(Bits) - 1;
    static constexpr uint32_t nan = (1U << sign_position) - 1;
    static constexpr uint32_t bias = nan >> (mantissa_bits + 1);
    static constexpr int dropped_bits = 23 - mantissa_bits;
    static constexpr uint32_t change_of_bias = (127 - bias) << 23;
    static constexpr uint32_t smallest_normal = change_of_bias + (1U << 23);
    static constexpr uint32_t float_infinity = 0xffU << 23;
    /* Floats from this one on are as far apart as the subnormals of this type. */
    static constexpr uint32_t subnormal_base = smallest_normal + (dropped_bits << 23);

    Bits bits;

    NarrowFloat() = default;

    explicit NarrowFloat(Float32 value) {
        const uint32_t wide = std::bit_cast<uint32_t>(value);
        bits = Bits(wide >> 31 << sign_position | narrow(wide << 1 >> 1));
    }

    explicit operator Float32() const {
        return std::bit_cast<float>(uint32_t(bits >> sign_position) << 31 | widen(bits & nan));
    }

    /* To nearest even. */
    static uint32_t narrow(uint32_t magnitude) {
        if (magnitude > float_infinity) {
            return nan;
        }
        if (magnitude < smallest_normal) {
            const float sum =
                std::bit_cast<float>(magnitude) + std::bit_cast<float>(subnormal_base);
            return std::bit_cast<uint32_t>(sum) - subnormal_base;
        }
        const uint32_t half = (1U << (dropped_bits - 1)) - 1 + (magnitude >> dropped_bits & 1);
        const uint32_t rounded = (magnitude - change_of_bias + half) >> dropped_bits;
        return rounded <= largest ? rounded : largest + !saturates;
    }

    static uint32_t widen(uint32_t magnitude) {
        if (magnitude > largest) {
            const bool is_infinite = magnitude % (1U << mantissa_bits) == 0;
            return is_infinite ? float_infinity : ~0U >> 1;
        }
        if (magnitude < 1U << mantissa_bits) {
            const float sum = std::bit_cast<float>(subnormal_base + magnitude);
            return std::bit_cast<uint32_t>(sum - std::bit_cast<float>(subnormal_base));
        }
        return (magnitude << dropped_bits) + change_of_bias;
    }
};

using __half = NarrowFloat<uint16_t, 10, 0x7bff, false>;
using __nv_bfloat16 = NarrowFloat<uint16_t, 7, 0x7f7f, false>;
using __nv_fp8_e4m3 = NarrowFloat<uint8_t, 3, 0x7e, true>;
using __nv_fp8_e5m2 = NarrowFloat<uint8_t, 2, 0x7b, true>;

/* The standard headers that kernels use are included above, since they must not see this. */
#define float Float32

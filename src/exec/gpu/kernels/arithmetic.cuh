/* The bit contract on a GPU: the types, and how one thread's elements are combined. */
#pragma once

#include "transport/gpu/limits.h"
#include "util/types.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <type_traits>

template <class Element> struct Integer {
    using Stored = Element;
    using Wide = Element;
    using Wrapping = std::conditional_t<sizeof(Element) == 8, uint64_t, uint32_t>;

    static __device__ Wide widen(Stored value) {
        return value;
    }
    static __device__ Stored narrow(Wide value) {
        return value;
    }
    static __device__ Wide add(Wide a, Wide b) {
        return Wide(Wrapping(a) + Wrapping(b));
    }
    static __device__ Wide multiply(Wide a, Wide b) {
        return Wide(Wrapping(a) * Wrapping(b));
    }
    static __device__ Wide smaller(Wide a, Wide b) {
        return a < b ? a : b;
    }
    static __device__ Wide larger(Wide a, Wide b) {
        return a < b ? b : a;
    }
};

/* The build forbids fused multiply-add. The GPU's min and max treat NaN and -0 as promised. */
template <class Element, class Precision> struct Float {
    using Stored = Element;
    using Wide = Precision;

    static __device__ Wide widen(Stored value) {
        return Wide(value);
    }
    /* To nearest even. The fp8 types saturate. */
    static __device__ Stored narrow(Wide value) {
        /* Only doubles pass a NaN's payload on, and whose depends on how a loop was compiled. */
        if constexpr (std::is_same_v<Wide, double>) {
            return isnan(value) ? __longlong_as_double(INT64_MAX) : value;
        }
        return Stored(value);
    }
    static __device__ Wide add(Wide a, Wide b) {
        return a + b;
    }
    static __device__ Wide multiply(Wide a, Wide b) {
        return a * b;
    }
    static __device__ Wide smaller(Wide a, Wide b) {
        return fmin(a, b);
    }
    static __device__ Wide larger(Wide a, Wide b) {
        return fmax(a, b);
    }
};

/* Named as in the table of types. */
namespace types {
using int8 = Integer<int8_t>;
using uint8 = Integer<uint8_t>;
using int16 = Integer<int16_t>;
using uint16 = Integer<uint16_t>;
using int32 = Integer<int32_t>;
using uint32 = Integer<uint32_t>;
using int64 = Integer<int64_t>;
using uint64 = Integer<uint64_t>;
using float16 = Float<__half, float>;
using float32 = Float<float, float>;
using float64 = Float<double, double>;
using bfloat16 = Float<__nv_bfloat16, float>;
using float8_e4m3 = Float<__nv_fp8_e4m3, float>;
using float8_e5m2 = Float<__nv_fp8_e5m2, float>;
} // namespace types

/* Calls `action` with an object of the class of a type that is not complex. */
template <class Action> __device__ __forceinline__ void for_type(int type, Action action) {
#define TYPE_CASE(constant, name, ...)                                                             \
    case constant:                                                                                 \
        return action(types::name());

    switch (type) { FOR_EACH_REAL_TYPE(TYPE_CASE) }
}

__device__ __forceinline__ uint8_t combine_bits(uint8_t a, uint8_t b, int op) {
    return op == OP_AND ? a & b : op == OP_OR ? a | b : a ^ b;
}

/* One factor of a complex product, which is the only operator that needs both parts at once. */
template <class Part> struct ComplexFactor {
    typename Part::Wide real;
    typename Part::Wide imaginary;

    __device__ __forceinline__ ComplexFactor times(const ComplexFactor &right) const {
        return {real * right.real - imaginary * right.imaginary,
                real * right.imaginary + imaginary * right.real};
    }
};

/* The elements of `Count` words, in the combining precision. */
template <class Type, class Word, int Count> struct Pack {
    using Stored = typename Type::Stored;
    using Wide = typename Type::Wide;
    static constexpr int word_length = sizeof(Word) / sizeof(Stored);
    static constexpr int length = Count * word_length;

    Wide values[length];

    __device__ __forceinline__ void widen(int index, Word word) {
        Stored stored[word_length];
        memcpy(stored, &word, sizeof word);
#pragma unroll
        for (int i = 0; i < word_length; i++) {
            values[index * word_length + i] = Type::widen(stored[i]);
        }
    }

    __device__ __forceinline__ Word narrow(int index) const {
        Stored stored[word_length];
#pragma unroll
        for (int i = 0; i < word_length; i++) {
            stored[i] = Type::narrow(values[index * word_length + i]);
        }
        Word word;
        memcpy(&word, stored, sizeof word);
        return word;
    }

    __device__ __forceinline__ void multiply(Wide factor) {
#pragma unroll
        for (int i = 0; i < length; i++) {
            values[i] = Type::multiply(values[i], factor);
        }
    }

    __device__ __forceinline__ void scale(const uint64_t &scalar) {
        multiply(Type::widen(*reinterpret_cast<const Stored *>(&scalar)));
    }

    /* A division is long code, so a loop makes it. For a power of two, a product is as exact. */
    __device__ __forceinline__ void divide(int rank_count) {
        if (std::is_floating_point_v<Wide> && (rank_count & (rank_count - 1)) == 0) {
            multiply(Wide(1) / Wide(rank_count));
            return;
        }
        Pack copy = *this;
#pragma unroll 1
        for (int i = 0; i < length; i++) {
            copy.values[i] = Wide(copy.values[i] / Wide(rank_count));
        }
        *this = copy;
    }

    template <class Function>
    __device__ __forceinline__ void apply(const Pack &right, Function function) {
#pragma unroll
        for (int i = 0; i < length; i++) {
            values[i] = function(values[i], right.values[i]);
        }
    }

    __device__ __forceinline__ void combine(const Pack &right, int op) {
        /* Only bytes get the bitwise operators: see lower_op. */
        if constexpr (std::is_same_v<Type, types::uint8>) {
            if (op >= OP_AND) {
                return apply(right, [op](Wide a, Wide b) { return combine_bits(a, b, op); });
            }
        }
        if (op == OP_PROD) {
            apply(right, Type::multiply);
        } else if (op == OP_MAX) {
            apply(right, Type::larger);
        } else if (op == OP_MIN) {
            apply(right, Type::smaller);
        } else {
            apply(right, Type::add);
        }
    }
};

/*
 * Up to `Width` sources from `first`, which is 2 or 4, with all their loads in flight together. A
 * reader's `fetch` starts to load a source, and its `unpack` makes a pack of that.
 */
template <int Width, class Reader>
__device__ __forceinline__ auto combine_few(const Reader &reader, int first, int count, int op) {
    decltype(reader.fetch(0)) fetched[Width] = {};
#pragma unroll
    for (int i = 0; i < Width; i++) {
        if (i < count) {
            fetched[i] = reader.fetch(first + i);
        }
    }
    auto left = reader.unpack(first, fetched[0]);
    if (count > 1) {
        left.combine(reader.unpack(first + 1, fetched[1]), op);
    }
    if constexpr (Width == 4) {
        if (count > 2) {
            auto right = reader.unpack(first + 2, fetched[2]);
            if (count > 3) {
                right.combine(reader.unpack(first + 3, fetched[3]), op);
            }
            left.combine(right, op);
        }
    }
    return left;
}

/* Fours merge as a binary counter carries, which is the contract's order. */
template <class Reader>
__device__ __forceinline__ auto combine_all(const Reader &reader, int count, int op) {
    using Packed = decltype(reader.unpack(0, reader.fetch(0)));
    Packed pending[6]; /* at each level, 2^level fours that await their right neighbour */
    static_assert(GPU_MOST_SOURCES <= 4 << 6, "the levels are enough");
    const int last = (count - 1) / 4;
    for (int four = 0;; four++) {
        Packed right = combine_few<4>(reader, 4 * four, count - 4 * four, op);
        int level = 0;
#pragma unroll 1
        for (; four >> level != 0 && (four == last || (four >> level & 1)); level++) {
            if (four >> level & 1) {
                Packed left = pending[level];
                left.combine(right, op);
                right = left;
            }
        }
        if (four == last) {
            return right;
        }
        pending[level] = right;
    }
}

/* The same order for complex factors, which a reader's `read` gives one at a time. */
template <class Reader>
__device__ __forceinline__ auto multiply_all(const Reader &reader, int count) {
    decltype(reader.read(0)) pending[8];
    static_assert(GPU_MOST_SOURCES <= 1 << 8, "the levels are enough");
#pragma unroll 1
    for (int source = 0;; source++) {
        const bool is_last = source == count - 1;
        auto right = reader.read(source);
        int level = 0;
#pragma unroll 1
        for (; source >> level != 0 && (is_last || (source >> level & 1)); level++) {
            if (source >> level & 1) {
                right = pending[level].times(right);
            }
        }
        if (is_last) {
            return right;
        }
        pending[level] = right;
    }
}

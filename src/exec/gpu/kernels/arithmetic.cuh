/* The bit contract on a GPU: one block combines or copies one slice of a step. */
#pragma once

#include "exec/gpu/kernels/protocol.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <type_traits>

/* In shared memory. */
struct Slice {
    const char *sources[GPU_MAX_RANKS];
    char *destinations[GPU_MAX_RANKS]; /* NULL where the data is in place already */
    uint64_t scalars[GPU_MAX_RANKS];
    int source_count;
    int destination_count;
    unsigned misalignment; /* the bits, below 16, in which the addresses differ */
};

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

template <int Bytes> struct WordOf;
template <> struct WordOf<1> { using Type = uint8_t; };
template <> struct WordOf<2> { using Type = uint16_t; };
template <> struct WordOf<4> { using Type = uint32_t; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };

/* One thread's `Length` consecutive elements. */
template <class Type, int Length> struct Pack {
    using Stored = typename Type::Stored;
    using Wide = typename Type::Wide;
    using Word = typename WordOf<Length * sizeof(Stored)>::Type;

    Wide values[Length];

    static __device__ __forceinline__ Pack unpack(Word word, int op, const uint64_t &scalar) {
        Stored stored[Length];
        memcpy(stored, &word, sizeof word);
        Pack pack;
#pragma unroll
        for (int i = 0; i < Length; i++) {
            pack.values[i] = Type::widen(stored[i]);
        }
        if (op == OP_PREMUL_SUM) {
            const Wide factor = Type::widen(*reinterpret_cast<const Stored *>(&scalar));
#pragma unroll
            for (int i = 0; i < Length; i++) {
                pack.values[i] = Type::multiply(pack.values[i], factor);
            }
        }
        return pack;
    }

    template <class Function>
    __device__ __forceinline__ void apply(const Pack &right, Function function) {
#pragma unroll
        for (int i = 0; i < Length; i++) {
            values[i] = function(values[i], right.values[i]);
        }
    }

    __device__ __forceinline__ void combine(const Pack &right, int op) {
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

    __device__ __forceinline__ Word finish(int op, int rank_count) {
        if (op == OP_AVG) {
#pragma unroll
            for (int i = 0; i < Length; i++) {
                values[i] = Wide(values[i] / Wide(rank_count));
            }
        }
        Stored stored[Length];
#pragma unroll
        for (int i = 0; i < Length; i++) {
            stored[i] = Type::narrow(values[i]);
        }
        Word word;
        memcpy(&word, stored, sizeof word);
        return word;
    }
};

/* Up to four sources from `first`, with all their loads in flight together. */
template <class Packed>
__device__ __forceinline__ Packed combine_four(const Slice &slice, int first, size_t offset,
                                               int op) {
    using Word = typename Packed::Word;
    const int count = slice.source_count - first;
    Word words[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (i < count) {
            words[i] = __ldcg(reinterpret_cast<const Word *>(slice.sources[first + i] + offset));
        }
    }
    const uint64_t *scalars = slice.scalars + first;
    Packed left = Packed::unpack(words[0], op, scalars[0]);
    if (count > 1) {
        left.combine(Packed::unpack(words[1], op, scalars[1]), op);
    }
    if (count > 2) {
        Packed right = Packed::unpack(words[2], op, scalars[2]);
        if (count > 3) {
            right.combine(Packed::unpack(words[3], op, scalars[3]), op);
        }
        left.combine(right, op);
    }
    return left;
}

/* Fours merge as a binary counter carries, which is the contract's order. */
template <class Packed>
__device__ __forceinline__ Packed combine_all(const Slice &slice, size_t offset, int op) {
    Packed pending[4]; /* at each level, 2^level fours that await their right neighbour */
    static_assert(GPU_MAX_RANKS <= 4 << 4, "the levels are enough");
    const int last = (slice.source_count - 1) / 4;
    for (int four = 0;; four++) {
        Packed right = combine_four<Packed>(slice, 4 * four, offset, op);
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

template <class Word>
__device__ __forceinline__ void store_all(const Slice &slice, size_t offset, Word word) {
#pragma unroll 1
    for (int i = 0; i < slice.destination_count; i++) {
        if (slice.destinations[i]) {
            __stcg(reinterpret_cast<Word *>(slice.destinations[i] + offset), word);
        }
    }
}

/* The bytes of a slice that wide words can cover: from `start` up to `end`. */
struct Body {
    unsigned start;
    unsigned end;

    __device__ Body(const Slice &slice, unsigned bytes, unsigned word_bytes) {
        const unsigned head = -reinterpret_cast<uintptr_t>(slice.sources[0]) % word_bytes;
        start = slice.misalignment % word_bytes == 0 && head < bytes ? head : bytes;
        end = bytes - (bytes - start) % word_bytes;
    }

    /* Numbers the bytes before and after the body as if they were adjacent. */
    __device__ unsigned around(unsigned index) const {
        return index < start ? index : index + (end - start);
    }
};

struct Reducer {
    template <class Type>
    static __device__ void reduce(const Slice &slice, unsigned bytes, int op) {
        constexpr unsigned element_bytes = sizeof(typename Type::Stored);
        /* Sixteen widened bytes would not fit the registers. */
        using Many = Pack<Type, element_bytes == 1 ? 8 : 16 / element_bytes>;
        using One = Pack<Type, 1>;
        constexpr unsigned word_bytes = sizeof(typename Many::Word);

        const Body body(slice, bytes, word_bytes);
        for (unsigned at = body.start + threadIdx.x * word_bytes; at < body.end;
             at += blockDim.x * word_bytes) {
            store_all(slice, at, combine_all<Many>(slice, at, op).finish(op, slice.source_count));
        }
        for (unsigned i = threadIdx.x * element_bytes; body.around(i) < bytes;
             i += blockDim.x * element_bytes) {
            const unsigned at = body.around(i);
            store_all(slice, at, combine_all<One>(slice, at, op).finish(op, slice.source_count));
        }
    }

    static __device__ void run(const Slice &slice, unsigned bytes, const gpu_job &job) {
#define REDUCE_CASE(constant, name, ...)                                                           \
    case constant:                                                                                 \
        return reduce<types::name>(slice, bytes, job.op);

        switch (job.type) { FOR_EACH_TYPE(REDUCE_CASE) }
    }
};

struct Copier {
    template <class Word>
    static __device__ __forceinline__ void copy_in(const Slice &slice, unsigned bytes) {
        constexpr unsigned in_flight = 4;
        constexpr unsigned stride = GPU_BLOCK_THREADS * sizeof(Word);
        const char *source = slice.sources[0];
        const Body body(slice, bytes, sizeof(Word));
        for (unsigned at = body.start + threadIdx.x * sizeof(Word); at < body.end;
             at += in_flight * stride) {
            Word words[in_flight] = {};
#pragma unroll
            for (unsigned i = 0; i < in_flight; i++) {
                if (at + i * stride < body.end) {
                    words[i] = __ldcg(reinterpret_cast<const Word *>(source + at + i * stride));
                }
            }
#pragma unroll
            for (unsigned i = 0; i < in_flight; i++) {
                if (at + i * stride < body.end) {
                    store_all(slice, at + i * stride, words[i]);
                }
            }
        }
        const unsigned at = body.around(threadIdx.x);
        if (at < bytes) {
            store_all(slice, at, __ldcg(reinterpret_cast<const uint8_t *>(source + at)));
        }
    }

    static __device__ void copy(const Slice &slice, unsigned bytes) {
        if (slice.misalignment == 0) {
            copy_in<uint4>(slice, bytes);
        } else if (slice.misalignment % 4 == 0) {
            copy_in<uint32_t>(slice, bytes);
        } else if (slice.misalignment % 2 == 0) {
            copy_in<uint16_t>(slice, bytes);
        } else {
            copy_in<uint8_t>(slice, bytes);
        }
    }

    static __device__ void run(const Slice &slice, unsigned bytes, const gpu_job &) {
        copy(slice, bytes);
    }
};

/* The whole block calls it. */
__device__ inline void copy_bytes(Slice &slice, uint64_t to, uint64_t from, unsigned bytes) {
    __syncthreads();
    if (threadIdx.x == 0) {
        slice.sources[0] = reinterpret_cast<const char *>(from);
        slice.destinations[0] = reinterpret_cast<char *>(to);
        slice.destination_count = 1;
        slice.misalignment = (to ^ from) % 16;
    }
    __syncthreads();
    Copier::copy(slice, bytes);
}

/* A block copies or combines one chunk of a step. */
#pragma once

#include "exec/gpu/kernels/arithmetic.cuh"
#include "exec/gpu/kernels/shared_words.cuh"

/* What an operand's memory is like. From inline_flag_bit on, it is the flag of an inline slot. */
enum Access : uint32_t {
    ACCESS_BUFFER,  /* the user's, which is not worth keeping in the cache */
    ACCESS_SCALED,  /* the same, as an input of PreMulSum */
    ACCESS_SLOT,    /* or scratch */
    ACCESS_WIDENED, /* a slot or scratch with partial results that are wider than the elements */
    inline_flag_bit = 1U << 31
};

struct alignas(16) Location {
    uint64_t address;
    uint32_t access;
};

/* A header follows its inline data closely, so only a sender that was cut off takes this long. */
constexpr uint32_t most_inline_polls = 1 << 23;

constexpr unsigned warp_threads = 32;

/* A warp takes a part of a move at a time. The pointers are to shared memory. */
struct Move {
    const Location *locations; /* the sources, then the destinations */
    int source_count;
    int destination_count;
    unsigned bytes;     /* of elements, not of wider partial results */
    unsigned alignment; /* of all the operands; 1 if any is inline */
    unsigned warp;      /* counted from the one that takes the first part */
    bool has_widened;   /* operands */
    int op;
    int divisor; /* 0 unless this finishes an average */
    const uint64_t *scalar;
    uint8_t *is_torn; /* set if inline data does not come */

    __device__ __forceinline__ const Location &destination(int index) const {
        return locations[source_count + index];
    }

    /* The leading bytes that suit words of this size. */
    __device__ __forceinline__ unsigned bytes_in_words(unsigned word_bytes) const {
        return alignment >= word_bytes ? bytes - bytes % word_bytes : 0;
    }

    __device__ __forceinline__ unsigned thread() const {
        return warp * warp_threads + threadIdx.x % warp_threads;
    }
};

/* Slots are read past every cache that their writer does not reach. */
template <class Word> __device__ __forceinline__ Word load_from(Location from, unsigned offset) {
    const Word *word = reinterpret_cast<const Word *>(from.address + offset);
    return from.access < ACCESS_SLOT ? __ldcs(word) : __ldcv(word);
}

template <class Word>
__device__ __forceinline__ void store_to(Location to, unsigned offset, Word value) {
    Word *word = reinterpret_cast<Word *>(to.address + offset);
    to.access < ACCESS_SLOT ? __stcs(word, value) : __stcg(word, value);
}

/* ---- Vectors: a thread has `Count` of them in flight ---- */

template <class Word, int Count> struct Vectors {
    struct Fetched {
        Word words[Count];
    };

    const Move &move;
    unsigned offset;
    unsigned end;

    static constexpr unsigned stride = warp_threads * sizeof(Word);
    static constexpr unsigned part_bytes = Count * stride;

    template <class Action>
    static __device__ __forceinline__ void for_each(const Move &move, unsigned end, Action action) {
        const unsigned first = move.warp * part_bytes + threadIdx.x % warp_threads * sizeof(Word);
#pragma unroll 1
        for (unsigned offset = first; offset < end;
             offset += blockDim.x / warp_threads * part_bytes) {
            action(Vectors{move, offset, end});
        }
    }

    __device__ __forceinline__ bool has(int index) const {
        return index * stride < end - offset;
    }

    __device__ __forceinline__ Fetched fetch(int source) const {
        Location from = move.locations[source];
        from.address += offset;
        Fetched fetched = {};
#pragma unroll
        for (int i = 0; i < Count; i++) {
            if (has(i)) {
                fetched.words[i] = load_from<Word>(from, i * stride);
            }
        }
        return fetched;
    }

    __device__ __forceinline__ void store(Location to, const Fetched &fetched) const {
        to.address += offset;
#pragma unroll
        for (int i = 0; i < Count; i++) {
            if (has(i)) {
                store_to(to, i * stride, fetched.words[i]);
            }
        }
    }
};

/* ---- Lines: 8 bytes for each thread, at any alignment, inline or not ---- */

/* `offset` counts the data alone, which takes half of an inline slot. */
__device__ __forceinline__ void store_inline(Location to, unsigned offset, uint2 data) {
    const uint64_t flag = uint64_t(to.access) << 32;
    store_pair(to.address + 2 * offset, {flag | data.x, flag | data.y});
}

__device__ __forceinline__ uint4 fetch_inline(Location from, unsigned offset) {
    return __ldcv(reinterpret_cast<const uint4 *>(from.address + 2 * offset));
}

/* `line` is what a fetch has given. */
__device__ __forceinline__ uint2 await_inline(Location from, unsigned offset, uint4 line,
                                              uint8_t &is_torn) {
#pragma unroll 1
    for (uint32_t polls = 0; RARELY(line.y != from.access || line.w != from.access); polls++) {
        if (polls == most_inline_polls) {
            is_torn = true;
            break;
        }
        const ulonglong2 pair = load_pair(from.address + 2 * offset);
        memcpy(&line, &pair, sizeof line);
    }
    return {line.x, line.z};
}

struct Line {
    const Move &move;
    unsigned offset;

    static __device__ __forceinline__ unsigned stride() {
        return blockDim.x * sizeof(uint2);
    }

    __device__ __forceinline__ unsigned bytes() const {
        return min(move.bytes - offset, unsigned(sizeof(uint2)));
    }

    __device__ __forceinline__ bool has_two_words(Location location) const {
        return location.access <= ACCESS_SLOT && bytes() == sizeof(uint2) &&
               location.address % sizeof(uint32_t) == 0;
    }

    /* It has no loop, so that several sources' loads can be in flight together. */
    __device__ __forceinline__ uint4 fetch(int source) const {
        const Location from = move.locations[source];
        const uint32_t *words = reinterpret_cast<const uint32_t *>(from.address + offset);
        uint4 line = {};
        if (from.access >= inline_flag_bit) {
            line = fetch_inline(from, offset);
        }
        if (has_two_words(from)) {
            line.x = __ldcv(words);
            line.z = __ldcv(words + 1);
        }
        return line;
    }

    __device__ __forceinline__ uint2 data_of(int source, uint4 line) const {
        const Location from = move.locations[source];
        if (from.access >= inline_flag_bit) {
            return await_inline(from, offset, line, *move.is_torn);
        }
        if (has_two_words(from)) {
            return {line.x, line.z};
        }
        const uint8_t *from_bytes = reinterpret_cast<const uint8_t *>(from.address + offset);
        uint64_t value = 0;
#pragma unroll 1
        for (unsigned i = 0; i < bytes(); i++) {
            value |= uint64_t(__ldcv(from_bytes + i)) << 8 * i;
        }
        return {uint32_t(value), uint32_t(value >> 32)};
    }

    __device__ __forceinline__ void store(Location to, uint2 data) const {
        if (to.access >= inline_flag_bit) {
            store_inline(to, offset, data);
        } else if (bytes() == sizeof(uint2) && to.address % sizeof(uint2) == 0) {
            store_to(to, offset, data);
        } else if (bytes() == sizeof(uint2) && to.address % sizeof(uint32_t) == 0) {
            store_to(to, offset, data.x);
            store_to(to, offset + 4, data.y);
        } else {
            const uint64_t value = uint64_t(data.y) << 32 | data.x;
#pragma unroll 1
            for (unsigned i = 0; i < bytes(); i++) {
                store_to(to, offset + i, uint8_t(value >> 8 * i));
            }
        }
    }
};

/* ---- Copying ---- */

/* A destination that is the source already holds the data. */
template <class Store> __device__ __forceinline__ void to_each_copy(const Move &move, Store store) {
#pragma unroll 1
    for (int i = 0; i < move.destination_count; i++) {
        if (move.destination(i).address != move.locations[0].address) {
            store(move.destination(i));
        }
    }
}

/* Returns how many bytes that has copied. */
template <class Word, int Count>
__device__ __forceinline__ unsigned copy_vectors(const Move &move) {
    const unsigned end = move.bytes_in_words(sizeof(Word));
    Vectors<Word, Count>::for_each(move, end, [&](const auto &vectors) {
        const auto fetched = vectors.fetch(0);
        to_each_copy(move, [&](Location to) { vectors.store(to, fetched); });
    });
    return end;
}

__device__ __forceinline__ void copy_move(const Move &move) {
    if (move.destination_count == 1 && move.destination(0).address == move.locations[0].address) {
        return;
    }
    unsigned copied = 0;
    if (move.alignment >= sizeof(uint4)) {
        copied = copy_vectors<uint4, 8>(move);
    } else if (move.alignment >= sizeof(uint32_t)) {
        copied = copy_vectors<uint32_t, 16>(move);
    } else if (move.alignment >= sizeof(uint16_t)) {
        copied = copy_vectors<uint16_t, 16>(move);
    }
#pragma unroll 1
    for (unsigned offset = copied + move.thread() * sizeof(uint2); offset < move.bytes;
         offset += Line::stride()) {
        const Line line{move, offset};
        const uint2 data = line.data_of(0, line.fetch(0));
        to_each_copy(move, [&](Location to) { line.store(to, data); });
    }
}

/* ---- Combining ---- */

template <class Type, class Word, int Count> struct VectorReader : Vectors<Word, Count> {
    using Fetched = typename Vectors<Word, Count>::Fetched;
    using Packed = Pack<Type, Word, Count>;

    __device__ __forceinline__ Packed unpack(int source, const Fetched &fetched) const {
        Packed pack;
#pragma unroll
        for (int i = 0; i < Count; i++) {
            pack.widen(i, fetched.words[i]);
        }
        if (this->move.locations[source].access == ACCESS_SCALED) {
            pack.scale(*this->move.scalar);
        }
        return pack;
    }

    __device__ __forceinline__ void finish(Packed pack) const {
        if (this->move.divisor) {
            pack.divide(this->move.divisor);
        }
        Fetched result;
#pragma unroll
        for (int i = 0; i < Count; i++) {
            result.words[i] = pack.narrow(i);
        }
#pragma unroll 1
        for (int i = 0; i < this->move.destination_count; i++) {
            this->store(this->move.destination(i), result);
        }
    }
};

/* A word of a type of two bytes, which takes a whole vector where it is widened. */
template <class Type, int Count> struct WideningReader : Vectors<uint2, Count> {
    using Packed = Pack<Type, uint2, Count>;

    struct Fetched {
        uint4 words[Count];
    };

    __device__ __forceinline__ unsigned offset_of(int index) const {
        return this->offset + index * this->stride;
    }

    __device__ __forceinline__ Fetched fetch(int source) const {
        const Location from = this->move.locations[source];
        Fetched fetched = {};
#pragma unroll
        for (int i = 0; i < Count; i++) {
            if (this->has(i) && from.access == ACCESS_WIDENED) {
                fetched.words[i] = load_from<uint4>(from, 2 * offset_of(i));
            } else if (this->has(i)) {
                const uint2 word = load_from<uint2>(from, offset_of(i));
                fetched.words[i].x = word.x;
                fetched.words[i].y = word.y;
            }
        }
        return fetched;
    }

    __device__ __forceinline__ Packed unpack(int source, const Fetched &fetched) const {
        const uint32_t access = this->move.locations[source].access;
        Packed pack;
        if (access == ACCESS_WIDENED) {
            memcpy(&pack, &fetched, sizeof pack);
            return pack;
        }
#pragma unroll
        for (int i = 0; i < Count; i++) {
            pack.widen(i, {fetched.words[i].x, fetched.words[i].y});
        }
        if (access == ACCESS_SCALED) {
            pack.scale(*this->move.scalar);
        }
        return pack;
    }

    __device__ __forceinline__ void finish(Packed pack) const {
        if (this->move.divisor) {
            pack.divide(this->move.divisor);
        }
        Fetched widened;
        memcpy(&widened, &pack, sizeof pack);
#pragma unroll 1
        for (int index = 0; index < this->move.destination_count; index++) {
            const Location to = this->move.destination(index);
#pragma unroll
            for (int i = 0; i < Count; i++) {
                if (this->has(i) && to.access == ACCESS_WIDENED) {
                    store_to(to, 2 * offset_of(i), widened.words[i]);
                } else if (this->has(i)) {
                    store_to(to, offset_of(i), pack.narrow(i));
                }
            }
        }
    }
};

/* Slots are padded, so the wider form of a line is always whole. */
template <class Type> struct LineReader : Line {
    using Packed = Pack<Type, uint2, 1>;
    static constexpr unsigned widening = sizeof(Packed) / sizeof(uint2);

    __device__ __forceinline__ Packed unpack(int source, uint4 line) const {
        const Location from = move.locations[source];
        Packed pack;
        if (widening > 1 && from.access == ACCESS_WIDENED) {
            uint2 words[widening];
#pragma unroll
            for (unsigned i = 0; i < widening; i++) {
                words[i] = load_from<uint2>(from, offset * widening + i * sizeof(uint2));
            }
            memcpy(&pack, words, sizeof pack);
            return pack;
        }
        pack.widen(0, data_of(source, line));
        if (from.access == ACCESS_SCALED) {
            pack.scale(*move.scalar);
        }
        return pack;
    }

    __device__ __forceinline__ void finish(Packed pack) const {
        if (move.divisor) {
            pack.divide(move.divisor);
        }
        const uint2 result = pack.narrow(0);
#pragma unroll 1
        for (int index = 0; index < move.destination_count; index++) {
            const Location to = move.destination(index);
            if (widening == 1 || to.access != ACCESS_WIDENED) {
                store(to, result);
                continue;
            }
            uint2 words[widening];
            memcpy(words, &pack, sizeof pack);
#pragma unroll
            for (unsigned i = 0; i < widening; i++) {
                store_to(to, offset * widening + i * sizeof(uint2), words[i]);
            }
        }
    }
};

template <class Type, class Word, int Count>
__device__ __forceinline__ void combine_vectors(const Move &move, unsigned end) {
    Vectors<Word, Count>::for_each(move, end, [&](const auto &vectors) {
        const VectorReader<Type, Word, Count> reader{vectors};
        reader.finish(combine_all(reader, move.source_count, move.op));
    });
}

/* Each loop is much code, so only sums of the types that models train in have further ones. */
template <class Type>
constexpr bool is_trained_in = std::is_same_v<typename Type::Wide, float> &&
                               sizeof(typename Type::Stored) > 1;

template <class Type> __device__ __forceinline__ void combine_as(const Move &move) {
    constexpr size_t element_bytes = sizeof(typename Type::Stored);
    constexpr bool is_common = is_trained_in<Type>;
    unsigned vector_bytes = move.has_widened ? 0 : move.bytes_in_words(sizeof(uint4));
    const bool adds = move.op == OP_SUM || move.op == OP_AVG;
    if (is_common && adds && move.source_count == 2) {
        Vectors<uint4, 4>::for_each(move, vector_bytes, [&](const auto &vectors) {
            const VectorReader<Type, uint4, 4> reader{vectors};
            reader.finish(combine_few<2>(reader, 0, 2, OP_SUM));
        });
    } else {
        /* Sixteen widened bytes would not fit the registers. */
        using Word = std::conditional_t<element_bytes == 1, uint2, uint4>;
        combine_vectors<Type, Word, is_common ? 2 : 1>(move, vector_bytes);
    }
    if constexpr (is_common && element_bytes == 2) {
        if (RARELY(move.has_widened)) {
            vector_bytes = move.bytes_in_words(sizeof(uint2));
            Vectors<uint2, 2>::for_each(move, vector_bytes, [&](const auto &vectors) {
                const WideningReader<Type, 2> reader{vectors};
                reader.finish(combine_all(reader, move.source_count, move.op));
            });
        }
    }
#pragma unroll 1
    for (unsigned offset = vector_bytes + move.thread() * sizeof(uint2); offset < move.bytes;
         offset += Line::stride()) {
        const LineReader<Type> reader{{move, offset}};
        reader.finish(combine_all(reader, move.source_count, move.op));
    }
}

/* A thread takes one complex number, as one line or two. */
template <class Part> struct ComplexReader {
    using Factor = ComplexFactor<Part>;
    static constexpr unsigned line_count = sizeof(Factor) / sizeof(uint2);

    const Move &move;
    unsigned offset;

    __device__ __forceinline__ Line line(unsigned index) const {
        return {move, offset + index * unsigned(sizeof(uint2))};
    }

    __device__ __forceinline__ Factor read(int source) const {
        uint2 words[line_count];
#pragma unroll
        for (unsigned i = 0; i < line_count; i++) {
            words[i] = line(i).data_of(source, line(i).fetch(source));
        }
        Factor factor;
        memcpy(&factor, words, sizeof factor);
        return factor;
    }

    __device__ __forceinline__ void finish(Factor product) const {
        product = {Part::narrow(product.real), Part::narrow(product.imaginary)};
        uint2 words[line_count];
        memcpy(words, &product, sizeof product);
#pragma unroll 1
        for (int index = 0; index < move.destination_count; index++) {
#pragma unroll
            for (unsigned i = 0; i < line_count; i++) {
                line(i).store(move.destination(index), words[i]);
            }
        }
    }
};

/* Complex products are rare, so this loop is short rather than fast. */
template <class Part> __device__ __forceinline__ void multiply_complex(const Move &move) {
    constexpr unsigned bytes = sizeof(ComplexFactor<Part>);
#pragma unroll 1
    for (unsigned offset = move.thread() * bytes; offset < move.bytes;
         offset += blockDim.x * bytes) {
        const ComplexReader<Part> reader{move, offset};
        reader.finish(multiply_all(reader, move.source_count));
    }
}

__device__ __forceinline__ void combine_move(const Move &move, int type) {
    if (RARELY(type == RONDO_COMPLEX64)) {
        return multiply_complex<types::float32>(move);
    }
    if (RARELY(type == RONDO_COMPLEX128)) {
        return multiply_complex<types::float64>(move);
    }
    for_type(type, [&](auto traits) { combine_as<decltype(traits)>(move); });
}

/* The whole block calls it. These bytes are a NaN in every floating-point type. */
__device__ inline void fill_as_failed(uint64_t address, size_t bytes) {
    const size_t head = min(bytes, size_t(-address % sizeof(uint4)));
    const size_t tail = head + (bytes - head) / sizeof(uint4) * sizeof(uint4);
    for (size_t offset = head + threadIdx.x * sizeof(uint4); offset < tail;
         offset += blockDim.x * sizeof(uint4)) {
        at_address<uint4>(address + offset) = {~0U, ~0U, ~0U, ~0U};
    }
    if (threadIdx.x < head) {
        at_address<uint8_t>(address + threadIdx.x) = 0xff;
    }
    if (tail + threadIdx.x < bytes) {
        at_address<uint8_t>(address + tail + threadIdx.x) = 0xff;
    }
}

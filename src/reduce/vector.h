/* Vectors of VECTOR_BYTES bytes, which the including file defines, and moving them about. */
#pragma once

#include "reduce/reduce.h"
#include "util/util.h"

#include <stdint.h>
#include <string.h>

/* With a sanitizer's checks in them, specialised loops would take minutes to compile. */
#if defined(REDUCE_UNSPECIALIZED)
#define ALWAYS_INLINE inline
#define INLINES_ALL
#define UNROLLED
#else
#define ALWAYS_INLINE FORCED_INLINE
#define INLINES_ALL __attribute__((flatten))
#define UNROLLED _Pragma("GCC unroll 4")
#endif
#define NEVER_INLINE __attribute__((noinline))

#define VECTOR_OF(lane) lane __attribute__((vector_size(VECTOR_BYTES)))
typedef VECTOR_OF(int8_t) int8_vector;
typedef VECTOR_OF(uint8_t) uint8_vector;
typedef VECTOR_OF(int16_t) int16_vector;
typedef VECTOR_OF(uint16_t) uint16_vector;
typedef VECTOR_OF(int32_t) int32_vector;
typedef VECTOR_OF(uint32_t) uint32_vector;
typedef VECTOR_OF(int64_t) int64_vector;
typedef VECTOR_OF(uint64_t) uint64_vector;
typedef VECTOR_OF(float) float32_vector;
typedef VECTOR_OF(double) float64_vector;

/* Bits of any meaning. */
typedef uint32_vector vector;

static inline vector splat(uint32_t word) {
    return (vector){0} + word;
}

/* A macro, so that the compiler still sees the comparison that made the mask. */
#define SELECT(mask, if_set, if_clear)                                                             \
    ((vector)(((mask) & (__typeof__(mask))(if_set)) | (~(mask) & (__typeof__(mask))(if_clear))))

static inline vector load(const char *address) {
    vector value;
    memcpy(&value, address, sizeof value);
    return value;
}

static inline void store(char *address, vector value) {
    memcpy(address, &value, sizeof value);
}

/* Each instruction set defines these two. A store past the cache needs an aligned address. */
static inline void stream(char *address, vector value);
static inline bool may_have_nan(float32_vector values);

static ALWAYS_INLINE void store_all(char *address, const vector *values, size_t count,
                                    bool streaming) {
    if (streaming) {
        UNROLLED for (size_t i = 0; i < count; i++) {
            stream(address + i * VECTOR_BYTES, values[i]);
        }
    } else {
        UNROLLED for (size_t i = 0; i < count; i++) {
            store(address + i * VECTOR_BYTES, values[i]);
        }
    }
}

/* How far the first streaming destination is from the start of a cache line, or 0. */
static inline size_t bytes_before_streaming(const struct reduce_destination *destinations,
                                            int destination_count) {
    for (int i = 0; i < destination_count; i++) {
        if (destinations[i].streaming) {
            return -(uintptr_t)destinations[i].data % CACHE_LINE;
        }
    }
    return 0;
}

/* A line that is streamed only in part has to be read first, and all later stores would wait. */
static FORCED_INLINE void prefetch_ragged_ends(const struct reduce_destination *destinations,
                                               int destination_count, size_t bytes) {
    for (int i = 0; i < destination_count; i++) {
        const char *end = (const char *)destinations[i].data + bytes;
        if (destinations[i].streaming && (uintptr_t)end % CACHE_LINE != 0) {
            __builtin_prefetch(end - 1, 1);
        }
    }
}

/* ---- Pieces: the low bytes of a vector, a power of two of them ---- */

static inline uint64_t load_word(const char *address, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, address, bytes);
    return word;
}

/* Built in registers: loading a vector that was just stored in parts would stall. */
static inline vector load_piece(const char *address, size_t bytes) {
    if (bytes == 8) {
        return (vector)(uint64_vector){load_word(address, 8)};
    }
    if (bytes >= VECTOR_BYTES) {
        return load(address);
    }
#if VECTOR_BYTES > 32
    if (bytes == 32) {
        return (vector)(uint64_vector){load_word(address, 8), load_word(address + 8, 8),
                                       load_word(address + 16, 8), load_word(address + 24, 8)};
    }
#endif
    if (bytes == 16) {
        return (vector)(uint64_vector){load_word(address, 8), load_word(address + 8, 8)};
    }
    if (bytes == 4) {
        return (vector)(uint64_vector){load_word(address, 4)};
    }
    return (vector)(uint64_vector){bytes == 2 ? load_word(address, 2) : load_word(address, 1)};
}

static inline void store_piece(char *address, vector value, size_t bytes) {
    if (bytes == 8) {
        memcpy(address, &value, 8);
    } else if (bytes >= VECTOR_BYTES) {
        store(address, value);
#if VECTOR_BYTES > 32
    } else if (bytes == 32) {
        memcpy(address, &value, 32);
#endif
    } else if (bytes == 16) {
        memcpy(address, &value, 16);
    } else if (bytes == 4) {
        memcpy(address, &value, 4);
    } else if (bytes == 2) {
        memcpy(address, &value, 2);
    } else {
        memcpy(address, &value, 1);
    }
}

/* ---- Shuffles of 32-bit lanes ---- */

#define LANES_4(index, i) index(i), index((i) + 1), index((i) + 2), index((i) + 3)
#if VECTOR_BYTES == 16
#define LANES(index) LANES_4(index, 0)
#elif VECTOR_BYTES == 32
#define LANES(index) LANES_4(index, 0), LANES_4(index, 4)
#else
#define LANES(index) LANES_4(index, 0), LANES_4(index, 4), LANES_4(index, 8), LANES_4(index, 12)
#endif

/* Lane i of the result is lane index(i) of a followed by b. */
#if defined(__clang__)
#define SHUFFLE(a, b, index) __builtin_shufflevector(a, b, LANES(index))
#else
#define SHUFFLE(a, b, index) __builtin_shuffle(a, b, (__typeof__(a)){LANES(index)})
#endif

#define LANE_COUNT (VECTOR_BYTES / 4)
#define EVEN_LANE(i) (2 * (i))
#define ODD_LANE(i) (2 * (i) + 1)
#define LOW_ZIP_LANE(i) ((i) / 2 + (i) % 2 * LANE_COUNT)
#define HIGH_ZIP_LANE(i) (LOW_ZIP_LANE(i) + LANE_COUNT / 2)

#define MERGED_HALVES(i) 2 * (i), 2 * (i) + 1 + 2 * LANE_COUNT

/* Each lane's low half from one vector, and its high half from the other. */
static inline vector merge_halves(vector low, vector high) {
#if VECTOR_BYTES == 32
    /* AVX2 has a blend for this, but no bitwise select. */
    return (vector)SHUFFLE((uint16_vector)low, (uint16_vector)high, MERGED_HALVES);
#else
    return (low & 0xffff) | (high & 0xffff0000);
#endif
}

/* Leaves the pair's even lanes in a, and its odd lanes in b. */
static inline void unzip(vector *a, vector *b) {
    const vector even = SHUFFLE(*a, *b, EVEN_LANE);
    *b = SHUFFLE(*a, *b, ODD_LANE);
    *a = even;
}

/* Undoes unzip. */
static inline void zip(vector *a, vector *b) {
    const vector low = SHUFFLE(*a, *b, LOW_ZIP_LANE);
    *b = SHUFFLE(*a, *b, HIGH_ZIP_LANE);
    *a = low;
}

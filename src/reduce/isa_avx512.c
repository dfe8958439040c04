/* AVX-512 F, BW, DQ and VL. Its bfloat16 conversion flushes subnormals, so it goes unused. */
#include "reduce/reduce.h"

#if defined(__x86_64__)

#include <immintrin.h>

#define VECTOR_BYTES 64
#define HAS_FLOAT16_INSTRUCTIONS 1
#include "reduce/kernels.h"

static inline void stream(char *address, vector value) {
    _mm512_stream_si512((__m512i *)address, (__m512i)value);
}

static inline bool may_have_nan(float32_vector values) {
    return _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q) != 0;
}

static inline void widen_float16(vector elements, vector *parts) {
    parts[0] = (vector)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)elements));
    parts[1] = (vector)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)elements, 1));
}

static inline vector narrow_float16(const vector *parts) {
    const __m256i low_half = _mm512_cvtps_ph((__m512)parts[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i high_half = _mm512_cvtps_ph((__m512)parts[1], _MM_FROUND_TO_NEAREST_INT);
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(low_half), high_half, 1);
}

const struct reduce_kernels reduce_avx512 = KERNELS("avx512");

/* Intel's `rep movsb`, which libc uses, writes whole lines without fetching them first. */
static void copy_on_intel(const void *source, const struct reduce_destination *destinations,
                          int destination_count, size_t bytes) {
    bool suits_libc = bytes >= SMALLEST_LONG_COPY;
    for (int i = 0; suits_libc && i < destination_count; i++) {
        suits_libc = !destinations[i].streaming;
    }
    if (!suits_libc) {
        copy_bytes(source, destinations, destination_count, bytes);
        return;
    }
    for (int i = 0; i < destination_count; i++) {
        memmove(destinations[i].data, source, bytes);
    }
}

/* A Xeon's shared cache is little faster than its memory. */
const struct reduce_kernels reduce_avx512_on_intel =
    TUNED_KERNELS("avx512", copy_on_intel, 4 * MIB);

#endif

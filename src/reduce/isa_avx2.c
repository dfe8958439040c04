/* AVX2 with F16C. */
#include "reduce/reduce.h"

#if defined(__x86_64__)

#include <immintrin.h>

#define VECTOR_BYTES 32
#define HAS_FLOAT16_INSTRUCTIONS 1
#include "reduce/kernels.h"

static inline void stream(char *address, vector value) {
    _mm256_stream_si256((__m256i *)address, (__m256i)value);
}

static inline bool may_have_nan(float32_vector values) {
    return _mm256_movemask_ps(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)) != 0;
}

static inline void widen_float16(vector elements, vector *parts) {
    __m128i halves[2];
    memcpy(halves, &elements, sizeof halves);
    parts[0] = (vector)_mm256_cvtph_ps(halves[0]);
    parts[1] = (vector)_mm256_cvtph_ps(halves[1]);
}

static inline vector narrow_float16(const vector *parts) {
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph((__m256)parts[1], _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)parts[0], _MM_FROUND_TO_NEAREST_INT));
}

const struct reduce_kernels reduce_avx2 = KERNELS("avx2");

#endif

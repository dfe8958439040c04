/* NEON, which every AArch64 CPU has. */
#include "reduce/reduce.h"

#if defined(__aarch64__)

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define HAS_FLOAT16_INSTRUCTIONS 1
#include "reduce/kernels.h"

/* Arm's cores notice a long run of stores by themselves, and stop allocating lines for it. */
static inline void stream(char *address, vector value) {
    store(address, value);
}

static inline bool may_have_nan(float32_vector values) {
    return vminvq_u32(vceqq_f32((float32x4_t)values, (float32x4_t)values)) == 0;
}

static inline void widen_float16(vector elements, vector *parts) {
    parts[0] = (vector)vcvt_f32_f16(vget_low_f16((float16x8_t)elements));
    parts[1] = (vector)vcvt_high_f32_f16((float16x8_t)elements);
}

static inline vector narrow_float16(const vector *parts) {
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)parts[0]), (float32x4_t)parts[1]);
}

const struct reduce_kernels reduce_neon = KERNELS("neon");

#endif

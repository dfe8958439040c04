/* NEON, which every AArch64 CPU has. */
#include "reduce/isa.h"

#if defined(__aarch64__)

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define HAS_FLOAT16_INSTRUCTIONS 1
#include "reduce/kernels.h"

/* Arm's cores notice a long run of stores by themselves, and stop allocating lines for it. */
static inline void stream(char *address, vector value) {
    store(address, value);
}

static inline void widen_float16(vector elements, vector *parts) {
    parts[0] = (vector)vcvt_f32_f16(vget_low_f16((float16x8_t)elements));
    parts[1] = (vector)vcvt_high_f32_f16((float16x8_t)elements);
}

static inline vector round_float16(vector low, vector high) {
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

const struct reduce_kernels reduce_neon = KERNELS("neon");

#endif

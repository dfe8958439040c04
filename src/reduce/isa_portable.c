/* Whatever the compiler makes of short vectors on the architecture's baseline. */
#include "reduce/reduce.h"

#define VECTOR_BYTES 16
#define HAS_FLOAT16_INSTRUCTIONS 0
#include "reduce/kernels.h"

static inline void stream(char *address, vector value) {
    store(address, value);
}

static inline bool may_have_nan(float32_vector values) {
    return __builtin_isnan((values[0] + values[1]) + (values[2] + values[3]));
}

const struct reduce_kernels reduce_portable = KERNELS("portable");

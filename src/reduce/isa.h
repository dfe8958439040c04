/* The kernels of each instruction set. Only those of the build's architecture are defined. */
#ifndef RONDO_REDUCE_ISA_H
#define RONDO_REDUCE_ISA_H

#include "reduce/reduce.h"

extern const struct reduce_kernels reduce_portable;
extern const struct reduce_kernels reduce_avx2;
extern const struct reduce_kernels reduce_avx512;
extern const struct reduce_kernels reduce_avx512_on_intel;
extern const struct reduce_kernels reduce_neon;

#endif

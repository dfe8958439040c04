/* Arithmetic on host memory under the bit contract, for each instruction set. */
#pragma once

#include "config/settings.h"
#include "util/types.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct reduce_source {
    const void *data;
    enum form form; /* FORM_INPUT or FORM_PARTIAL */
};

struct reduce_destination {
    void *data;
    bool streaming; /* it will not be read soon: write past the cache */
};

/*
 * Combines the sources, element by element, in the contract's order, and writes every destination.
 * Buffers need only the alignment of their elements. A destination may be the very same address as
 * a source whose elements are as wide; no other overlap is allowed.
 */
struct reduce_task {
    const struct reduce_source *sources;
    const struct reduce_destination *destinations;
    int source_count;           /* at least 1 */
    int destination_count;      /* at least 1 */
    enum form destination_form; /* FORM_PARTIAL or FORM_RESULT */
    size_t count;               /* may be 0 */
    int rank_count;             /* OP_AVG divides a FORM_RESULT by this */
    uint64_t scalar;            /* its low bits are OP_PREMUL_SUM's factor for FORM_INPUT sources */
};

/*
 * The caller's floating-point modes have no effect and are left as they were. Streaming stores are
 * not fenced: see reduce_fence.
 */
typedef void reduce_function(const struct reduce_task *task);

/* Copies to every destination. None overlaps the source. */
typedef void copy_function(const void *source, const struct reduce_destination *destinations,
                           int destination_count, size_t bytes);

struct reduce_kernels {
    const char *name;
    size_t cache_bytes; /* of output that one core can write and still read back cheaply */
    copy_function *copy;
    reduce_function *reduce[TYPE_COUNT][OP_COPY]; /* for what lower_op gives */
};

/* Only those of the build's architecture are defined. */
extern const struct reduce_kernels reduce_portable;
extern const struct reduce_kernels reduce_avx2;
extern const struct reduce_kernels reduce_avx512;
extern const struct reduce_kernels reduce_avx512_on_intel;
extern const struct reduce_kernels reduce_neon;

/* ISA_AUTO gives the fastest. NULL if this build or this CPU lacks the instruction set. */
const struct reduce_kernels *reduce_kernels_for(enum isa isa);

/* Orders this thread's streaming stores before its later stores. */
static inline void reduce_fence(void) {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}

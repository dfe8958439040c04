/* What ranks must agree on for a call, in 16 bytes. Kernels include this file too. */
#ifndef RONDO_LINK_SIGNATURE_H
#define RONDO_LINK_SIGNATURE_H

#include "base/types.h"

#include <stdint.h>

struct signature {
    uint64_t count;
    uint32_t call;  /* collectives are numbered from 1 on a communicator, transfers on their pair */
    uint32_t shape; /* 4 bits each of kind, type and operator, then the root */
};

static inline uint32_t signature_shape(enum kind kind, rondo_type type, enum op op, int root) {
    return (uint32_t)kind | (uint32_t)type << 4 | (uint32_t)op << 8 | (uint32_t)root << 12;
}

static inline enum kind signature_kind(const struct signature *signature) {
    return (enum kind)((signature->shape & 15) % KIND_COUNT);
}

static inline int signature_root(const struct signature *signature) {
    return (int)(signature->shape >> 12);
}

static inline bool signature_equal(const struct signature *a, const struct signature *b) {
    return a->count == b->count && a->call == b->call && a->shape == b->shape;
}

/* Call numbers wrap. */
static inline bool call_is_before(uint32_t a, uint32_t b) {
    return (int32_t)(a - b) < 0;
}

struct text;

/* Adds, say, "reduce of 1024 float32 (sum, root 2)". */
void signature_describe(const struct signature *signature, struct text *text);

/* Writes, say, "call 7 (barrier)" or "recv 2 (transfer of 4 int8)". */
void signature_name_call(const struct signature *signature, enum kind kind, char *name,
                         size_t bytes);

/* The name of the first field, other than the call number, in which they differ. */
const char *signature_difference(const struct signature *a, const struct signature *b);

#endif

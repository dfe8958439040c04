/* What ranks must agree on for a call, in 16 bytes. Kernels include this file too. */
#pragma once

#include "util/types.h"

#include <stdint.h>

#ifdef __CUDACC__
#define SIGNATURE_FUNCTION __host__ __device__ static inline
#else
#define SIGNATURE_FUNCTION static inline
#endif

struct signature {
    uint64_t count;
    uint32_t call;  /* collectives are numbered from 1 on a communicator, transfers on their pair */
    uint32_t shape; /* the kind, the type, the operator and the root, from the low bits up */
};

enum {
    SHAPE_TYPE_SHIFT = 4,
    SHAPE_OP_SHIFT = 9,
    SHAPE_ROOT_SHIFT = 13,
    SHAPE_TYPE_MASK = (1 << SHAPE_OP_SHIFT) - (1 << SHAPE_TYPE_SHIFT),
    SHAPE_OP_MASK = (1 << SHAPE_ROOT_SHIFT) - (1 << SHAPE_OP_SHIFT)
};

static inline uint32_t signature_shape(enum kind kind, rondo_type type, enum op op, int root) {
    return (uint32_t)kind | (uint32_t)type << SHAPE_TYPE_SHIFT | (uint32_t)op << SHAPE_OP_SHIFT |
           (uint32_t)root << SHAPE_ROOT_SHIFT;
}

static inline enum kind signature_kind(const struct signature *signature) {
    return (enum kind)((signature->shape & 15) % KIND_COUNT);
}

static inline int signature_root(const struct signature *signature) {
    return (int)(signature->shape >> SHAPE_ROOT_SHIFT);
}

static inline bool signature_equal(const struct signature *a, const struct signature *b) {
    return a->count == b->count && a->call == b->call && a->shape == b->shape;
}

SIGNATURE_FUNCTION unsigned signature_type(const struct signature *signature) {
    return (signature->shape & SHAPE_TYPE_MASK) >> SHAPE_TYPE_SHIFT;
}

SIGNATURE_FUNCTION unsigned signature_op(const struct signature *signature) {
    return (signature->shape & SHAPE_OP_MASK) >> SHAPE_OP_SHIFT;
}

SIGNATURE_FUNCTION bool type_is_byte(unsigned type) {
    return type == RONDO_INT8 || type == RONDO_UINT8;
}

/* Where data is only moved, a byte type matches any other. The sizes must still be equal. */
SIGNATURE_FUNCTION bool moved_types_match(unsigned a, unsigned b) {
    return a == b || type_is_byte(a) || type_is_byte(b);
}

/* Kernels cannot read type_table, so this has an octal digit for each type: log2 of its size. */
#define TYPE_BYTES_DIGIT(constant, name, bytes, ...)                                               \
    | (uint64_t)(((bytes) > 1) + ((bytes) > 2) + ((bytes) > 4) + ((bytes) > 8)) << 3 * (constant)

SIGNATURE_FUNCTION uint64_t signature_bytes(const struct signature *signature) {
    const uint64_t digits = 0 FOR_EACH_TYPE(TYPE_BYTES_DIGIT);
    const unsigned type = signature_type(signature);
    return signature->count << (type < TYPE_COUNT ? digits >> 3 * type & 7 : 0);
}

/* Of their shapes. */
SIGNATURE_FUNCTION bool signature_only_types_differ(const struct signature *a,
                                                    const struct signature *b) {
    return ((a->shape ^ b->shape) & ~(uint32_t)SHAPE_TYPE_MASK) == 0;
}

/*
 * Whether two ranks' calls go together, whatever their numbers. It is not transitive: a byte type
 * agrees with two types that do not agree with each other.
 */
SIGNATURE_FUNCTION bool signature_agrees(const struct signature *a, const struct signature *b) {
    if (a->shape == b->shape) {
        return a->count == b->count;
    }
    const bool only_moves = signature_op(a) == OP_COPY;
    return signature_only_types_differ(a, b) && only_moves &&
           moved_types_match(signature_type(a), signature_type(b)) &&
           signature_bytes(a) == signature_bytes(b);
}

/*
 * Whether a message belongs to our call. If we have a byte type and it has another, ours takes that
 * on, so that the ranks which we pass the data to are held to its type.
 */
bool signature_accept(struct signature *ours, const struct signature *theirs);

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

/* The name of the first field, other than the call number, in which they disagree. */
const char *signature_difference(const struct signature *a, const struct signature *b);

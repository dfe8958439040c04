/* The tables of data types, operators and collectives. Kernels include this file too. */
#pragma once

#include "rondo.h"

#include <stdbool.h>
#include <stddef.h>

/*
 * Columns: constant, name, bytes, bytes of a partial result, whether it is floating-point.
 * docs/internals/changing.md says what else a new type needs.
 */
#define FOR_EACH_REAL_TYPE(X)                                                                      \
    X(RONDO_INT8, int8, 1, 1, false)                                                               \
    X(RONDO_UINT8, uint8, 1, 1, false)                                                             \
    X(RONDO_INT32, int32, 4, 4, false)                                                             \
    X(RONDO_UINT32, uint32, 4, 4, false)                                                           \
    X(RONDO_INT64, int64, 8, 8, false)                                                             \
    X(RONDO_UINT64, uint64, 8, 8, false)                                                           \
    X(RONDO_FLOAT16, float16, 2, 4, true)                                                          \
    X(RONDO_FLOAT32, float32, 4, 4, true)                                                          \
    X(RONDO_FLOAT64, float64, 8, 8, true)                                                          \
    X(RONDO_BFLOAT16, bfloat16, 2, 4, true)                                                        \
    X(RONDO_FLOAT8_E4M3, float8_e4m3, 1, 4, true)                                                  \
    X(RONDO_FLOAT8_E5M2, float8_e5m2, 1, 4, true)                                                  \
    X(RONDO_INT16, int16, 2, 2, false)                                                             \
    X(RONDO_UINT16, uint16, 2, 2, false)

/* These and bool borrow most of their arithmetic: see lower_op. */
#define FOR_EACH_COMPLEX_TYPE(X)                                                                   \
    X(RONDO_COMPLEX64, complex64, 8, 8, true)                                                      \
    X(RONDO_COMPLEX128, complex128, 16, 16, true)

#define FOR_EACH_TYPE(X)                                                                           \
    FOR_EACH_REAL_TYPE(X)                                                                          \
    X(RONDO_BOOL, bool, 1, 1, false)                                                               \
    FOR_EACH_COMPLEX_TYPE(X)

/* Up to OP_AVG, these have their public values. OP_COPY only moves data. */
#define FOR_EACH_OP(X)                                                                             \
    X(OP_SUM, sum)                                                                                 \
    X(OP_PROD, prod)                                                                               \
    X(OP_MAX, max)                                                                                 \
    X(OP_MIN, min)                                                                                 \
    X(OP_AVG, avg)                                                                                 \
    X(OP_PREMUL_SUM, premul_sum)                                                                   \
    X(OP_AND, and)                                                                                 \
    X(OP_OR, or)                                                                                   \
    X(OP_XOR, xor)                                                                                 \
    X(OP_COPY, copy)

/* How many elements a buffer holds: none, `count`, or `count` for each rank. */
enum extent {
    EXTENT_NONE,
    EXTENT_COUNT,
    EXTENT_COUNT_PER_RANK
};

/* Which buffer, if any, only the root has. */
enum rooted {
    ROOTED_NOT,
    ROOTED_INPUT,
    ROOTED_OUTPUT
};

/* Columns: constant, name, input, output, root, whether it reduces. */
#define FOR_EACH_COLLECTIVE(X)                                                                     \
    X(KIND_ALL_REDUCE, all_reduce, EXTENT_COUNT, EXTENT_COUNT, ROOTED_NOT, true)                   \
    X(KIND_REDUCE_SCATTER, reduce_scatter, EXTENT_COUNT_PER_RANK, EXTENT_COUNT, ROOTED_NOT, true)  \
    X(KIND_REDUCE, reduce, EXTENT_COUNT, EXTENT_COUNT, ROOTED_OUTPUT, true)                        \
    X(KIND_ALL_GATHER, all_gather, EXTENT_COUNT, EXTENT_COUNT_PER_RANK, ROOTED_NOT, false)         \
    X(KIND_BROADCAST, broadcast, EXTENT_COUNT, EXTENT_COUNT, ROOTED_INPUT, false)                  \
    X(KIND_GATHER, gather, EXTENT_COUNT, EXTENT_COUNT_PER_RANK, ROOTED_OUTPUT, false)              \
    X(KIND_SCATTER, scatter, EXTENT_COUNT_PER_RANK, EXTENT_COUNT, ROOTED_INPUT, false)             \
    X(KIND_ALL_TO_ALL, all_to_all, EXTENT_COUNT_PER_RANK, EXTENT_COUNT_PER_RANK, ROOTED_NOT,       \
      false)                                                                                       \
    X(KIND_BARRIER, barrier, EXTENT_NONE, EXTENT_NONE, ROOTED_NOT, false)

/* A transfer is a send with its receive. */
#define FOR_EACH_KIND(X)                                                                           \
    FOR_EACH_COLLECTIVE(X)                                                                         \
    X(KIND_SEND, send, EXTENT_COUNT, EXTENT_NONE, ROOTED_NOT, false)                               \
    X(KIND_RECV, recv, EXTENT_NONE, EXTENT_COUNT, ROOTED_NOT, false)

#define FIRST_COLUMN(constant, ...) constant,

enum op {
    FOR_EACH_OP(FIRST_COLUMN) OP_COUNT
};

/* The kind of an operation. */
enum kind {
    FOR_EACH_KIND(FIRST_COLUMN) KIND_COUNT
};

#define PLACE_OF_TYPE(constant, ...) PLACE_OF_##constant,

enum {
    FOR_EACH_TYPE(PLACE_OF_TYPE) TYPE_COUNT,
    COLLECTIVE_COUNT = KIND_SEND,
    /* So many of the first rows can be reached through the drop-in, and all go together. */
    NCCL_TYPE_COUNT = RONDO_INT16,
    NCCL_OP_COUNT = OP_AND
};

static inline bool op_is_built_in(rondo_op op) {
    return op >= RONDO_SUM && op <= RONDO_XOR;
}

static inline enum op op_built_in(rondo_op op) {
    return (enum op)(op < RONDO_AND ? op : op - RONDO_AND + OP_AND);
}

static inline bool kind_is_transfer(enum kind kind) {
    return kind == KIND_SEND || kind == KIND_RECV;
}

/* What a buffer holds in the course of a reduction. Data that is only moved is all FORM_INPUT. */
enum form {
    FORM_INPUT,   /* one rank's elements, as the caller gave them */
    FORM_PARTIAL, /* some ranks' elements combined, in the combining precision */
    FORM_RESULT   /* finished elements */
};

struct type_info {
    const char *name;
    size_t bytes;
    size_t partial_bytes;
    bool is_float;
};

struct kind_info {
    const char *name;
    enum extent input;
    enum extent output;
    enum rooted rooted;
    bool reduces;
};

extern const struct type_info type_table[TYPE_COUNT];
extern const struct kind_info kind_table[KIND_COUNT];
extern const char *const op_names[OP_COUNT];

static inline bool type_is_complex(rondo_type type) {
    return type == RONDO_COMPLEX64 || type == RONDO_COMPLEX128;
}

/* Whether a reduction can have the two together. */
bool type_takes_op(rondo_type type, enum op op);

/* The arithmetic that an executor runs. An element of the call may be several of its elements. */
struct lowered_op {
    rondo_type type;
    enum op op;
};

/*
 * Bitwise operators and bool work on bytes, and a complex sum on its parts. That spares each
 * executor most loops for them.
 */
struct lowered_op lower_op(rondo_type type, enum op op);

/* Bus bandwidth over algorithm bandwidth, as nccl-tests defines it. */
double kind_bus_factor(enum kind kind, int rank_count);

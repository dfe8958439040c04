/* The tables of data types, operators and collectives. Kernels include this file too. */
#pragma once

#include "rondo.h"

#include <stdbool.h>
#include <stddef.h>

/*
 * Columns: constant, name, bytes, bytes of a partial result, whether it is floating-point.
 * docs/internals/changing.md says what else a new type needs.
 */
#define FOR_EACH_TYPE(X)                                                                           \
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
    X(RONDO_FLOAT8_E5M2, float8_e5m2, 1, 4, true)

/* The built-in operators come first, with their public values. OP_COPY only moves data. */
#define FOR_EACH_OP(X)                                                                             \
    X(OP_SUM, sum)                                                                                 \
    X(OP_PROD, prod)                                                                               \
    X(OP_MAX, max)                                                                                 \
    X(OP_MIN, min)                                                                                 \
    X(OP_AVG, avg)                                                                                 \
    X(OP_PREMUL_SUM, premul_sum)                                                                   \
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
    COLLECTIVE_COUNT = KIND_SEND
};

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

/* Bus bandwidth over algorithm bandwidth, as nccl-tests defines it. */
double kind_bus_factor(enum kind kind, int rank_count);

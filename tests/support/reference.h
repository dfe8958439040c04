/* The bit contract in plain scalar code. It shares nothing with the library. */
#pragma once

#include "rondo.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    REFERENCE_TYPE_COUNT = 12,
    REFERENCE_PREMUL_SUM = RONDO_AVG + 1,
    REFERENCE_OP_COUNT
};

size_t reference_type_bytes(rondo_type type);

/*
 * Fills `data` with values that depend only on the seed and their index. Floats have mixed signs
 * and magnitudes, so that order matters, with NaNs, infinities, zeros and subnormals among them.
 */
void reference_fill(void *data, size_t count, rondo_type type, uint64_t seed);

/* `scalars` holds one element for each rank, and is read only for REFERENCE_PREMUL_SUM. */
void reference_reduce(void *output, const void *const *inputs, int rank_count, size_t count,
                      rondo_type type, int op, const void *scalars);

/* The index of the first element that differs, or `count`. Any NaN equals any other. */
size_t reference_first_difference(const void *a, const void *b, size_t count, rondo_type type);

/* A hash of the elements, in which all NaNs are alike. */
uint64_t reference_hash(const void *data, size_t count, rondo_type type);

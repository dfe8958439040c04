/* The inputs of `rondo check`, and the results that the bit contract demands for them. */
#pragma once

#include "util/types.h"

#include <stdint.h>

enum {
    /* A buffer repeats this many elements. It is prime, so misplaced data is not likely to fit. */
    PATTERN_COUNT = 1021,
    MOST_PATTERN_BYTES = PATTERN_COUNT * sizeof(uint64_t)
};

struct pattern {
    rondo_type type;
    enum op op;
    uint64_t seed;
};

/* The result depends on the order of combining, has subnormals, and never has a NaN. */
void pattern_input(const struct pattern *pattern, int rank, void *elements);

/* The bits of the rank's factor for OP_PREMUL_SUM. */
uint64_t pattern_factor(rondo_type type, int rank);

/* By the host's portable arithmetic. */
void pattern_result(const struct pattern *pattern, int rank_count, void *elements);

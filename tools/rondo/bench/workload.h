/* One operation to be timed: where its data lies, and where each part of a result comes from. */
#pragma once

#include "rondo/bench/options.h"

#include <stdint.h>

struct workload {
    enum kind kind;
    rondo_type type;
    enum op op; /* OP_COPY if the kind does not reduce */
    int root;   /* -1 if the kind has none */
    int rank_count;
    size_t count; /* as the call takes it */
    enum placement placement;
};

/* Elements of one rank's input or output, counted from the start of the buffer that holds them. */
struct region {
    size_t first;
    size_t count;
};

enum {
    ALL_RANKS = -1
};

/* What `count` elements of an output should be: an input's, or all inputs' combined. */
struct origin {
    int rank;
    size_t first;
};

/* Sets the largest count whose whole array fits in `bytes`. */
void workload_set_size(struct workload *workload, size_t bytes);

/* The size of the whole array, which is the larger of input and output. */
size_t workload_bytes(const struct workload *workload);

/* The count is 0 on a rank that has no such buffer. In place, both lie in one buffer. */
struct region workload_input(const struct workload *workload, int rank);
struct region workload_output(const struct workload *workload, int rank);

/* The origin of the output's `block`th run of `count` elements. */
struct origin workload_origin(const struct workload *workload, int rank, int block);

static inline int workload_next_rank(const struct workload *workload, int rank) {
    return (rank + 1) % workload->rank_count;
}

static inline int workload_previous_rank(const struct workload *workload, int rank) {
    return (rank + workload->rank_count - 1) % workload->rank_count;
}

/* ---- The data ---- */

/*
 * Inputs are pseudo-random whole numbers, so small that every partial result is exact in the
 * element type: any order of combining gives the same bits.
 */
enum {
    /*
     * A buffer repeats a tile of this many elements, which makes it quick to write and to check.
     * The number is prime, so that misplaced data is not likely to fit.
     */
    TILE_COUNT = 1021,
    MAX_TILE_BYTES = TILE_COUNT * sizeof(uint64_t),
    POISON = 0xff /* no element of an input or a result is made of this byte */
};

/* Writes the tile that starts at `origin`. */
void pattern_tile(const struct workload *workload, uint64_t seed, struct origin origin, void *tile);

/* The bits of `rank`'s scalar for OP_PREMUL_SUM. */
uint64_t pattern_scalar(rondo_type type, int rank);

/* By how many units in the last place a result may be off. */
uint64_t pattern_tolerance(const struct workload *workload);

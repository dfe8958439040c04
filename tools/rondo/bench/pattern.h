/*
 * The benchmark's data. Inputs are pseudo-random whole numbers, so small that every partial result
 * is exact in the element type: any order of combining gives the same bits.
 */
#ifndef RONDO_BENCH_PATTERN_H
#define RONDO_BENCH_PATTERN_H

#include "rondo/bench/workload.h"

#include <stdint.h>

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

#endif

/* How an operation's elements fall into a plan's chunks and tiles. Kernels include this too. */
#pragma once

#include "util/types.h"

#ifdef __CUDACC__
#define TILING_FUNCTION __device__ static inline
#else
#define TILING_FUNCTION static inline
#endif

/* Lengths are in elements. A piece is the part of one chunk that lies in one tile. */
struct tiling {
    size_t total_length;
    size_t chunk_length;
    size_t tile_length;
    size_t tile_count; /* at least 1, even with no elements */
};

/*
 * It depends only on what all ranks agree on, so they all cut alike. Data that is only moved is cut
 * at the same bytes whatever its type, since the ranks' types may differ.
 */
struct tiling tiling_for(enum kind kind, size_t count, rondo_type type, int chunk_count,
                         size_t longest_tile);

TILING_FUNCTION size_t tiling_piece_length(const struct tiling *tiling, int chunk, size_t tile) {
    const size_t within_chunk = tile * tiling->tile_length;
    const size_t start = (size_t)chunk * tiling->chunk_length + within_chunk;
    if (start >= tiling->total_length) {
        return 0;
    }
    size_t length = tiling->chunk_length - within_chunk;
    length = length < tiling->tile_length ? length : tiling->tile_length;
    return length < tiling->total_length - start ? length : tiling->total_length - start;
}

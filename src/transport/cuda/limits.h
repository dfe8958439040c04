/* Kernels include this file too. */
#ifndef RONDO_TRANSPORT_CUDA_LIMITS_H
#define RONDO_TRANSPORT_CUDA_LIMITS_H

enum {
    GPU_MAX_RANKS = 64,
    GPU_MAPPINGS = 1024, /* allocations of one rank that its peers map; any more are staged */
    GPU_ARENA_MAPPING = 0
};

#endif

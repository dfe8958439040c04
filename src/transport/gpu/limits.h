/* Kernels include this file too. */
#ifndef RONDO_TRANSPORT_GPU_LIMITS_H
#define RONDO_TRANSPORT_GPU_LIMITS_H

enum {
    GPU_MAX_RANKS = 64
};

#endif

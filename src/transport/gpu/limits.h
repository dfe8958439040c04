/* Kernels include this file too. */
#pragma once

enum {
    GPU_MAX_RANKS = 64
};

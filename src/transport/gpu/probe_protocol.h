/* What the probe kernel and the host share. Kernels include this file too. */
#pragma once

#include "transport/gpu/limits.h"

#include <stdint.h>

enum {
    PROBE_THREADS = 256
};

enum probe_step {
    PROBE_WRITE,
    PROBE_CHECK,
    PROBE_STEP_COUNT
};

enum probe_state {
    PROBE_QUEUED,
    PROBE_STARTED,
    PROBE_PASSED, /* the pattern has been written, or has been found */
    PROBE_FAILED
};

struct probe_target {
    uint64_t inbox; /* 0 for a peer that is left out */
    uint64_t seed;  /* of the pattern */
};

/* The kernel has a block for each local rank. */
struct probe_job {
    uint64_t states; /* the address of a uint32_t for each block, in pinned memory */
    uint64_t inbox_bytes;
    uint32_t step;
    struct probe_target targets[GPU_MAX_RANKS];
};

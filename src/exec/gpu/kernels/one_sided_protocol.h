/* The arguments of the kernels that put, wait for signals and land. Addresses are the device's. */
#pragma once

#include "exec/one_sided/board.h"
#include "exec/one_sided/put_ring.h"

enum {
    GPU_MOST_WAITS = 64, /* in one kernel, each for another peer */

    /* For `one_sided_wait` in a struct gpu_alerts. */
    GPU_AWAITS_SIGNALS = 1,
    GPU_PUT_WAITS = 2 /* add the target's rank */
};

/* The rank's own memory. */
struct gpu_one_sided_rank {
    uint64_t signals; /* its struct gpu_signals */
    uint64_t board;
    uint64_t incoming;     /* a struct put_ring, or 0 if no peer needs a link */
    uint64_t landing_lock; /* a word of device memory */
    uint64_t failures;     /* as in a struct gpu_launch */
    uint32_t serial;       /* likewise */
};

/* A put of several blocks is followed by a kernel with no bytes, which sends its signal. */
struct gpu_put_job {
    struct gpu_one_sided_rank own;
    uint64_t from;
    uint64_t bytes;
    int32_t peer;
    int32_t signal; /* or PUT_NO_SIGNAL */

    /* For a peer whose windows are mapped. */
    uint64_t to;
    uint64_t target_board;
    uint64_t target_counts;
    uint8_t has_data; /* in this kernel or the one before */
    uint8_t opens_gate;

    /* For any other. */
    uint8_t is_captured;
    uint32_t window;
    uint64_t offset;
    uint64_t outgoing; /* a struct put_ring, or else 0 */
    uint64_t packet_bytes;
};

struct gpu_wait_job {
    struct gpu_one_sided_rank own;
    uint32_t closes_gates; /* and does no more; the stream waits, and the same job follows */
    uint32_t wait_count;
    struct {
        uint32_t peer;
        uint32_t signal;
        uint64_t count;
    } waits[GPU_MOST_WAITS];
};

/*
 * What the host and the kernels share. Addresses are device addresses.
 *
 * An operation is a meeting of its members: all ranks for a collective, two for a transfer. Each
 * member's kernel closes its gate, writes its seat at the venue, and arrives. The last to arrive
 * checks the signatures, runs every member's steps, and opens the gates. Each member's stream waits
 * at its gate. So no kernel waits for another, and nothing that changes between calls is frozen in
 * a kernel's arguments: a captured graph can be replayed as it is.
 *
 * Across GPUs a collective takes two kernels instead: one arrives, and after the stream has waited
 * for every arrival, the other runs the rank's own steps.
 */
#ifndef RONDO_EXEC_CUDA_PROTOCOL_H
#define RONDO_EXEC_CUDA_PROTOCOL_H

#include "exec/tiling.h"
#include "link/signature.h"
#include "transport/cuda/limits.h"

enum {
    GPU_BLOCK_THREADS = 256,
    GPU_BLOCKS_PER_SM = 4,
    GPU_SMALLEST_SLICE = GPU_BLOCK_THREADS * 16, /* bytes that are worth a block */
    GPU_TRANSFER_VENUES = 8,                     /* used in turn, for each ordered pair */

    /* A lane's number is also that of its gate. Add a rank to all but the first. */
    GPU_LANE_COLLECTIVE = 0,
    GPU_LANE_SEND = 1,
    GPU_LANE_RECV = GPU_LANE_SEND + GPU_MAX_RANKS,
    GPU_LANES = GPU_LANE_RECV + GPU_MAX_RANKS,
    GPU_GATE_ARRIVED = GPU_LANES, /* across GPUs, that rank has arrived */
    GPU_GATE_FINISHED = GPU_GATE_ARRIVED + GPU_MAX_RANKS,
    GPU_GATES = GPU_GATE_FINISHED + GPU_MAX_RANKS
};

/* A stream passes when the word is not 0. No kernel writes `released`, so an abort is final. */
struct gpu_gate {
    uint8_t open;
    uint8_t released;
    uint16_t zero;
};

/*
 * A rank's words in pinned host memory, where streams, kernels and CPUs all see them.
 *
 * Ordering. A kernel sets its claim, fences, and only then reads `stopped`; a CPU sets `stopped`,
 * fences, and only then reads the claims. So either the kernel keeps off the stopped rank's
 * buffers, or the CPU sees the claim and waits for it.
 */
struct gpu_signals {
    struct gpu_gate gates[GPU_GATES];
    uint32_t stopped;
    uint32_t claims[GPU_LANES];
    uint32_t meetings[GPU_LANES]; /* how many this rank has arrived at */
    uint32_t is_settled;          /* the latest kernel's `settles` */
    struct signature latest[GPU_LANES];
    int64_t met_at[GPU_LANES]; /* when the last member arrived, if that one was tracing */
    uint32_t disagreeing_lane; /* plus 1; written after the signatures and a fence */
    struct signature signatures[GPU_MAX_RANKS];
};

#define GPU_SAME_CONTEXT UINT16_MAX /* in place of a mapping: `offset` is the address */

/* A buffer, in terms that every rank can turn into an address of its own. */
struct gpu_buffer {
    uint64_t offset;
    uint64_t chunk_stride;
    uint16_t owner;
    uint16_t mapping;
    uint32_t is_staged; /* it holds only the current tile */
};

/* A step of a mapped plan. Sources and destinations are ranges of members. */
struct gpu_step {
    uint8_t chunk;
    uint8_t first_source, source_count, source_chunk;
    uint8_t first_destination, destination_count, destination_chunk;
    uint8_t padding;
};

struct gpu_heading {
    struct signature signed_as;
    struct gpu_buffer input;
    struct gpu_buffer output;
    uint64_t scalar;
    uint32_t tile;
    uint8_t is_staged; /* it comes once for each tile; other members come once for all */
    uint8_t waits;     /* an eager sender may have gone on */
    uint16_t step_count;
};

struct gpu_seat {
    struct gpu_heading heading;
    struct gpu_step steps[GPU_MAX_RANKS];
};

/* A seat for each member follows it. It starts as zeros. */
struct gpu_venue {
    uint32_t arrivals;
    uint32_t
        wants_lock[2]; /* Peterson's lock, where GPUs may lack atomics on each other's memory */
    uint32_t yielding;
};

/* A member's seat, as the rank that does the work sees it. */
struct gpu_member {
    uint64_t input, input_stride;
    uint64_t output, output_stride;
    uint64_t scalar;
    uint32_t step_count;
    uint8_t is_staged;
    uint8_t waits;
};

/* How the blocks of one kernel keep in step. There is one for each lane, in device memory. */
struct gpu_desk {
    uint32_t started_blocks;
    uint32_t finished_blocks;
    uint32_t decision;
    uint32_t meetings;
    uint32_t tile;
    uint32_t is_tiled;
    struct gpu_member members[GPU_MAX_RANKS];
};

/* The argument of a meeting's kernel. */
struct gpu_job {
    uint64_t desk;
    uint64_t signals; /* of rank 0; the other ranks' follow */
    uint64_t table;   /* the address of each rank's each mapping, or 0 */
    uint64_t venues;
    uint32_t venue_bytes;
    uint32_t venue_count;
    uint64_t scalar_address; /* 0 if the seat has the scalar */

    /* A small send is copied to the receiver's arena, so that the sender need not wait. */
    uint64_t eager_source;
    uint64_t eager_slots; /* 0 if it is not such a send */
    uint32_t eager_slot_bytes;

    struct tiling tiling;
    int32_t rank;
    int32_t peer; /* -1 in a collective */
    int32_t lane;
    int32_t member; /* a sender is 0, and its receiver 1 */
    int32_t member_count;
    int32_t steps_per_member; /* at most */
    int32_t op;
    int32_t element_bytes;
    int32_t across_gpus;
    int32_t settles; /* the rank launches nothing more until a gate opens */
    int32_t is_traced;
    struct gpu_seat seat;
};

/* The argument of the kernel that copies one tile of a buffer to or from staging. */
struct gpu_copy {
    uint64_t from, from_stride;
    uint64_t to, to_stride;
    struct tiling tiling;
    uint64_t tile;
    uint64_t element_bytes;
};

#endif

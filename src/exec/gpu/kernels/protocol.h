/*
 * What the host and the kernels share. Addresses are device addresses.
 *
 * An operation is a meeting of its members: all ranks for a collective, two for a transfer. Each
 * member's kernel writes its seat at the venue, and lingers for the others for a bounded time. If
 * they do not come, it closes its gate, at which its stream then waits, and leaves. Those that are
 * present when the last arrives check the signatures, run their own steps, share out those of the
 * absent, and open the gates. Nothing that changes between calls is frozen in a kernel's arguments,
 * so a captured graph can be replayed as it is.
 *
 * A meeting has a round for each tile. It may begin with a muster: a round without work, after
 * which all members come at the same moment.
 */
#pragma once

#include "exec/tiling.h"
#include "peers/signature.h"
#include "transport/gpu/limits.h"

enum {
    GPU_BLOCK_THREADS = 256,
    GPU_BLOCKS_PER_SM = 4,
    GPU_SMALLEST_SLICE = GPU_BLOCK_THREADS * 16, /* bytes that are worth a block */
    GPU_LARGEST_SLICE = 128 << 10,
    GPU_TRAY_RANKS = 8, /* at most */
    GPU_TRAY_BYTES = 512 << 10,
    GPU_TRAY_THREADS = 1024,
    GPU_TRAY_SLICE = GPU_TRAY_THREADS * 16,
    GPU_TRANSFER_VENUES = 8, /* used in turn, for each ordered pair */

    /* A lane's number is also that of its gate. Add a rank to all but the first. */
    GPU_LANE_COLLECTIVE = 0,
    GPU_LANE_SEND = 1,
    GPU_LANE_RECV = GPU_LANE_SEND + GPU_MAX_RANKS,
    GPU_LANES = GPU_LANE_RECV + GPU_MAX_RANKS
};

enum gpu_release {
    GPU_NOT_RELEASED,
    GPU_RELEASED,        /* by the program, which has given the communicator up */
    GPU_RELEASED_TO_FAIL /* into an assertion */
};

/*
 * A stream passes when the word is not 0. No kernel writes `released`, so a release is final.
 *
 * A task's last wait is always followed by a kernel that checks the gate (see gate.cuh). So the CPU
 * can fail the context with a store, where a launch could be stuck behind the very stream that is
 * held: in its hardware queue, or because another thread frees memory or loads a kernel.
 */
struct gpu_gate {
    uint8_t open;
    uint8_t released; /* enum gpu_release */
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
    struct gpu_gate gates[GPU_LANES];
    uint32_t stopped;
    uint32_t claims[GPU_LANES];
    uint32_t meetings[GPU_LANES]; /* how many this rank has arrived at */
    uint32_t is_settled;          /* the latest kernel's `settles` */
    struct signature latest[GPU_LANES];
    int64_t met_at[GPU_LANES]; /* when the last member arrived, if that one was tracing */
    uint32_t disagreeing_lane; /* plus 1; written after the signatures and a fence */
    struct signature signatures[GPU_MAX_RANKS];
    uint32_t spare; /* never read */
};

/* A buffer, in terms that every rank can turn into an address of its own. */
struct gpu_buffer {
    uint64_t offset; /* into its owner's arena if it is staged, else its address */
    uint64_t chunk_stride;
    uint32_t owner;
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
    uint32_t waits; /* an eager sender may have gone on */
    uint32_t step_count;
};

struct gpu_seat {
    struct gpu_heading heading;
    struct gpu_step steps[GPU_MAX_RANKS];
};

/* A venue starts as zeros. It has a badge for each member, and then a seat for each. */
struct gpu_badge {
    uint64_t attendance; /* see venue.cuh */
    uint64_t finished;   /* its attendance when it last finished a share of work */
};

/* A member's seat, as a rank that does the work sees it. */
struct gpu_member {
    uint64_t input, input_stride;
    uint64_t output, output_stride;
    uint64_t scalar;
    uint32_t step_count;
    uint32_t waits;
};

/* What a kernel has found out at the venue. Sets of members have a bit for each. */
struct gpu_agenda {
    uint64_t present;
    uint64_t duties; /* whose steps this kernel runs */
    uint32_t meeting;
    struct gpu_member members[GPU_MAX_RANKS];
};

/* How the blocks of one kernel keep in step. There is one for each lane, in device memory. */
struct gpu_desk {
    uint32_t started_blocks;
    uint32_t finished_blocks;
    uint64_t decision;
    uint32_t meetings;
    uint32_t has_waited_long; /* a block that collects from trays */
    uint64_t relayed_stop;    /* to the blocks that lay a tray */
    struct gpu_agenda agenda;
};

/* The first argument of a meeting's kernel. The member's steps follow: one, if it reduces. */
struct gpu_job {
    uint64_t desk;
    uint64_t signals; /* of rank 0; the other ranks' follow */
    uint64_t table;   /* the address of each rank's arena */
    uint64_t venues;
    uint32_t venue_stride;
    uint32_t slice_bytes;
    uint32_t blocks_per_step; /* by which the first block moves on from step to step */
    uint64_t scalar_address;  /* 0 if the seat has the scalar */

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
    int32_t type;
    int32_t op;
    int32_t element_bytes;
    uint32_t round;
    uint32_t tile;
    int32_t is_muster;
    uint32_t linger_cycles;
    int32_t waits_at_gate; /* in place of the stream */
    int32_t across_gpus;
    int32_t settles; /* the rank launches nothing more until a gate opens */
    int32_t is_traced;
    struct gpu_heading heading;
};

/* A rank's input to a small all-reduce, laid out for all to read (see trays.cuh). */
struct gpu_tray {
    uint64_t labels[GPU_TRAY_BYTES / GPU_TRAY_SLICE];
    uint8_t data[GPU_TRAY_BYTES];
};

/* It follows the job, in place of its steps. */
struct gpu_tray_job {
    uint64_t input;
    uint64_t output;
    uint32_t lays;
    uint32_t collects;
    uint64_t trays[GPU_TRAY_RANKS]; /* each rank's two */
};

/* The argument of the kernel that copies one tile of a buffer to or from staging. */
struct gpu_copy {
    uint64_t from, from_stride;
    uint64_t to, to_stride;
    struct tiling tiling;
    uint64_t tile;
    uint64_t element_bytes;
    uint64_t gate; /* at which the stream has just waited, or 0 */
};

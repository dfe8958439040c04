/*
 * What a kernel is to do: the queues of one call or group, their tasks, and those tasks' plans. It
 * is one block of bytes, in which offsets take the place of pointers.
 *
 * A *program* is a plan in the kernel's terms. Each chunk of a step is a *move*. A *stage* has the
 * moves that run at once, after one wait. A channel runs all stages on one of its tiles, and then
 * on its next. That is the plan's own order with a whole batch in one message, and a link that
 * holds two such messages is as deep as the checker's.
 */
#pragma once

#include "exec/gpu/kernels/protocol.h"
#include "exec/tiling.h"

enum {
    GPU_STAGE_OPERANDS = GPU_BLOCK_THREADS, /* at most, since each has a thread */
    GPU_WORK_ALIGNMENT = 16,
    GPU_TILE_ALIGNMENT = 128,
    GPU_INLINE_WORK_BYTES = 3712 /* so that the arguments stay under 4 KiB */
};

struct gpu_operand {
    uint8_t place; /* enum place */
    uint8_t is_source : 1;
    uint8_t is_partial : 1;     /* in a move that combines */
    uint8_t waits : 1;          /* for its link, as the first chunk of a message does */
    uint8_t is_reply : 1;       /* see GPU_REPLIES */
    uint8_t is_proxied : 1;     /* a link, or else a part of a bundle */
    uint8_t holds_partials : 1; /* in any move */
    uint16_t peer;              /* a local index, or an index into the stage's `proxy_links` */
    uint16_t chunk;             /* in its buffer or message; for a part, its offset in headers */
    uint16_t message_chunks;
};

struct gpu_move {
    uint16_t first_operand; /* within the stage: the sources, then the destinations */
    uint8_t source_count;
    uint8_t destination_count;
    uint16_t chunk; /* of the data, which decides the length */
    uint8_t is_copy;
    uint8_t is_partial : 1;   /* what it writes */
    uint8_t has_partials : 1; /* any operand of a move that combines */
};

struct gpu_stage {
    uint32_t moves; /* offsets from the stage itself */
    uint32_t operands;
    uint32_t proxy_links;
    uint16_t move_count;
    uint16_t operand_count;
    uint8_t starts_piece; /* since it receives */
    uint8_t ends_piece;   /* in a program that only sends */
    uint8_t hears_a_peer; /* for the first time */
    uint8_t uses_offered; /* buffers */
    uint8_t continues;    /* its step is too wide, so the next stage goes on with its messages */
    uint8_t unused[3];
};

enum gpu_protocol {
    GPU_IN_SLOTS,
    GPU_INLINE,
    /*
     * For the direct all-reduce on one GPU. A message takes both slots. The reply overwrites it,
     * and its credit stands for the reply's header, so a tile is twice as large in the same memory.
     * A message of the star all-reduce spans its sender's links, with a chunk in the slots of each.
     * A send in place also waits for its credit, which shows that its offer has been read. So does
     * a task's last message through the proxy.
     */
    GPU_REPLIES
};

enum gpu_answer {
    GPU_NO_ANSWER,
    GPU_DECLINES,
    GPU_OFFERS /* the task is the mapped plan, and the next one is the same call over links */
};

/* Data that is only moved counts as bytes here, but for its signature. */
struct gpu_task_work {
    struct gpu_buffers buffers;
    uint64_t output_bytes;
    uint64_t scalar; /* or its address */
    struct tiling tiling;
    uint64_t count;
    uint64_t origin; /* as in a stamp; both are 0 if it is not traced */
    int64_t origin_time;
    uint32_t shape;
    uint32_t stages;
    uint32_t offered;      /* where each rank sees the buffers */
    uint32_t chunk_stride; /* in a slot, and in the scratch */
    uint16_t stage_count;
    uint16_t earlier_channels; /* summed over the tasks before it, in an ordered queue; else 0 */
    uint8_t channel_count;
    uint8_t type;
    uint8_t op;
    uint8_t element_bytes;
    uint8_t partial_bytes;
    uint8_t algorithm;
    uint8_t answer; /* enum gpu_answer */
    uint8_t scalar_on_device : 1;
    uint8_t is_traced : 1;
    uint8_t drains_links : 1;   /* in a piece of its own, since replies need both slots */
    uint8_t spans_links : 1;    /* see GPU_REPLIES */
    uint8_t has_all_shares : 1; /* see struct gpu_offers */
    uint8_t protocol;           /* enum gpu_protocol */
    uint8_t alignment;          /* as in a move */
    uint8_t final_stages;       /* after the others, run once: they wait for the proxy's credits */
    uint8_t relay_mark;         /* enum gpu_relay_mark */
};

struct gpu_queue_work {
    uint32_t tasks;
    uint16_t task_count;
    uint16_t number;
    uint32_t proxy_link;       /* of a transfer through the proxy */
    uint8_t first_channel : 7; /* a task uses the channels from this one on, round the circle */
    uint8_t is_ordered : 1;    /* its tasks share memory */
    uint8_t unused[3];
};

/*
 * The kernel's argument. Where streams wait, the same kernel is launched once for each *piece*. All
 * but the last stop where they would have to wait. A kernel that waits can be told to *pause*: its
 * blocks that wait then save their places and end, and a further launch resumes them.
 */
struct gpu_launch {
    uint64_t state;
    uint64_t signals; /* by local index */
    uint64_t proxy_counts;
    uint64_t scratch;
    uint64_t failures; /* how many kernels of this context have been released with no result */
    uint64_t stamp_log;
    uint64_t stamp_counter;
    uint64_t stored_work; /* has what lies at offsets from `work_bytes` on */
    struct gpu_link_layout links[GPU_TRAFFIC_COUNT];
    uint32_t scratch_bytes; /* of a channel */
    uint32_t inbox_bytes;
    uint32_t work_bytes;
    uint32_t piece;
    uint32_t serial;         /* or 0 if no proxy needs to know of its end */
    uint16_t all_rank_count; /* of the communicator */
    uint16_t pause_tag;      /* 0 unless it may be told to pause */
    uint8_t resumes;         /* the blocks that have paused; the others have nothing to do */
    uint8_t is_last_piece;
    uint8_t first_piece; /* that does any work; one before it only waits for room */
    uint8_t streams_wait;
    uint8_t has_shortcut;   /* see shortcut.cuh */
    uint8_t has_last_stamp; /* it has one queue, whose last task is traced */
    uint8_t leaves_the_gpu; /* some link does */
    uint8_t rank;           /* its local index */
    uint8_t rank_count;     /* that have one */
    uint8_t channel_count;
    uint8_t queue_count;
    uint8_t channel_of_block[GPU_MOST_CHANNELS];
    /* It begins with the queues. Only `work_bytes` of it are passed. */
    uint8_t work[GPU_INLINE_WORK_BYTES] __attribute__((aligned(GPU_WORK_ALIGNMENT)));
};

/* The argument of the kernel that stores a part of large work, or of a table, in device memory. */
struct gpu_upload {
    uint64_t to;
    uint64_t bytes;
    uint8_t data[GPU_INLINE_WORK_BYTES];
};

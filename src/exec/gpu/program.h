/* Plans in the kernel's terms (see kernels/work.h). */
#pragma once

#include "exec/gpu/kernels/work.h"
#include "exec/gpu/proxy/links.h"
#include "plan/plan.h"
#include "transport/gpu/peers.h"
#include "util/hash_table.h"

struct program {
    const struct plan *plan;
    int stage_count; /* for each tile */
    int final_stages;
    int most_operands;   /* of a stage */
    int most_moves;      /* likewise */
    int pieces_per_tile; /* 0 if it has no links */
    int scratch_chunks;  /* the most that any rank's plan has */
    bool has_links;
    uint64_t local_peers; /* a bit for each local index that it has a link with */
    int proxy_link_count;
    uint32_t proxy_links; /* their offset from `stages` */

    /* Where the work that is being written holds it, if that work has this serial. */
    uint64_t work_serial;
    uint32_t work_offset;
    bool is_kept; /* on the GPU, at that offset for all work */
    struct program *next_to_store;

    size_t bytes;
    char stages[]; /* after them the proxy links, the moves, and the operands */
};

struct programs {
    const struct gpu_peers *peers;
    struct proxy_links *proxy_links;
    struct hash_table table;
};

enum program_variant {
    PROGRAM_PLAIN,
    PROGRAM_SCALES_INPUT, /* for PreMulSum: an input becomes a partial result when it is read */
    PROGRAM_REPLIES,      /* see GPU_REPLIES */
    PROGRAM_ALL_SHARES,   /* every rank's mapped plan, and no barrier; see struct gpu_offers */
    PROGRAM_WITH_PARTS    /* a send that may be relayed; add the smallest size of its part */
};

/* A mapped plan is followed by a barrier. The table keeps the program, and the plan must last. */
rondo_status program_find(struct programs *programs, const struct plan *plan,
                          enum program_variant variant, struct program **program);

void programs_free(struct programs *programs);

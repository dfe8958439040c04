/* Plans in the kernel's terms (see kernels/work.h). */
#pragma once

#include "exec/gpu/kernels/work.h"
#include "plan/plan.h"
#include "util/hash_table.h"

struct program {
    const struct plan *plan;
    int stage_count;
    int most_operands;   /* of a stage */
    int most_moves;      /* likewise */
    int pieces_per_tile; /* 0 if it has no links */
    int scratch_chunks;  /* the most that any rank's plan has */
    uint64_t peers;      /* a bit for each that it has a link with */

    /* Where the work that is being written holds it, if that work has this serial. */
    uint64_t work_serial;
    uint32_t work_offset;

    size_t bytes;
    char stages[]; /* then the moves, and then the operands */
};

enum program_variant {
    PROGRAM_PLAIN,
    PROGRAM_SCALES_INPUT, /* for PreMulSum: an input becomes a partial result when it is read */
    PROGRAM_REPLIES,      /* see GPU_REPLIES */
    PROGRAM_ALL_SHARES    /* every rank's mapped plan, and no barrier; see struct gpu_offers */
};

/* A mapped plan is followed by a barrier. The table keeps the program, and the plan must last. */
rondo_status program_find(struct hash_table *programs, const struct plan *plan,
                          enum program_variant variant, struct program **program);

void programs_free(struct hash_table *programs);

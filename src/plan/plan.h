/*
 * A plan is one rank's part in an algorithm: a flat list of steps, free of pointers, sizes and
 * types. Every step combines its sources and writes the outcome to each of its destinations.
 *
 * chunk  One of the parts into which a plan cuts the data. A buffer with `count` elements for each
 *        rank has a chunk for each rank, and the other buffer of that collective has one. For
 *        all-reduce, reduce and broadcast the algorithm chooses, and late chunks may be short or
 *        empty.
 * tile   A slice of every chunk, small enough that a step's data fits one slot of a link.
 * batch  Up to PLAN_BATCH_TILES consecutive tiles.
 *
 * A plan over links runs in this order, one (step, tile) at a time:
 *
 *     for each batch:  for each step:  for each tile of the batch
 *
 * A step waits until every link that it reads has a message and every link that it writes has room,
 * and only then takes and sends its messages. A link holds LINK_DEPTH messages in each direction.
 *
 * A mapped plan uses no links. It starts when all ranks have arrived, all steps of all ranks run at
 * the same time, and no rank goes on until all are done.
 */
#pragma once

#include "plan/place.h"
#include "plan/placement.h"
#include "util/types.h"

enum {
    /* How many messages a link holds in each direction. The plan checker runs at this depth. */
    LINK_DEPTH = 8,
    PLAN_BATCH_TILES = LINK_DEPTH / 2
};

struct plan_operand {
    enum place place;
    enum form form;
    int peer;  /* for a link or a peer's buffer */
    int chunk; /* where the step's range starts in this buffer; not for a link */
};

/*
 * Sources combine in the contract's order, each as one leaf. A step with one source whose form is
 * that of its destinations is a plain copy. All destinations have the same form.
 *
 * In a mapped plan the sources are one chunk of consecutive ranks' inputs, the destinations are one
 * chunk of consecutive ranks' outputs, and chunk_count is 1. A rank has at most rank_count steps in
 * an all-to-all, none in a barrier, and otherwise at most one.
 */
struct plan_step {
    int round;       /* steps of one round do not depend on each other */
    int chunk;       /* the first chunk of the data that it works on; this decides the lengths */
    int chunk_count; /* 0 in a barrier, whose messages are empty and whose steps may lack a side */
    int first_operand; /* the sources, then the destinations */
    int source_count;
    int destination_count;
};

/* What a plan is made for. */
struct plan_shape {
    enum kind kind;
    int rank;
    int rank_count;
    int root; /* 0 where there is none; the peer of a send or a receive */
    const struct placement *placement;
    bool any_order;    /* of combining gives the same bits, so ranks may be grouped freely */
    int partial_width; /* in elements, where a plan may balance its bytes by that; otherwise 0 */
};

struct plan {
    struct plan_shape shape;
    int algorithm; /* that built it, for the profiler */

    /* These four decide the tile size, so they are the same in every rank's plan. */
    bool mapped;
    bool has_partials;  /* some rank's plan has a FORM_PARTIAL operand */
    int chunk_count;    /* of the larger buffer; at least 1 */
    int message_chunks; /* no rank sends more chunks than this in one message; at least 1 */

    int scratch_chunks;
    int step_count;
    int operand_count;
    struct plan_step *steps;
    struct plan_operand *operands;
};

static inline const struct plan_operand *plan_sources(const struct plan *plan,
                                                      const struct plan_step *step) {
    return plan->operands + step->first_operand;
}

static inline const struct plan_operand *plan_destinations(const struct plan *plan,
                                                           const struct plan_step *step) {
    return plan_sources(plan, step) + step->source_count;
}

void plan_free(struct plan *plan);

/* The form of a finished output: FORM_RESULT if the kind reduces, else FORM_INPUT. */
enum form plan_output_form(enum kind kind);

/* Whether the chunks are parts of `count` elements, rather than `count` elements each. */
bool plan_splits_count(enum kind kind);

/* The size of this rank's buffer, in chunks; 0 if it has none. */
int plan_input_chunks(const struct plan *plan);
int plan_output_chunks(const struct plan *plan);

/* ---- The symbolic checker: proof that a set of plans computes its collective ---- */

enum plan_order {
    PLAN_ORDER_CONTRACT, /* every result is exactly the contract's expression */
    PLAN_ORDER_ANY       /* it has each rank once, and is the same expression on all ranks */
};

/*
 * Runs `plans`, one for each rank, on symbols in the executor's order. The proof holds both out of
 * place and in place. A fault is RONDO_ERROR_INTERNAL, and the message says what and where.
 */
rondo_status plan_check(const struct plan *plans, int rank_count, enum plan_order order);

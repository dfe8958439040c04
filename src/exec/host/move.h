/* A move is one step of one tile: where its operands are, and how its data travels. */
#ifndef RONDO_EXEC_HOST_MOVE_H
#define RONDO_EXEC_HOST_MOVE_H

#include "exec/host/executor.h"

struct move {
    const struct plan_step *step;
    const struct plan_operand *sources;
    const struct plan_operand *destinations;
    size_t first_length;    /* of its first piece */
    enum form form;         /* of the destinations */
    enum carriage carriage; /* on the links that it writes */
    char *tray;             /* if that is CARRIED_ON_TRAY */
    bool is_copy;
    bool borrows;
    bool fills_cold_slot;
    bool streams_cold_slots;
    int destination_count; /* that are written: a link that gets a loan is not */
};

static inline enum form form_of(const struct host_schedule *schedule,
                                const struct plan_operand *operand) {
    if (UNLIKELY(schedule->scales_input) && operand->form == FORM_INPUT &&
        operand->place != PLACE_INPUT) {
        return FORM_PARTIAL;
    }
    return operand->form;
}

static inline size_t width_of(const struct host_schedule *schedule, enum form form) {
    return form == FORM_PARTIAL ? schedule->partial_bytes : schedule->element_bytes;
}

/* Finds an operand that is not a link. */
static inline char *locate(const struct host_run *run, const struct plan_operand *operand,
                           size_t *stride) {
    const struct host_schedule *schedule = run->schedule;
    const struct tiling *tiling = &schedule->tiling;
    if (operand->place == PLACE_SCRATCH) {
        const size_t tile_start =
            (run->tile - run->batch_start) * (size_t)schedule->plan->scratch_chunks;
        *stride = tiling->tile_length * schedule->partial_bytes;
        return run->executor->scratch + (tile_start + (size_t)operand->chunk) * *stride;
    }
    char *buffer =
        operand->place == PLACE_INPUT ? (char *)run->operation->input : run->operation->output;
    *stride = tiling->chunk_length * schedule->element_bytes;
    return buffer + (size_t)operand->chunk * *stride +
           run->tile * tiling->tile_length * schedule->element_bytes;
}

static inline size_t payload_bytes(const struct host_run *run, const struct move *move,
                                   enum form form) {
    const struct tiling *tiling = &run->schedule->tiling;
    for (int piece = move->step->chunk_count - 1; piece >= 0; piece--) {
        const size_t length = tiling_piece_length(tiling, move->step->chunk + piece, run->tile);
        if (length > 0) {
            return ((size_t)piece * tiling->tile_length + length) * width_of(run->schedule, form);
        }
    }
    return 0;
}

#endif

/*
 * What the files of the host executor share. A move is one step of one tile: where its operands
 * are, and how its data travels.
 */
#pragma once

#include "exec/host/executor.h"

struct move {
    const struct plan_step *step;
    const struct plan_operand *sources;
    const struct plan_operand *destinations;
    size_t first_length;    /* of its first piece */
    enum form form;         /* of the destinations */
    enum protocol protocol; /* on the links that it writes */
    char *multicast_slot;   /* with PROTOCOL_MULTICAST */
    bool is_copy;
    bool reads_zero_copy;
    bool fills_cold_slot;
    bool streams_cold_slots;
    int destination_count; /* that are written: a link with zero-copy is not */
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

static inline bool run_is_traced(const struct host_run *run) {
    return UNLIKELY(run->tracing == TRACING_BEGUN);
}

/* ---- Whether a step can be taken. If not, these note in the run what it waits for. ---- */

/* RUN_DONE means that there is a message, and that it belongs to this call. */
static inline enum run_outcome await_message(struct host_run *run, int peer) {
    const struct link *link = &run->schedule->links[peer];
    const struct link_message *message = link_peek(link);
    run->peer = peer;
    if (!message) {
        return RUN_BLOCKED;
    }
    __builtin_prefetch(link_message_ahead(link, 1)); /* it may be there already */
    struct signature *ours = &run->operation->signature;
    if (UNLIKELY(!signature_equal(&message->signature, ours)) &&
        !signature_accept(ours, &message->signature)) {
        run->disagreeing = message->signature;
        return RUN_MISMATCH;
    }
    return RUN_DONE;
}

static inline enum run_outcome await_links(struct host_run *run, const struct plan_step *step) {
    const struct plan_operand *sources = plan_sources(run->schedule->plan, step);
    for (int i = 0; i < step->source_count; i++) {
        if (sources[i].place == PLACE_LINK) {
            const enum run_outcome outcome = await_message(run, sources[i].peer);
            if (outcome != RUN_DONE) {
                return outcome;
            }
        }
    }
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &sources[step->source_count + i];
        if (destination->place == PLACE_LINK &&
            !link_has_room(&run->schedule->links[destination->peer])) {
            run->peer = destination->peer;
            run->awaits_room = true;
            return RUN_BLOCKED;
        }
    }
    return RUN_DONE;
}

/* ---- shortcuts.c: loops for the commonest small plans ---- */

/* NULL if the schedule needs the general loop. */
advance_function *shortcut_for(const struct host_schedule *schedule);

/* ---- protocols.c: zero-copy and multicast, between the ranks of one host ---- */

/* Points the next message of each link to the caller's buffer, if all the peers can read that. */
bool zero_copy_try(struct host_run *run, const struct move *move);

/* After a move that has read peers' buffers: an error if one may have changed meanwhile. */
rondo_status zero_copy_check_senders(const struct host_run *run, const struct move *move);

/* The caller may change its buffers once we return, so the peers must have read them by then. */
enum run_outcome zero_copy_await_readers(struct host_run *run);

/* Whether a step of the plan copies to several links. */
bool multicast_suits(const struct plan *plan);

/* For a copy that goes to no other host. On success it has set the move's multicast slot. */
bool multicast_try(const struct host_run *run, struct move *move);

/* ---- remote.c: links to other hosts ---- */

/* Whether the move writes to an endpoint. If so, the second tries PROTOCOL_ADDRESS. */
bool remote_is_written(const struct host_run *run, const struct move *move);
bool remote_try_by_address(const struct host_run *run, const struct move *move);

/* A message that is only to be copied into the output may as well be received there. */
void remote_post_receive(const struct host_run *run, struct move *move);

/* Call these before link_send, and in a traced run before link_take. */
void remote_note_send(struct host_run *run, struct link *link, size_t bytes);
void remote_trace_take(const struct host_run *run, const struct link *link, size_t bytes);

/* Takes steps, pushes and pulls in turn. The run ends once all that it sent has left. */
enum run_outcome remote_advance(struct host_run *run, advance_function *take_steps);

/* Loops for the commonest small plans. They send what the general loop would, so ranks may mix. */
#include "exec/host/move.h"

static inline void copy(const struct host_run *run, void *to, const void *from, size_t bytes) {
    const struct reduce_destination destination = {.data = to};
    run->executor->kernels->copy(from, &destination, 1, bytes);
}

static inline void send_copy(const struct host_run *run, struct link *link, const void *from,
                             size_t bytes) {
    const bool fits_inline = bytes <= run->schedule->inline_bytes;
    copy(run, fits_inline ? link_next_message(link)->payload : link_next_slot(link), from, bytes);
    link_send(link, fits_inline ? PROTOCOL_INLINE : PROTOCOL_SLOT, &run->operation->signature);
}

/* Two ranks send each other all of their inputs, and both combine. */
static bool is_swap(const struct host_schedule *schedule) {
    const struct plan *plan = schedule->plan;
    if (plan->shape.kind != KIND_ALL_REDUCE || plan->shape.rank_count != 2 ||
        plan->step_count != 2 || plan->chunk_count != 1 || schedule->scales_input) {
        return false;
    }
    const struct plan_step *send = &plan->steps[0];
    const struct plan_step *combine = &plan->steps[1];
    return send->source_count == 1 && send->destination_count == 1 &&
           plan_sources(plan, send)->place == PLACE_INPUT &&
           plan_destinations(plan, send)->form == FORM_INPUT && combine->source_count == 2 &&
           combine->destination_count == 1 &&
           plan_sources(plan, combine)[plan->shape.rank].place == PLACE_INPUT &&
           plan_sources(plan, combine)[1 - plan->shape.rank].form == FORM_INPUT;
}

static enum run_outcome advance_swap(struct host_run *run) {
    const struct host_schedule *schedule = run->schedule;
    const struct operation *operation = run->operation;
    const int rank = schedule->plan->shape.rank;
    const int peer = 1 - rank;
    struct link *link = &schedule->links[peer];
    const bool sends = run->step == 0;
    if (sends) {
        if (!link_has_room(link)) {
            run->peer = peer;
            return RUN_BLOCKED;
        }
        send_copy(run, link, operation->input, operation->input_bytes);
        run->step = 1;
    }
    const enum run_outcome outcome = await_message(run, peer);
    if (outcome != RUN_DONE) {
        return outcome == RUN_BLOCKED && sends ? RUN_ADVANCED : outcome;
    }
    struct reduce_source sources[2] = {{.form = FORM_INPUT}, {.form = FORM_INPUT}};
    sources[rank].data = operation->input;
    sources[peer].data = link_payload(link, link_front(link));
    const struct reduce_destination output = {.data = operation->output};
    const struct reduce_task job = {.sources = sources,
                                    .destinations = &output,
                                    .source_count = 2,
                                    .destination_count = 1,
                                    .destination_form = FORM_RESULT,
                                    .count = schedule->tiling.total_length,
                                    .rank_count = 2};
    schedule->reduce(&job);
    link_take(link);
    return RUN_DONE;
}

/*
 * Every step copies one whole, short chunk between the caller's buffers and links. The loop
 * reads no zero-copy message, so the buffers must be too small for a peer to send one.
 */
static bool is_short_copies(const struct host_schedule *schedule) {
    const struct plan *plan = schedule->plan;
    const struct tiling *tiling = &schedule->tiling;
    bool is_plain = !schedule->reduce && plan->scratch_chunks == 0 && tiling->chunk_length > 0 &&
                    tiling->chunk_length * (size_t)plan->chunk_count == tiling->total_length &&
                    tiling->chunk_length * schedule->element_bytes < SMALLEST_TIMED_COPY &&
                    tiling->total_length * schedule->element_bytes < HEAP_SMALLEST_SHARED;
    for (int i = 0; is_plain && i < plan->step_count; i++) {
        is_plain = plan->steps[i].chunk_count == 1 && plan->steps[i].source_count == 1;
    }
    return is_plain;
}

static inline char *chunk_of(const struct host_run *run, const struct plan_operand *operand,
                             size_t bytes) {
    char *buffer =
        operand->place == PLACE_INPUT ? (char *)run->operation->input : run->operation->output;
    return buffer + (size_t)operand->chunk * bytes;
}

static enum run_outcome advance_short_copies(struct host_run *run) {
    const struct host_schedule *schedule = run->schedule;
    const struct plan *plan = schedule->plan;
    const size_t bytes = schedule->tiling.chunk_length * schedule->element_bytes;
    const bool prefetches =
        bytes <= schedule->inline_bytes && kind_table[plan->shape.kind].rooted != ROOTED_NOT;
    for (const int first = run->step; run->step < plan->step_count; run->step++) {
        const struct plan_step *step = &plan->steps[run->step];
        const enum run_outcome outcome = await_links(run, step);
        if (outcome != RUN_DONE) {
            return outcome == RUN_BLOCKED && run->step > first ? RUN_ADVANCED : outcome;
        }
        const struct plan_operand *source = plan_sources(plan, step);
        struct link *link = source->place == PLACE_LINK ? &schedule->links[source->peer] : NULL;
        const char *from =
            link ? link_payload(link, link_front(link)) : chunk_of(run, source, bytes);
        for (int i = 0; i < step->destination_count; i++) {
            const struct plan_operand *destination = &plan_destinations(plan, step)[i];
            if (destination->place == PLACE_LINK) {
                struct link *to = &schedule->links[destination->peer];
                send_copy(run, to, from, bytes);
                if (prefetches) {
                    link_prefetch_sends(to);
                }
            } else if (chunk_of(run, destination, bytes) != from) {
                copy(run, chunk_of(run, destination, bytes), from, bytes);
            }
        }
        if (link) {
            if (prefetches) {
                link_prefetch_takes(link);
            }
            link_take(link);
        }
    }
    return RUN_DONE;
}

advance_function *shortcut_for(const struct host_schedule *schedule) {
    if (schedule->is_remote || schedule->tiling.tile_count != 1) {
        return NULL;
    }
    if (is_swap(schedule)) {
        return advance_swap;
    }
    return is_short_copies(schedule) ? advance_short_copies : NULL;
}

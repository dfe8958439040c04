/* The host executor's inner loop: no allocation, no lock and no system call. */
#include "exec/host/move.h"

static inline rondo_status find_sources(struct host_run *run, struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    struct host_executor *executor = run->executor;
    for (int i = 0; i < move->step->source_count; i++) {
        const struct plan_operand *operand = &move->sources[i];
        struct reduce_source *source = &executor->sources[i];
        size_t *stride = &executor->source_strides[i];
        source->form = form_of(schedule, operand);
        if (operand->place != PLACE_LINK) {
            source->data = locate(run, operand, stride);
            continue;
        }
        const struct link *link = &schedule->links[operand->peer];
        const struct link_message *message = link_front(link);
        *stride = schedule->tiling.tile_length * width_of(schedule, source->form);
        if (message->protocol == PROTOCOL_INLINE) {
            source->data = message->payload;
        } else if (message->protocol == PROTOCOL_SLOT) {
            source->data = link_slot(link, message->slot);
        } else if (message->protocol != PROTOCOL_ZERO_COPY) {
            source->data = link_payload(link, message);
        } else {
            const char *data;
            RETURN_IF_FAILED(links_map(&executor->links, operand->peer, &message->key, &data));
            source->data = data;
            *stride = schedule->tiling.chunk_length * schedule->element_bytes;
            move->reads_zero_copy = true;
        }
    }
    return RONDO_OK;
}

static inline enum protocol choose_protocol(struct host_run *run, struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    const struct plan_step *step = move->step;
    if (move->first_length * width_of(schedule, move->form) <= schedule->inline_bytes &&
        (step->chunk_count == 1 ||
         tiling_piece_length(&schedule->tiling, step->chunk + 1, run->tile) == 0)) {
        return PROTOCOL_INLINE;
    }
    if (UNLIKELY(schedule->is_remote) && remote_is_written(run, move)) {
        return remote_try_by_address(run, move) ? PROTOCOL_ADDRESS : PROTOCOL_SLOT;
    }
    if (UNLIKELY(run->shares_input || run->shares_output) && zero_copy_try(run, move)) {
        return PROTOCOL_ZERO_COPY;
    }
    if (schedule->fans_out && move->is_copy && multicast_try(run, move)) {
        return PROTOCOL_MULTICAST;
    }
    return PROTOCOL_SLOT;
}

/* An answer goes into the slot of the message that it answers: those lines are already here. */
static inline void answer_in_place(const struct host_run *run, const struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    const size_t width = width_of(schedule, move->form);
    for (int i = 0; i < move->step->source_count; i++) {
        const struct plan_operand *source = &move->sources[i];
        if (source->place != PLACE_LINK || width_of(schedule, form_of(schedule, source)) != width) {
            continue;
        }
        struct link *link = &schedule->links[source->peer];
        if (link_front(link)->protocol == PROTOCOL_SLOT && link_known_room(link) > 0) {
            link_keep_slot(link, 0);
        }
    }
}

static bool streams_cold_slot(struct host_executor *executor, struct move *move) {
    if (!move->fills_cold_slot) {
        move->fills_cold_slot = true;
        move->streams_cold_slots = cold_slots_should_stream(&executor->cold_slots[move->is_copy]);
    }
    return move->streams_cold_slots;
}

static inline void find_destinations(struct host_run *run, struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    struct host_executor *executor = run->executor;
    int count = 0;
    for (int i = 0; i < move->step->destination_count; i++) {
        const struct plan_operand *operand = &move->destinations[i];
        struct reduce_destination *destination = &executor->destinations[count];
        size_t *stride = &executor->destination_strides[count];
        destination->streaming = operand->place == PLACE_OUTPUT && run->streams_output;
        if (operand->place != PLACE_LINK) {
            destination->data = locate(run, operand, stride);
            /* In place, a rank's own data is often where it belongs already. */
            const bool is_there = move->is_copy && destination->data == executor->sources[0].data;
            const bool is_late = move->step == schedule->late_step && i == 0;
            count += !is_there && !is_late;
        } else if (move->protocol == PROTOCOL_SLOT || move->protocol == PROTOCOL_INLINE) {
            const struct link *link = &schedule->links[operand->peer];
            destination->data = move->protocol == PROTOCOL_INLINE ? link_next_message(link)->payload
                                                                  : link_next_slot(link);
            *stride = schedule->tiling.tile_length * width_of(schedule, move->form);
            const bool flows_one_way = move->is_copy || move->reads_zero_copy;
            if (schedule->times_cold_slots && flows_one_way && link_next_slot_is_cold(link)) {
                destination->streaming = streams_cold_slot(executor, move);
            }
            count++;
        }
    }
    if (move->protocol == PROTOCOL_MULTICAST) {
        const bool streams = schedule->times_cold_slots && streams_cold_slot(executor, move);
        executor->destinations[count] = (struct reduce_destination){move->multicast_slot, streams};
        executor->destination_strides[count++] =
            schedule->tiling.tile_length * width_of(schedule, move->form);
    }
    move->destination_count = count;
}

static inline void combine_pieces(const struct host_run *run, const struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    const struct host_executor *executor = run->executor;
    const struct plan_step *step = move->step;
    struct reduce_task job = {.sources = executor->sources,
                              .destinations = executor->destinations,
                              .source_count = step->source_count,
                              .destination_count = move->destination_count,
                              .destination_form = move->form,
                              .count = move->first_length,
                              .rank_count = schedule->plan->shape.rank_count,
                              .scalar = run->operation->scalar};
    for (int piece = 1; job.count > 0; piece++) {
        if (move->is_copy) {
            executor->kernels->copy(job.sources[0].data, job.destinations, job.destination_count,
                                    job.count * width_of(schedule, move->form));
        } else {
            schedule->reduce(&job);
        }
        if (piece == step->chunk_count) {
            return;
        }
        job.count = tiling_piece_length(&schedule->tiling, step->chunk + piece, run->tile);
        for (int i = 0; i < job.source_count; i++) {
            executor->sources[i].data =
                (const char *)executor->sources[i].data + executor->source_strides[i];
        }
        for (int i = 0; i < job.destination_count; i++) {
            executor->destinations[i].data =
                (char *)executor->destinations[i].data + executor->destination_strides[i];
        }
    }
}

static void fill_cold_slots(const struct host_run *run, const struct move *move) {
    const int64_t began = clock_now();
    combine_pieces(run, move);
    if (move->streams_cold_slots) {
        reduce_fence();
    }
    const size_t bytes = payload_bytes(run, move, move->form) * (size_t)move->destination_count;
    if (bytes >= SMALLEST_TIMED_COPY) {
        cold_slots_note(&run->executor->cold_slots[move->is_copy], move->streams_cold_slots, bytes,
                        clock_now() - began);
    }
}

static inline rondo_status move_data(struct host_run *run, struct move *move) {
    RETURN_IF_FAILED(find_sources(run, move));
    move->form = form_of(run->schedule, move->destinations);
    move->is_copy = move->step->source_count == 1 && run->executor->sources[0].form == move->form;
    move->protocol = choose_protocol(run, move);
    if (!move->is_copy && move->protocol == PROTOCOL_SLOT && move->step->destination_count > 1) {
        answer_in_place(run, move);
    }
    find_destinations(run, move);
    if (move->fills_cold_slot) {
        fill_cold_slots(run, move);
    } else if (move->destination_count > 0) {
        combine_pieces(run, move);
    }
    /* The message's release does not order streamed stores before it. */
    if (UNLIKELY(move->protocol == PROTOCOL_ZERO_COPY) && run->streams_output &&
        !(move->is_copy && move->sources->place == PLACE_INPUT)) {
        reduce_fence();
    }
    return UNLIKELY(move->reads_zero_copy) ? zero_copy_check_senders(run, move) : RONDO_OK;
}

static inline enum run_outcome run_step(struct host_run *run) {
    const struct host_schedule *schedule = run->schedule;
    const struct plan_step *step = &schedule->plan->steps[run->step];
    struct move move = {.step = step,
                        .sources = plan_sources(schedule->plan, step),
                        .destinations = plan_destinations(schedule->plan, step),
                        .protocol = PROTOCOL_INLINE};
    const enum run_outcome outcome = await_links(run, step);
    if (outcome != RUN_DONE) {
        if (UNLIKELY(schedule->is_remote) && outcome == RUN_BLOCKED) {
            remote_post_receive(run, &move);
        }
        return outcome;
    }
    if (step->chunk_count > 0) {
        move.first_length = tiling_piece_length(&schedule->tiling, step->chunk, run->tile);
    }
    if (move.first_length > 0) {
        run->status = move_data(run, &move);
        if (UNLIKELY(run->status != RONDO_OK)) {
            return RUN_FAILED;
        }
    }
    for (int i = 0; i < step->destination_count; i++) {
        if (move.destinations[i].place == PLACE_LINK) {
            struct link *link = &schedule->links[move.destinations[i].peer];
            if (UNLIKELY(link->endpoint)) {
                remote_note_send(run, link, payload_bytes(run, &move, move.form));
            }
            link_send(link, move.protocol, &run->operation->signature);
        }
    }
    for (int i = 0; i < step->source_count; i++) {
        if (move.sources[i].place == PLACE_LINK) {
            struct link *link = &schedule->links[move.sources[i].peer];
            if (UNLIKELY(link->endpoint) && run_is_traced(run)) {
                const enum form form = form_of(schedule, &move.sources[i]);
                remote_trace_take(run, link, payload_bytes(run, &move, form));
            }
            link_take(link);
        }
    }
    return RUN_DONE;
}

static void make_late_copy(struct host_run *run) {
    const struct host_schedule *schedule = run->schedule;
    const size_t bytes = schedule->tiling.chunk_length * schedule->element_bytes;
    const size_t offset = (size_t)schedule->late_step->chunk * bytes;
    const struct reduce_destination output = {run->operation->output + offset, run->streams_output};
    if (output.data != run->operation->input + offset) {
        run->executor->kernels->copy(run->operation->input + offset, &output, 1, bytes);
    }
    run->owes_late_copy = false;
}

static enum run_outcome advance_any_plan(struct host_run *run) {
    const size_t tile_count = run->schedule->tiling.tile_count;
    const int step_count = run->schedule->plan->step_count;
    enum run_outcome when_blocked = RUN_BLOCKED;
    while (run->batch_start < tile_count) {
        const size_t batch_end = min_size(run->batch_start + PLAN_BATCH_TILES, tile_count);
        for (; run->step < step_count; run->step++) {
            for (; run->tile < batch_end; run->tile++) {
                const enum run_outcome outcome = run_step(run);
                if (outcome != RUN_DONE) {
                    return outcome == RUN_BLOCKED ? when_blocked : outcome;
                }
                when_blocked = RUN_ADVANCED;
            }
            run->tile = run->batch_start;
        }
        run->step = 0;
        run->batch_start = batch_end;
        run->tile = batch_end;
    }
    if (run->owes_late_copy) {
        make_late_copy(run);
    }
    if (run->streams_output) {
        reduce_fence();
    }
    if (UNLIKELY(run->shares_input || run->shares_output) &&
        zero_copy_await_readers(run) != RUN_DONE) {
        return when_blocked;
    }
    return RUN_DONE;
}

enum run_outcome host_run_advance_untraced(struct host_run *run) {
    if (run->schedule->shortcut) {
        return run->schedule->shortcut(run);
    }
    return run->schedule->is_remote ? remote_advance(run, advance_any_plan) : advance_any_plan(run);
}

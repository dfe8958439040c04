#include "exec/host/executor.h"

#include "exec/host/move.h"

#include <string.h>

rondo_status host_executor_open(struct host_executor *executor, const struct peer_table *peers,
                                enum isa isa) {
    executor->peers = peers;
    executor->kernels = reduce_kernels_for(isa);
    if (!executor->kernels) {
        return fail(RONDO_ERROR_ARGUMENT, "RONDO_ISA names an instruction set that this CPU lacks");
    }
    return links_open(&executor->links, peers);
}

rondo_status host_executor_link(struct host_executor *executor, const struct placement *placement,
                                char *link_region, const struct transport *network,
                                int ranks_per_core) {
    executor->smallest_streamed_output =
        max_size(executor->kernels->cache_bytes / (size_t)ranks_per_core, HEAP_SMALLEST_SHARED);
    return links_attach(&executor->links, placement, link_region, network);
}

static void free_operands(struct host_executor *executor) {
    free(executor->sources);
    free(executor->destinations);
    free(executor->source_strides);
    free(executor->destination_strides);
    executor->operand_capacity = 0;
}

void host_executor_close(struct host_executor *executor) {
    links_close(&executor->links);
    free(executor->scratch);
    free(executor->saved_input);
    free_operands(executor);
    *executor = (struct host_executor){0};
}

static bool grow(void *array_pointer, size_t bytes) {
    void **array = array_pointer;
    void *grown = realloc(*array, bytes);
    if (grown) {
        *array = grown;
    }
    return grown != NULL;
}

static rondo_status reserve_operands(struct host_executor *executor, const struct plan *plan) {
    int most = 1;
    for (int i = 0; i < plan->step_count; i++) {
        const int count = plan->steps[i].source_count + plan->steps[i].destination_count;
        most = count > most ? count : most;
    }
    if (most <= executor->operand_capacity) {
        return RONDO_OK;
    }
    const size_t count = (size_t)most;
    if (!grow(&executor->sources, count * sizeof *executor->sources) ||
        !grow(&executor->destinations, count * sizeof *executor->destinations) ||
        !grow(&executor->source_strides, count * sizeof(size_t)) ||
        !grow(&executor->destination_strides, count * sizeof(size_t))) {
        return fail_no_memory("a plan's operands");
    }
    executor->operand_capacity = most;
    return RONDO_OK;
}

static rondo_status reserve_scratch(struct host_executor *executor,
                                    const struct host_schedule *schedule) {
    const size_t tiles = min_size(schedule->tiling.tile_count, PLAN_BATCH_TILES);
    const size_t bytes = tiles * (size_t)schedule->plan->scratch_chunks *
                         schedule->tiling.tile_length * schedule->partial_bytes;
    if (bytes <= executor->scratch_bytes) {
        return RONDO_OK;
    }
    char *scratch = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));
    if (!scratch) {
        return fail_no_memory("scratch space");
    }
    free(executor->scratch);
    executor->scratch = scratch;
    executor->scratch_bytes = bytes;
    return RONDO_OK;
}

/*
 * If each chunk of the input has one reader, any result for that chunk comes after the read. A peer
 * may then read it in place even though the result will overwrite it.
 */
static rondo_status find_reads_input_once(const struct plan *plan, bool *once) {
    bool *was_read = calloc((size_t)plan->chunk_count, sizeof *was_read);
    if (!was_read) {
        return fail_no_memory("a plan");
    }
    *once = true;
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        for (int i = 0; i < step->source_count; i++) {
            const struct plan_operand *source = &plan_sources(plan, step)[i];
            for (int j = 0; source->place == PLACE_INPUT && j < step->chunk_count; j++) {
                const bool is_shared = step->source_count == 1 && step->destination_count > 1;
                *once &= !was_read[source->chunk + j] && !is_shared;
                was_read[source->chunk + j] = true;
            }
        }
    }
    free(was_read);
    return RONDO_OK;
}

/*
 * A broadcast's root serves its peers first, unless its input would have to come from memory twice.
 * An all-to-all's own block is copied fastest in one piece.
 */
static bool gains_from_late_copy(const struct host_executor *executor,
                                 const struct host_schedule *schedule,
                                 const struct operation *operation) {
    const bool is_large = operation->output_bytes >= executor->smallest_streamed_output;
    const bool is_whole_broadcast =
        operation->kind == KIND_BROADCAST && schedule->plan->chunk_count == 1;
    return !schedule->is_remote && !schedule->shortcut &&
           (is_large ? operation->kind == KIND_ALL_TO_ALL : is_whole_broadcast);
}

/* A step that copies one chunk of the input to the same of the output, if nothing reads that. */
static const struct plan_step *find_own_copy(const struct plan *plan) {
    const struct plan_step *found = NULL;
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        const struct plan_operand *sources = plan_sources(plan, step);
        for (int i = 0; i < step->source_count; i++) {
            if (sources[i].place == PLACE_OUTPUT) {
                return NULL;
            }
        }
        const struct plan_operand *first = plan_destinations(plan, step);
        if (step->chunk_count == 1 && sources->place == PLACE_INPUT &&
            first->place == PLACE_OUTPUT && sources->chunk == step->chunk &&
            first->chunk == step->chunk) {
            found = step;
        }
    }
    return found;
}

static rondo_status connect_links(struct host_executor *executor, enum link_use use,
                                  struct host_schedule *schedule) {
    schedule->links = executor->links.by_peer[use];
    for (int i = 0; i < schedule->plan->operand_count; i++) {
        const struct plan_operand *operand = &schedule->plan->operands[i];
        if (operand->place == PLACE_LINK) {
            RETURN_IF_FAILED(links_connect(&executor->links, operand->peer, use));
            schedule->is_remote |= schedule->links[operand->peer].endpoint != NULL;
        }
    }
    return RONDO_OK;
}

rondo_status host_schedule_make(struct host_executor *executor, const struct plan *plan,
                                const struct operation *operation, bool inline_payload,
                                struct host_schedule *schedule) {
    const struct lowered_op lowered = lower_op(operation->type, operation->op);
    const struct type_info *type = &type_table[lowered.type];
    const size_t count = operation->count * (type_table[operation->type].bytes / type->bytes);
    const bool reduces = operation->op != OP_COPY;
    const bool scales_input = operation->op == OP_PREMUL_SUM;
    const bool sends_partials = reduces && (plan->has_partials || scales_input);
    const size_t widest = sends_partials ? type->partial_bytes : type->bytes;
    const size_t longest_tile = executor->links.slot_bytes / widest / (size_t)plan->message_chunks;
    if (longest_tile == 0) {
        return fail(RONDO_ERROR_INTERNAL, "a message of %d chunks does not fit a slot",
                    plan->message_chunks);
    }
    *schedule = (struct host_schedule){
        .plan = plan,
        .tiling = tiling_for(operation->kind, count, lowered.type, plan->chunk_count, longest_tile),
        .reduce = reduces ? executor->kernels->reduce[lowered.type][lowered.op] : NULL,
        .element_bytes = (uint8_t)type->bytes,
        .partial_bytes = (uint8_t)widest,
        .inline_bytes = inline_payload ? LINK_INLINE_BYTES : 0,
        .scales_input = scales_input};
    const enum link_use use =
        kind_is_transfer(operation->kind) ? LINK_FOR_TRANSFERS : LINK_FOR_COLLECTIVES;
    RETURN_IF_FAILED(connect_links(executor, use, schedule));
    schedule->fans_out = multicast_suits(plan);
    schedule->shortcut = shortcut_for(schedule);
    schedule->times_cold_slots = schedule->tiling.tile_length * widest >= SMALLEST_TIMED_COPY;
    schedule->late_step =
        gains_from_late_copy(executor, schedule, operation) ? find_own_copy(plan) : NULL;
    RETURN_IF_FAILED(find_reads_input_once(plan, &schedule->reads_input_once));
    RETURN_IF_FAILED(reserve_operands(executor, plan));
    return reserve_scratch(executor, schedule);
}

rondo_status host_executor_save_input(struct host_executor *executor, struct operation *operation) {
    executor->saved_input = malloc(operation->input_bytes);
    if (!executor->saved_input) {
        return fail_no_memory("a copy of an input that overlaps the output");
    }
    operation->input = memcpy(executor->saved_input, operation->input, operation->input_bytes);
    return RONDO_OK;
}

void host_run_prepare_large(struct host_run *run) {
    const struct operation *operation = run->operation;
    const bool is_all_to_all = operation->kind == KIND_ALL_TO_ALL;
    const bool replaces_input =
        operation_overlaps_itself(operation) && (run->schedule->reduce || is_all_to_all);

    TAILQ_INIT(&run->unflushed);
    /* An output that replaces the input was just read, so it is in the cache already. */
    run->streams_output =
        operation->output_bytes >= run->executor->smallest_streamed_output && !replaces_input;
    /* What an all-to-all receives does not wait for the peer's read of what it replaces. */
    run->input_stays = !replaces_input || (run->schedule->reads_input_once && !is_all_to_all);
    if (max_size(operation->input_bytes, operation->output_bytes) < HEAP_SMALLEST_SHARED) {
        return;
    }
    run->shares_input = run->input_stays &&
                        heap_find(operation->input, operation->input_bytes, &run->input_allocation);
    run->shares_output =
        heap_find(operation->output, operation->output_bytes, &run->output_allocation);
}

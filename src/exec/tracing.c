/* The one place where an operation reaches the ring, NVTX and the profiler plugin. */
#include "exec/tracing.h"

#include "algo/algo.h"
#include "trace/nvtx.h"

/* Tools tie a kernel to the ranges that are open on its thread. Those of runs overlap. */
static bool nests_on_thread(const struct traced_operation *traced) {
    return traced->span.event.type == EVENT_ENQUEUE;
}

void traced_operation_open(struct traced_operation *traced, const struct traced_comm *comm,
                           const struct operation *operation) {
    if (trace_has_sink(SINK_NVTX)) {
        const char *name = kind_table[operation->kind].name;
        if (nests_on_thread(traced)) {
            nvtx_push(name, operation->count);
            traced->nvtx_range = 1;
        } else {
            traced->nvtx_range = nvtx_start(name, operation->count);
        }
    }
    span_open(&traced->span, traced->key);
    if (comm->profiled) {
        const struct profiled_call call = {.kind = operation->kind,
                                           .type = operation->type,
                                           .count = operation->count,
                                           .root = operation->root,
                                           .input = operation->input,
                                           .output = operation->output,
                                           .stream = operation->stream,
                                           .algorithm = algo_name(traced->span.event.algorithm)};
        traced->profiled = profiler_describe(comm->profiled, &call);
    }
}

static void expect_steps(const struct traced_operation *traced, const struct traced_comm *comm,
                         const struct plan_operand *operands, int count, bool is_send,
                         size_t tile_count) {
    for (const struct plan_operand *operand = operands; operand < operands + count; operand++) {
        if (operand->place == PLACE_LINK && comm->is_remote(comm->owner, operand->peer)) {
            profiler_expect_steps(traced->profiled, operand->peer, is_send, tile_count);
        }
    }
}

void traced_operation_note_plan(const struct traced_operation *traced,
                                const struct traced_comm *comm, const struct plan *plan,
                                size_t tile_count, bool is_inline) {
    if (is_inline) {
        profiler_note_inline(traced->profiled);
    }
    if (!comm->is_remote || !profiler_wants_steps(traced->profiled)) {
        return;
    }
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        expect_steps(traced, comm, plan_sources(plan, step), step->source_count, false, tile_count);
        expect_steps(traced, comm, plan_destinations(plan, step), step->destination_count, true,
                     tile_count);
    }
}

void traced_operation_close(struct traced_operation *traced) {
    const bool is_enqueueing = nests_on_thread(traced);
    span_close(&traced->span, traced->key);
    if (traced->nvtx_range && is_enqueueing) {
        nvtx_pop();
    } else if (traced->nvtx_range) {
        nvtx_end(traced->nvtx_range);
    }
    if (traced->profiled && is_enqueueing) {
        profiler_abandon(traced->profiled); /* or its kernel would have taken it over */
    } else if (traced->profiled) {
        profiler_end_run(traced->profiled);
    }
    traced->profiled = NULL;
}

/* Records a run from its first advance to its last, whichever thread drives it. */
#include "algo/algo.h"
#include "exec/host/executor.h"

/*
 * The first tile goes through the whole plan before any other, so a wait there is one for a peer to
 * arrive. A rank that only sends feels a late peer when the link is full.
 */
static bool awaits_arrival(const struct host_run *run) {
    const struct operation *operation = run->operation;
    const enum rooted rooted = kind_table[operation->kind].rooted;
    const bool is_root = operation->root == run->schedule->plan->shape.rank;
    const bool only_sends = operation->kind == KIND_SEND || (rooted == ROOTED_INPUT && is_root) ||
                            (rooted == ROOTED_OUTPUT && !is_root);
    return run->tile <= (only_sends ? LINK_DEPTH : 0);
}

/* Its work takes less than a microsecond, so its end serves as the time of arrival. */
static bool is_small(const struct operation *operation) {
    return operation->input_bytes + operation->output_bytes <= 4 * KIB;
}

static void close_span(struct traced_operation *traced, bool arrives_at_end) {
    struct event *event = &traced->span.event;
    event->end = trace_now();
    if (event->arrived == 0) {
        event->arrived = arrives_at_end ? event->end : event->start;
    }
    traced_operation_close(traced);
}

static inline bool describe(struct host_run *run, int64_t start) {
    const struct traced_comm *comm = run->executor->traced_comm;
    const bool is_traced = describe_operation(comm, EVENT_OPERATION, run->operation,
                                              run->schedule->plan->algorithm, start, &run->traced);
    run->tracing = is_traced ? TRACING_BEGUN : TRACING_DECLINED;
    return is_traced;
}

/*
 * A small call over shared memory is stamped and recorded while its messages travel. So one that
 * never waits reads the clock once, and has no length to speak of.
 */
static enum run_outcome begin_quickly(struct host_run *run) {
    const enum run_outcome outcome = host_run_advance_untraced(run);
    const int64_t now = trace_now();
    const int64_t start = outcome == RUN_DONE ? now - 1 : now;
    describe(run, start);
    struct event *event = &run->traced.span.event;
    if (outcome == RUN_DONE) {
        event->arrived = start;
        event->end = now;
    }
    span_open_quickly(&run->traced.span);
    return outcome;
}

static void open_run(struct host_run *run) {
    const struct traced_comm *comm = run->executor->traced_comm;
    const struct host_schedule *schedule = run->schedule;
    traced_operation_open(&run->traced, comm, run->operation);
    if (run->traced.profiled) {
        const size_t tile_bytes = schedule->tiling.tile_length * schedule->element_bytes;
        traced_operation_note_plan(&run->traced, comm, schedule->plan, schedule->tiling.tile_count,
                                   tile_bytes <= schedule->inline_bytes);
        profiler_begin_run(run->traced.profiled);
    }
}

static enum run_outcome begin(struct host_run *run) {
    const struct operation *operation = run->operation;
    const bool has_other_sinks = trace_has_sink(SINK_NVTX | SINK_PLUGIN);
    if (is_small(operation) && !operation->is_queued && !run->schedule->is_remote &&
        !has_other_sinks && !run->executor->traced_comm->current_key) {
        return begin_quickly(run);
    }
    if (!describe(run, trace_now())) {
        return host_run_advance_untraced(run);
    }
    open_run(run);
    const enum run_outcome outcome = host_run_advance_untraced(run);
    if (outcome == RUN_DONE) {
        close_span(&run->traced, false);
    }
    return outcome;
}

enum run_outcome host_run_advance_traced(struct host_run *run) {
    if (run->tracing != TRACING_BEGUN) {
        return run->tracing == TRACING_UNDECIDED ? begin(run) : host_run_advance_untraced(run);
    }
    const int64_t looked_at = !is_small(run->operation) && awaits_arrival(run) ? trace_now() : 0;
    const enum run_outcome outcome = host_run_advance_untraced(run);
    if (outcome != RUN_BLOCKED && looked_at != 0) {
        run->traced.span.event.arrived = looked_at;
    }
    if (outcome == RUN_DONE) {
        close_span(&run->traced, is_small(run->operation));
    }
    return outcome;
}

struct traced_operation *host_trace_begin(const struct host_executor *executor,
                                          const struct operation *operation) {
    struct traced_operation *traced = calloc(1, sizeof *traced);
    const int64_t start = operation->queueing.time ? operation->queueing.time : trace_now();
    if (!traced || !describe_operation(executor->traced_comm, EVENT_OPERATION, operation,
                                       ALGO_DIRECT, start, traced)) {
        free(traced);
        return NULL;
    }
    traced->span.event.sequence = operation->tag;
    traced_operation_open(traced, executor->traced_comm, operation);
    if (traced->profiled) {
        profiler_begin_run(traced->profiled);
    }
    return traced;
}

void host_trace_end(struct traced_operation *traced) {
    close_span(traced, true);
}

void host_trace_free(struct traced_operation *traced) {
    if (traced->profiled) {
        profiler_abandon(traced->profiled);
    }
    free(traced);
}

/* Records a run from its first advance to its last, whichever thread drives it. */
#include "algo/algo.h"
#include "exec/host/executor.h"
#include "trace/nvtx.h"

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

static void open_span(struct traced_operation *traced, const struct operation *operation) {
    if (trace_has_sink(SINK_NVTX)) {
        traced->nvtx_range = nvtx_start(kind_table[operation->kind].name, operation->count);
    }
    span_open(&traced->span, traced->key);
}

static void close_span(struct traced_operation *traced, bool arrives_at_end) {
    struct event *event = &traced->span.event;
    event->end = trace_now();
    if (event->arrived == 0) {
        event->arrived = arrives_at_end ? event->end : event->start;
    }
    span_close(&traced->span, traced->key);
    if (traced->nvtx_range) {
        nvtx_end(traced->nvtx_range);
    }
}

static inline bool describe(struct host_run *run, int64_t start) {
    const struct traced_comm *comm = run->executor->traced_comm;
    const bool is_traced = describe_operation(comm, EVENT_OPERATION, run->operation,
                                              run->schedule->plan->algorithm, start, &run->traced);
    run->tracing = is_traced ? TRACING_BEGUN : TRACING_DECLINED;
    run->traced.nvtx_range = 0;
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

static enum run_outcome begin(struct host_run *run) {
    const struct operation *operation = run->operation;
    const bool has_nvtx = trace_has_sink(SINK_NVTX);
    if (is_small(operation) && !operation->is_queued && !run->schedule->is_remote && !has_nvtx &&
        !run->executor->traced_comm->current_key) {
        return begin_quickly(run);
    }
    if (!describe(run, trace_now())) {
        return host_run_advance_untraced(run);
    }
    open_span(&run->traced, operation);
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
    open_span(traced, operation);
    return traced;
}

void host_trace_end(struct traced_operation *traced) {
    close_span(traced, true);
}

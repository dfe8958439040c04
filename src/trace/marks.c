/* The public calls that mark steps and ranges of computation on the calling thread. */
#include "trace/recorder.h"

#include "trace/nvtx.h"
#include "util/status.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    DEEPEST_RANGE = 32 /* deeper ones count as dropped */
};

struct range {
    struct span span;
    bool is_in_nvtx;
    char name[RING_TEXT_BYTES + 1];
};

/* Made at a thread's first mark while tracing is on. */
struct marks {
    struct span step;
    uint64_t step_in_nvtx;
    struct range ranges[DEEPEST_RANGE];
};

static _Thread_local struct marks *marks;
static _Thread_local unsigned depth; /* counted at all times, since tracing may start mid-range */
static pthread_key_t marks_key;

static void free_marks(void *memory) {
    marks = NULL;
    free(memory);
}

static void make_key(void) {
    pthread_key_create(&marks_key, free_marks);
}

static bool ensure_marks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!marks) {
        pthread_once(&once, make_key);
        marks = calloc(1, sizeof *marks);
        pthread_setspecific(marks_key, marks);
    }
    return marks != NULL;
}

static void end_step(int64_t now) {
    marks->step.event.end = now;
    span_close(&marks->step, NULL);
    if (marks->step_in_nvtx) {
        nvtx_end(marks->step_in_nvtx);
        marks->step_in_nvtx = 0;
    }
}

rondo_status rondo_trace_step_begin(uint64_t number) {
    if (trace_is_on() && ensure_marks()) {
        const int64_t now = trace_now();
        end_step(now);
        marks->step.event = (struct event){.type = EVENT_STEP, .start = now, .count = number};
        span_open(&marks->step, NULL);
        marks->step_in_nvtx = trace_has_sink(SINK_NVTX) ? nvtx_start("step", number) : 0;
    }
    return RONDO_OK;
}

rondo_status rondo_trace_step_end(void) {
    if (trace_is_on() && marks) {
        end_step(trace_now());
    }
    return RONDO_OK;
}

static void begin_range(struct range *range, const char *name) {
    snprintf(range->name, sizeof range->name, "%s", name);
    range->is_in_nvtx = trace_has_sink(SINK_NVTX);
    if (range->is_in_nvtx) {
        nvtx_push(name, 0);
    }
    range->span.event = (struct event){.type = EVENT_RANGE, .start = trace_now()};
    span_open(&range->span, range->name);
}

rondo_status rondo_trace_range_begin(const char *name) {
    RETURN_IF_FAILED(check_not_null(name, "trace_range_begin: name"));
    if (trace_is_on()) {
        if (depth < DEEPEST_RANGE && ensure_marks()) {
            begin_range(&marks->ranges[depth], name);
        } else {
            trace_count_lost(1);
        }
    }
    depth++;
    return RONDO_OK;
}

const struct span *marks_innermost_range(void) {
    if (!trace_has_sink(SINK_RING) || !marks || depth == 0 || depth > DEEPEST_RANGE) {
        return NULL;
    }
    const struct span *span = &marks->ranges[depth - 1].span;
    return span_is_open(span) ? span : NULL;
}

rondo_status rondo_trace_range_end(void) {
    if (depth == 0) {
        return fail(RONDO_ERROR_USAGE, "trace_range_end: this thread has no open range");
    }
    depth--;
    if (trace_is_on() && marks && depth < DEEPEST_RANGE) {
        struct range *range = &marks->ranges[depth];
        range->span.event.end = trace_now();
        span_close(&range->span, range->name);
        if (range->is_in_nvtx) {
            nvtx_pop();
            range->is_in_nvtx = false;
        }
    }
    return RONDO_OK;
}

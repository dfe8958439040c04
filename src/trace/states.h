/* Short hooks for what a thread is doing when it runs no operation. */
#ifndef RONDO_TRACE_STATES_H
#define RONDO_TRACE_STATES_H

#include "trace/recorder.h"

/* `state` starts as zeros. Staying in a state adds no event, and EVENT_NONE ends the last. */
static inline void trace_state(struct span *state, enum event_type type) {
    if (!trace_is_on() || (span_is_open(state) && state->event.type == type)) {
        return;
    }
    const int64_t now = trace_now();
    state->event.end = now;
    span_close(state, NULL);
    if (type != EVENT_NONE) {
        state->event = (struct event){.type = (uint8_t)type, .start = now};
        span_open(state, NULL);
    }
}

/* 0 while tracing is off. */
static inline int64_t trace_time(void) {
    return trace_is_on() ? trace_now() : 0;
}

/* Records what began at `start`, from trace_time, and ends now. */
static inline void trace_since(int64_t start, enum event_type type, uint64_t count) {
    if (UNLIKELY(start != 0)) {
        const struct event event = {
            .type = (uint8_t)type, .start = start, .end = trace_now(), .count = count};
        trace_add(&event, NULL);
    }
}

#endif

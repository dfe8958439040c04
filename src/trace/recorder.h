/*
 * Recording: no lock, no allocation, and no system call after a thread's first event. Callers test
 * trace_is_on first. It does no harm if tracing stops just then.
 */
#pragma once

#include "trace/ring.h"
#include "util/clock.h"

/* Where events go. */
enum sink {
    SINK_RING = 1,
    SINK_NVTX = 2,
    SINK_PLUGIN = 4 /* some communicator has a profiler plugin */
};

extern __attribute__((visibility("hidden"))) atomic_uint trace_sinks;

static inline bool trace_is_on(void) {
    return UNLIKELY(atomic_load_explicit(&trace_sinks, memory_order_relaxed));
}

static inline bool trace_has_sink(unsigned any_of) {
    return atomic_load_explicit(&trace_sinks, memory_order_acquire) & any_of;
}

/* clock_now to within some tens of nanoseconds, at half the cost. On one thread it always rises. */
int64_t trace_now(void);

/* An event that has begun. It is in the ring from then on, so a hang or a kill shows it. */
struct span {
    uint64_t position; /* 0 if it is not in the ring */
    unsigned generation;
    struct event event;
};

/*
 * `text` may be NULL, and the span is closed with the same. An event with no thread gets the
 * caller's. The caller sets the event's start first, and its end before closing. Its arrival,
 * sequence and algorithm may change until then.
 */
void span_open(struct span *span, const char *text);
void span_close(struct span *span, const char *text);

/*
 * The same with no text, in a position that the thread took beforehand. Taking one waits for all of
 * the thread's stores, and that would delay a small call by a cache miss. An event that has
 * its end already needs no closing.
 */
void span_open_quickly(struct span *span);

bool span_is_open(const struct span *span);

/* For an event that is over. */
void trace_add(const struct event *event, const char *text);

/* Reads back an event of this trace, unless it has been overwritten. */
bool trace_find(uint64_t position, struct event *event, char text[RING_TEXT_BYTES + 1]);

/* Whether this trace had begun by then. */
bool trace_covers(int64_t time);

void trace_count_lost(uint64_t events);

/* The calling thread's number in the ring, which is never 0 while tracing is on. */
uint16_t trace_thread(void);

/* The calling thread's innermost range, or NULL if that is not being recorded. */
const struct span *marks_innermost_range(void);

/* ---- What a thread is doing when it runs no operation ---- */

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

/* ---- For starting and stopping ---- */

/* Before tracing starts, from one thread at a time. The first call may take a millisecond. */
void trace_calibrate_clock(void);

/* For a thread that is about to touch the ring: a SIGBUS that is blocked ends the process. */
void unblock_bus_errors(void);

enum {
    BLOCK_CELLS = 1024
};

/* Its ring, capacity and flags are set once, before tracing first starts. */
extern __attribute__((visibility("hidden"))) struct recorder {
    struct ring *ring; /* mapped for ever, though what lies there changes with the trace */
    size_t capacity;
    atomic_bool *changed_blocks; /* set with release after a cell of the block is written */
    atomic_uint generation;      /* rises when the ring is emptied, which ends all open spans */
    _Atomic int64_t began_at;
} recorder;

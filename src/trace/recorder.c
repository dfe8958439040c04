#include "trace/recorder.h"

#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
    PREFETCH_DISTANCE = 4
};

atomic_uint trace_outlets;
struct recorder recorder;

static _Thread_local struct {
    unsigned session;
    uint16_t number;
} this_thread;

static unsigned current_session(void) {
    return atomic_load_explicit(&recorder.session, memory_order_relaxed);
}

static uint16_t enrol_thread(void) {
    const unsigned index = atomic_fetch_add(&recorder.ring->thread_count, 1);
    if (index >= RING_THREADS - 1) {
        return RING_THREADS;
    }
    struct ring_thread *thread = &recorder.ring->threads[index];
    prctl(PR_GET_NAME, thread->name);
    atomic_store_explicit(&thread->id, gettid(), memory_order_release);
    return (uint16_t)(index + 1);
}

uint16_t trace_thread(void) {
    if (UNLIKELY(this_thread.session != current_session()) && trace_has_outlet(OUTLET_RING)) {
        this_thread.session = current_session();
        this_thread.number = enrol_thread();
    }
    return this_thread.number;
}

static inline struct cell *cell_at(uint64_t position) {
    return &ring_cells(recorder.ring)[position & (recorder.capacity - 1)];
}

static inline void note_change(uint64_t position) {
    const size_t block = (position & (recorder.capacity - 1)) / BLOCK_CELLS;
    atomic_store_explicit(&recorder.changed_blocks[block], true, memory_order_release);
}

static inline void store_word(struct cell *cell, const struct event *event, size_t offset) {
    uint64_t word;
    memcpy(&word, (const char *)event + offset, sizeof word);
    atomic_store_explicit(&cell->words[offset / sizeof word], word, memory_order_release);
}

static inline void store_cell(uint64_t position, struct event *event) {
    struct cell *cell = cell_at(position);
    event->position = (uint32_t)position;
    atomic_store_explicit(&cell->words[0], 0, memory_order_release);
#pragma GCC unroll 8
    for (size_t word = 1; word < CELL_WORDS; word++) {
        store_word(cell, event, word * sizeof(uint64_t));
    }
    store_word(cell, event, 0);
    note_change(position);
}

/* Returns the position for the event itself. */
static uint64_t store_text(struct event *event, const char *text) {
    const size_t bytes = strnlen(text, RING_TEXT_BYTES);
    const size_t parts = divide_up(bytes, CELL_TEXT_BYTES);
    const uint64_t position = atomic_fetch_add(&recorder.ring->head, 1 + parts) + 1;
    atomic_fetch_add(&recorder.ring->surplus, parts);
    event->text_bytes = (uint16_t)bytes;
    for (size_t i = 0; i < parts; i++) {
        struct event part = {.type = EVENT_TEXT};
        memcpy((char *)&part + sizeof part - CELL_TEXT_BYTES, text + i * CELL_TEXT_BYTES,
               min_size(bytes - i * CELL_TEXT_BYTES, CELL_TEXT_BYTES));
        store_cell(position + 1 + i, &part);
    }
    return position;
}

static inline uint64_t append(struct event *event, const char *text) {
    if (event->thread == 0) {
        event->thread = trace_thread();
    }
    const uint64_t position =
        text ? store_text(event, text) : atomic_fetch_add(&recorder.ring->head, 1) + 1;
    store_cell(position, event);
    /* A store that missed the cache would hold up the caller's next message. */
    __builtin_prefetch(cell_at(position + PREFETCH_DISTANCE), 1);
    return position;
}

void span_open(struct span *span, const char *text) {
    span->position = 0;
    if (trace_has_outlet(OUTLET_RING)) {
        span->session = current_session();
        span->position = append(&span->event, text);
    }
}

/* Its cell is gone or may go at any moment, so it becomes a new event. */
static void close_old_span(struct span *span, const char *text) {
    uint64_t first_word;
    memcpy(&first_word, &span->event, sizeof first_word);
    atomic_compare_exchange_strong(&cell_at(span->position)->words[0], &first_word, 0);
    note_change(span->position);
    atomic_fetch_add(&recorder.ring->surplus, 1);
    append(&span->event, text);
}

bool span_is_open(const struct span *span) {
    return span->position != 0 && span->session == current_session();
}

void span_close(struct span *span, const char *text) {
    if (!span_is_open(span)) {
        return;
    }
    const uint64_t head = atomic_load_explicit(&recorder.ring->head, memory_order_relaxed);
    if (UNLIKELY(head - span->position > recorder.capacity / 2)) {
        close_old_span(span, text);
    } else {
        store_word(cell_at(span->position), &span->event, offsetof(struct event, arrived));
        store_word(cell_at(span->position), &span->event, offsetof(struct event, end));
        note_change(span->position);
    }
    span->position = 0;
}

void trace_add(const struct event *event, const char *text) {
    if (trace_has_outlet(OUTLET_RING)) {
        struct event copy = *event;
        append(&copy, text);
    }
}

bool trace_find(uint64_t position, struct event *event, char text[RING_TEXT_BYTES + 1]) {
    return trace_has_outlet(OUTLET_RING) &&
           ring_read(recorder.ring, recorder.capacity, position, event, text);
}

void trace_count_lost(uint64_t events) {
    if (trace_has_outlet(OUTLET_RING)) {
        atomic_fetch_add(&recorder.ring->lost, events);
    }
}

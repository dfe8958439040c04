#include "trace/recorder.h"
#include "util/system.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* ---- The clock: a thread reads the real one now and then, and counts CPU ticks between ---- */

enum {
    TICKS_BETWEEN_READINGS = 1 << 17,
    SLOWEST_READING = 1 << 10, /* in ticks; a slower one was interrupted */
    CALIBRATION_ATTEMPTS = 100,
    SCALE_BITS = 32
};

struct reading {
    uint64_t ticks; /* 0 if they do not go with the time */
    int64_t time;
};

/* Nanoseconds a tick, shifted left by SCALE_BITS. 0 if the ticks cannot be trusted. */
static _Atomic uint64_t scale;

static _Thread_local struct {
    struct reading reading;
    int64_t latest;
} own;

static inline uint64_t ticks_now(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
}

static struct reading take_reading(void) {
    const uint64_t before = ticks_now();
    const int64_t time = clock_now();
    const uint64_t took = ticks_now() - before;
    return (struct reading){.ticks = took < SLOWEST_READING ? before + took / 2 : 0, .time = time};
}

/* The kernel has checked that they are steady, and the same on all cores. */
static bool kernel_counts_ticks(void) {
    static const char path[] = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    char source[16];
    return file_read_start(path, source, sizeof source) && strcmp(source, "tsc\n") == 0;
}

static struct reading take_good_reading(void) {
    struct reading reading = {0};
    for (int i = 0; i < CALIBRATION_ATTEMPTS && reading.ticks == 0; i++) {
        reading = take_reading();
    }
    return reading;
}

void trace_calibrate_clock(void) {
    if (atomic_load(&scale) != 0 || !kernel_counts_ticks()) {
        return;
    }
    const struct reading first = take_good_reading();
    clock_sleep(MILLISECOND);
    const struct reading last = take_good_reading();
    const uint64_t elapsed = (uint64_t)(last.time - first.time);
    if (first.ticks != 0 && last.ticks > first.ticks && elapsed >= MILLISECOND &&
        elapsed < SECOND) {
        atomic_store(&scale, (elapsed << SCALE_BITS) / (last.ticks - first.ticks));
    }
}

int64_t trace_now(void) {
    const uint64_t per_tick = atomic_load_explicit(&scale, memory_order_relaxed);
    if (per_tick == 0) {
        return clock_now();
    }
    uint64_t ticks = ticks_now() - own.reading.ticks;
    if (UNLIKELY(ticks >= TICKS_BETWEEN_READINGS)) {
        own.reading = take_reading();
        ticks = 0;
    }
    const int64_t now = own.reading.time + (int64_t)(ticks * per_tick >> SCALE_BITS);
    own.latest = now > own.latest ? now : own.latest + 1;
    return own.latest;
}

/* ---- Events ---- */

enum {
    PREFETCH_DISTANCE = 4,
    RESERVED_POSITIONS = 64
};

atomic_uint trace_sinks;
struct recorder recorder;

static _Thread_local struct writer {
    unsigned generation;
    uint16_t number;
    uint64_t last_used; /* of the positions that it has reserved */
    uint64_t last_reserved;
} this_writer;

static unsigned current_generation(void) {
    return atomic_load_explicit(&recorder.generation, memory_order_relaxed);
}

void unblock_bus_errors(void) {
    sigset_t bus_error;
    sigemptyset(&bus_error);
    sigaddset(&bus_error, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus_error, NULL);
}

static uint16_t register_thread(void) {
    unblock_bus_errors();
    const unsigned index = atomic_fetch_add(&recorder.ring->thread_count, 1);
    if (index >= RING_THREADS - 1) {
        return RING_THREADS;
    }
    struct ring_thread *thread = &recorder.ring->threads[index];
    prctl(PR_GET_NAME, thread->name);
    atomic_store_explicit(&thread->id, gettid(), memory_order_release);
    return (uint16_t)(index + 1);
}

static inline struct writer *find_writer(void) {
    struct writer *writer = &this_writer;
    if (UNLIKELY(writer->generation != current_generation())) {
        *writer = (struct writer){.generation = current_generation(), .number = register_thread()};
    }
    return writer;
}

uint16_t trace_thread(void) {
    return trace_has_sink(SINK_RING) ? find_writer()->number : 0;
}

static inline void count_event(const struct writer *writer) {
    _Atomic uint64_t *count = &recorder.ring->threads[writer->number - 1].event_count;
    if (UNLIKELY(writer->number == RING_THREADS)) {
        atomic_fetch_add(count, 1);
    } else {
        const uint64_t before = atomic_load_explicit(count, memory_order_relaxed);
        atomic_store_explicit(count, before + 1, memory_order_relaxed);
    }
}

/* The cell of such a position is gone, or may go at any moment. */
static inline bool is_old(uint64_t position) {
    const uint64_t head = atomic_load_explicit(&recorder.ring->head, memory_order_relaxed);
    return UNLIKELY(head - position > recorder.capacity / 2);
}

static inline struct cell *cell_at(uint64_t position) {
    return &ring_cells(recorder.ring)[position & (recorder.capacity - 1)];
}

static inline void mark_changed(uint64_t position) {
    const size_t block = (position & (recorder.capacity - 1)) / BLOCK_CELLS;
    atomic_store_explicit(&recorder.changed_blocks[block], true, memory_order_release);
}

static inline void store_word(struct cell *cell, const struct event *event, size_t offset) {
    uint64_t word;
    memcpy(&word, (const char *)event + offset, sizeof word);
    atomic_store_explicit(&cell->words[offset / sizeof word], word, memory_order_release);
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "first_word lays out the fields");

/* Put together in a register: loading it whole would wait for the narrow stores to its fields. */
static inline uint64_t first_word(uint64_t position, const struct event *event) {
    return (uint32_t)position | (uint64_t)event->type << 8 * offsetof(struct event, type) |
           (uint64_t)event->channel << 8 * offsetof(struct event, channel) |
           (uint64_t)event->thread << 8 * offsetof(struct event, thread);
}

static inline void store_cell(uint64_t position, const struct event *event) {
    struct cell *cell = cell_at(position);
    const uint64_t first = first_word(position, event);
    atomic_store_explicit(&cell->words[0], 0, memory_order_release);
#pragma GCC unroll 8
    for (size_t word = 1; word < CELL_WORDS; word++) {
        store_word(cell, event, word * sizeof(uint64_t));
    }
    atomic_store_explicit(&cell->words[0], first, memory_order_release);
    mark_changed(position);
}

/* Returns the position for the event itself. */
static uint64_t store_text(struct event *event, const char *text) {
    const size_t bytes = strnlen(text, RING_TEXT_BYTES);
    const size_t parts = divide_up(bytes, CELL_TEXT_BYTES);
    const uint64_t position = atomic_fetch_add(&recorder.ring->head, 1 + parts) + 1;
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
    const uint64_t position =
        text ? store_text(event, text) : atomic_fetch_add(&recorder.ring->head, 1) + 1;
    store_cell(position, event);
    return position;
}

static inline struct writer *set_thread(struct event *event) {
    struct writer *writer = find_writer();
    event->thread = event->thread ? event->thread : writer->number;
    count_event(writer);
    return writer;
}

void span_open(struct span *span, const char *text) {
    span->position = 0;
    if (trace_has_sink(SINK_RING)) {
        span->generation = set_thread(&span->event)->generation;
        span->position = append(&span->event, text);
    }
}

void span_open_quickly(struct span *span) {
    span->position = 0;
    if (!trace_has_sink(SINK_RING)) {
        return;
    }
    struct writer *writer = set_thread(&span->event);
    if (writer->last_used == writer->last_reserved || is_old(writer->last_used)) {
        writer->last_used = atomic_fetch_add(&recorder.ring->head, RESERVED_POSITIONS);
        writer->last_reserved = writer->last_used + RESERVED_POSITIONS;
    }
    span->generation = writer->generation;
    span->position = ++writer->last_used;
    store_cell(span->position, &span->event);
    /* A store that missed the cache would hold up the caller's next message. */
    __builtin_prefetch(cell_at(span->position + PREFETCH_DISTANCE), 1);
}

/* It moves to a new position. */
static void close_old_span(struct span *span, const char *text) {
    uint64_t first = first_word(span->position, &span->event);
    atomic_compare_exchange_strong(&cell_at(span->position)->words[0], &first, 0);
    mark_changed(span->position);
    append(&span->event, text);
}

bool span_is_open(const struct span *span) {
    return span->position != 0 && span->generation == current_generation();
}

void span_close(struct span *span, const char *text) {
    if (!span_is_open(span)) {
        return;
    }
    if (is_old(span->position)) {
        close_old_span(span, text);
    } else {
        store_word(cell_at(span->position), &span->event, offsetof(struct event, comm));
        store_word(cell_at(span->position), &span->event, offsetof(struct event, arrived));
        store_word(cell_at(span->position), &span->event, offsetof(struct event, kind));
        store_word(cell_at(span->position), &span->event, offsetof(struct event, end));
        mark_changed(span->position);
    }
    span->position = 0;
}

void trace_add(const struct event *event, const char *text) {
    if (trace_has_sink(SINK_RING)) {
        struct event copy = *event;
        set_thread(&copy);
        append(&copy, text);
    }
}

bool trace_find(uint64_t position, struct event *event, char text[RING_TEXT_BYTES + 1]) {
    return trace_has_sink(SINK_RING) &&
           ring_read(recorder.ring, recorder.capacity, position, event, text);
}

bool trace_covers(int64_t time) {
    return time >= recorder.began_at;
}

void trace_count_lost(uint64_t events) {
    if (trace_has_sink(SINK_RING)) {
        unblock_bus_errors();
        atomic_fetch_add(&recorder.ring->lost, events);
    }
}

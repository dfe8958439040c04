/*
 * A format's reader. Events come in any order and may be all that tells the format, so each is
 * offered to every reader, and the one that took the most turns its events into ranks.
 */
#pragma once

#include "rondo/analyze/analysis.h"
#include "rondo/analyze/input/document.h"

struct event {
    const struct record *record;
    char ph;
    const char *cat;
    const char *name;
    struct interval time; /* from ts and dur */
};

struct reading {
    const struct patterns *patterns;
    struct document document;
    struct trace *trace;
    struct ranks *ranks;
    int64_t bad_times; /* events that were dropped for them */
};

/* What a trace's times count from. */
enum clock {
    CLOCK_OF_FILE, /* its own start */
    CLOCK_OF_HOST,
    CLOCK_OF_JOB
};

struct format {
    const char *name;
    enum clock clock;
    bool numbers_devices; /* its ranks are ordinals on one host */
    size_t state_bytes;   /* the state starts as zeros */
    bool (*take)(void *state, struct reading *reading, const struct event *event);
    void (*finish)(void *state, struct reading *reading);
    void (*release)(void *state);
};

extern const struct format rondo_format;
extern const struct format paddle_format;
extern const struct format kineto_format;
extern const struct format xla_format;
extern const struct format proxy_format;

/* The rank stays in place until the next is added. A `number` out of range counts as UNKNOWN. */
struct rank *reading_add_rank(struct reading *reading, int64_t number, struct markers *markers,
                              bool is_clipped);

/* Adds the warning "WHAT: COUNT" to the trace, if the count is above 0. */
void warn_of(const struct reading *reading, const char *what, int64_t count);

/* A copy that lasts as long as the trace. Equal names give equal pointers. */
const char *reading_keep(struct reading *reading, const char *name);

/* The time is read apart, since metadata has none. That fails if it is missing or impossible. */
struct event event_of(const struct record *record);
bool event_read_times(struct event *event);

/* A span of computation with the event's time and name. */
struct span span_of(struct reading *reading, const struct event *event);

/* Tells threads apart. Paddle's "12(Python)" and "12(C++)" are one. */
uint64_t event_thread(const struct event *event);

/* Microseconds as nanoseconds. False if the field holds no time in range. */
bool record_time(const struct record *record, enum field field, int64_t *time);

static inline bool is_time_in_range(int64_t time) {
    return time >= -LONGEST_DURATION && time <= LATEST_TIME;
}

static inline bool is_cat(const struct event *event, const char *cat) {
    return event->cat[0] == cat[0] && strcmp(event->cat, cat) == 0;
}

/* UNKNOWN for what cannot be a rank or a count of them. */
static inline int as_rank(int64_t number) {
    return number >= 0 && number < 1 << 24 ? (int)number : UNKNOWN;
}

/* ---- The time that a proxy spent in each phase ---- */

/* Whether the name is like Send-1-0: such a span holds phases, and is none. */
bool is_network_transfer(const char *name);

void rank_add_phases(struct rank *rank, struct spans *spans);

/* ---- Kernels, and the host calls that launched them, which decide their step ---- */

struct kernel {
    struct interval time;
    int64_t correlation; /* or UNKNOWN */
    uint32_t name;
    uint32_t traits; /* an index plus one, if the event has them */
};

struct launch {
    int64_t correlation;
    int64_t time;
    uint64_t thread;
};

/* A host span that stands for a collective. */
struct call {
    struct interval time;
    uint64_t thread;
    const char *name;
    struct traits traits;
};

NAMED_ARRAY(launches, struct launch);

struct kernels {
    ARRAY(struct kernel) kernels;
    ARRAY(struct traits) traits;
    ARRAY(struct call) calls;
    struct launches launches;
    bool calls_claim_kernels; /* whatever a call launches is communication */
};

void launches_sort(struct launches *launches);

/* Or NULL. The list must be sorted. */
const struct launch *launches_find(const struct launches *launches, int64_t correlation);

/* `traits` may be NULL. Drops a kernel whose times were lost. */
void kernels_add(struct kernels *kernels, struct reading *reading, const struct event *event,
                 enum field correlation, const struct traits *traits);
void launches_add(struct launches *launches, const struct event *event, enum field correlation);

/* Adds the kernels to the rank. Of nested calls, it leaves only the outermost. */
void kernels_place(struct kernels *kernels, struct reading *reading, struct rank *rank);
void kernels_free(struct kernels *kernels);

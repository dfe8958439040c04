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
    bool gives_places;    /* its peers are places in their groups, until all files are read */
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

/* Leaves one group for each id. It comes before any is looked for. */
void rank_sort_groups(struct rank *rank);

/*
 * For spans that begin at the call, though a group's collectives run one at a time: each then
 * begins when the one before it has ended.
 */
void rank_leave_out_queueing(struct rank *rank);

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

/* Never 0, which stands for no series. */
static inline uint32_t series_of(const char *name) {
    return (uint32_t)(hash_text(name) >> 16) | 1U << 31;
}

/* ---- Spans of the host's threads ---- */

struct thread_span {
    struct interval time;
    uint64_t thread;
    const char *name;
};

NAMED_ARRAY(thread_spans, struct thread_span);

struct thread_span thread_span_of(struct reading *reading, const struct event *event);

/* By thread and start, with a span before those that it encloses. For any struct that begins so. */
int outermost_first(const void *left, const void *right);

typedef void part_visitor(const struct thread_span *span, struct interval part, void *context);

/* Visits each part of a span that has no other within it. The spans are sorted as above. */
void for_each_innermost(const struct thread_spans *spans, part_visitor *visit, void *context);

/* Adds the span to the step in which it starts. */
struct collective *rank_add_thread_span(struct rank *rank, const struct thread_span *span,
                                        enum role role, const struct traits *traits);

/* ---- hlo.c: the text of an HLO instruction ---- */

/* The larger of its operands and its result; or UNKNOWN. */
int64_t hlo_bytes(const char *instruction);

/* Where its replica groups begin, and their length, which is 0 if it names none. */
const char *hlo_find_groups(const char *instruction, size_t *length);

/* How many devices each group has; or UNKNOWN. */
int hlo_group_size(const char *groups);

/* The index of the group that holds the device; or UNKNOWN. */
int hlo_group_of(const char *groups, int device);

/* ---- The time that a proxy spent in each phase ---- */

/* Whether the name is like Send-1-0: such a span holds phases, and is none. */
bool is_network_transfer(const char *name);

void rank_add_phases(struct rank *rank, struct spans *spans);

/* ---- Kernels, and the host calls that launched them, which decide their step ---- */

struct kernel {
    struct interval time;
    int64_t correlation; /* or UNKNOWN */
    uint32_t name : 31;
    uint32_t is_copy : 1; /* or a fill */
    uint32_t traits;      /* an index plus one, if the event has them */
};

struct launch {
    int64_t correlation;
    int64_t time;
    uint64_t thread;
};

/* A host span that stands for a collective. */
struct call {
    struct thread_span span;
    struct traits traits;
    bool has_launched;
};

NAMED_ARRAY(calls, struct call);

NAMED_ARRAY(launches, struct launch);

struct kernels {
    ARRAY(struct kernel) kernels;
    ARRAY(struct traits) traits;
    struct calls calls;  /* these tell what the collective kernels that they launch do */
    struct calls claims; /* whatever these launch is communication */
    struct launches launches;
    bool claims_copies; /* if not, only kernels are claimed */
    bool has_work;      /* other than local copies */
};

void launches_sort(struct launches *launches);

/* Or NULL. The list must be sorted. */
const struct launch *launches_find(const struct launches *launches, int64_t correlation);

/* `traits` makes it a collective, and may be NULL. These drop an event whose times were lost. */
void kernels_add(struct kernels *kernels, struct reading *reading, const struct event *event,
                 enum field correlation, const struct traits *traits);
void kernels_add_copy(struct kernels *kernels, struct reading *reading, const struct event *event,
                      enum field correlation);
struct traits traits_of_copy(int64_t bytes);
void launches_add(struct launches *launches, const struct event *event, enum field correlation);

/* Adds the kernels to the rank. Of nested calls and claims, it leaves only the outermost. */
void kernels_place(struct kernels *kernels, struct reading *reading, struct rank *rank);
void kernels_free(struct kernels *kernels);

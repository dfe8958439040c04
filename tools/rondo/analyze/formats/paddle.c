/* PaddlePaddle's profiler. Its precise times are strings among the arguments. */
#include "rondo/analyze/formats/format.h"
#include "util/util.h"

struct paddle {
    struct markers markers;
    struct kernels kernels;
    struct thread_spans annotations;
    ARRAY(char) name;
    bool has_start;
    int64_t earliest_start;
};

/* Reads "12.345 us". */
static bool parse_time(const char *text, int64_t *time) {
    static const char *const units[] = {" ns", " us", " ms", " s"};
    const char *unit = strchr(text, ' ');
    for (size_t i = 0; unit && i < COUNT_OF(units); i++) {
        if (strcmp(unit, units[i]) == 0) {
            return decimal_parse(text, 3 * (int)i, time) == unit && is_time_in_range(*time);
        }
    }
    return false;
}

/* Every name ends in its duration, as in matmul[12.345 us]. */
static const char *strip_duration(struct paddle *paddle, const char *name) {
    const char *bracket = strrchr(name, '[');
    const size_t length = bracket ? (size_t)(bracket - name) : strlen(name);
    ARRAY_RESERVE(&paddle->name, length + 1);
    memcpy(paddle->name.items, name, length);
    paddle->name.items[length] = 0;
    return paddle->name.items;
}

/* The strings grow coarser with time, so the earliest event ties the two clocks together. */
static void tie_clocks(struct paddle *paddle, struct trace *trace, int64_t start, int64_t ts) {
    if (!paddle->has_start || start < paddle->earliest_start) {
        paddle->has_start = true;
        paddle->earliest_start = start;
        trace->span_shift = ts - start;
    }
}

static bool is_communication(const struct reading *reading, const struct event *event) {
    return is_cat(event, "Communication") ||
           (is_cat(event, "Operator") && is_paddle_communication(event->name)) ||
           matches_pattern(reading->patterns, event->name);
}

static bool is_annotation(const struct event *event) {
    return is_cat(event, "Dataloader") || is_cat(event, "Forward") || is_cat(event, "Backward") ||
           is_cat(event, "Optimization");
}

static bool is_copy(const struct event *event) {
    return is_cat(event, "Memcpy") || is_cat(event, "Memset");
}

static void take_host_span(struct paddle *paddle, struct reading *reading,
                           const struct event *event) {
    if (is_cat(event, "CudaRuntime")) {
        launches_add(&paddle->kernels.launches, event, PADDLE_CORRELATION);
    }
    if (is_communication(reading, event)) {
        const struct call call = {.span = thread_span_of(reading, event),
                                  .traits = traits_of_name(event->name)};
        ARRAY_ADD(&paddle->kernels.calls, call);
        ARRAY_ADD(&paddle->kernels.claims, call);
    } else if (is_annotation(event)) {
        ARRAY_ADD(&paddle->annotations, thread_span_of(reading, event));
    }
}

static bool take(void *state, struct reading *reading, const struct event *written) {
    struct paddle *paddle = state;
    if (written->ph != 'X' || !record_has(written->record, PADDLE_START)) {
        return false;
    }
    struct event event = *written;
    if (!parse_time(record_text(event.record, PADDLE_START), &event.time.start) ||
        !parse_time(record_text(event.record, PADDLE_END), &event.time.end) ||
        event.time.end < event.time.start ||
        (written->time.end == 0 && (is_cat(&event, "Kernel") || is_copy(&event)))) {
        reading->bad_times++;
        return true;
    }
    event.name = strip_duration(paddle, written->name);
    tie_clocks(paddle, reading->trace, event.time.start, written->time.start);
    if (is_cat(&event, "ProfileStep")) {
        const char *mark = strrchr(event.name, '#');
        ARRAY_ADD(&paddle->markers,
                  (struct marker){event.time, reading_keep(reading, mark ? mark + 1 : event.name)});
    } else if (is_cat(&event, "Kernel")) {
        kernels_add(&paddle->kernels, reading, &event, PADDLE_CORRELATION, NULL);
    } else if (is_copy(&event)) {
        kernels_add_copy(&paddle->kernels, reading, &event, PADDLE_CORRELATION);
    } else {
        take_host_span(paddle, reading, &event);
    }
    return true;
}

static void finish(void *state, struct reading *reading) {
    struct paddle *paddle = state;
    struct rank *rank = reading_add_rank(reading, UNKNOWN, &paddle->markers, false);
    FOR_EACH(call, &paddle->kernels.calls) {
        rank_add_thread_span(rank, &call->span, ROLE_HOST_COMMUNICATION,
                             paddle->kernels.has_work ? NULL : &call->traits);
    }
    FOR_EACH(annotation, &paddle->annotations) {
        rank_add_thread_span(rank, annotation, ROLE_ANNOTATION, NULL);
    }
    kernels_place(&paddle->kernels, reading, rank);
}

static void release(void *state) {
    struct paddle *paddle = state;
    ARRAY_FREE(&paddle->markers);
    ARRAY_FREE(&paddle->annotations);
    ARRAY_FREE(&paddle->name);
    kernels_free(&paddle->kernels);
}

const struct format paddle_format = {.name = "paddle",
                                     .clock = CLOCK_OF_HOST,
                                     .state_bytes = sizeof(struct paddle),
                                     .take = take,
                                     .finish = finish,
                                     .release = release};

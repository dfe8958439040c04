#include "rondo/analyze/formats/format.h"

#include <inttypes.h>

struct rank *reading_add_rank(struct reading *reading, int64_t number, struct markers *markers,
                              bool is_clipped) {
    struct rank rank = {.trace = reading->trace,
                        .number = as_rank(number),
                        .is_clipped = is_clipped,
                        .job_size = UNKNOWN};
    rank_set_steps(&rank, markers);
    ARRAY_ADD(reading->ranks, rank);
    return &reading->ranks->items[reading->ranks->count - 1];
}

static int by_id(const void *left, const void *right) {
    ORDER_BY(((const struct group *)left)->id, ((const struct group *)right)->id);
    return 0;
}

struct group *rank_find_group(const struct rank *rank, uint64_t id) {
    return ARRAY_SEARCH(&rank->groups, &(struct group){.id = id}, by_id);
}

void warn_of(const struct reading *reading, const char *what, int64_t count) {
    if (count > 0) {
        add_message(&reading->trace->warnings, "%s: %" PRId64, what, count);
    }
}

const char *reading_keep(struct reading *reading, const char *name) {
    return names_text(&reading->trace->names, names_add(&reading->trace->names, name));
}

struct span span_of(struct reading *reading, const struct event *event) {
    return (struct span){.time = event->time, .name = reading_keep(reading, event->name)};
}

uint64_t event_thread(const struct event *event) {
    const char *thread = record_text(event->record, FIELD_TID);
    const uint64_t process = hash_text(record_text(event->record, FIELD_PID));
    return hash_bytes(process, thread, strcspn(thread, "("));
}

bool record_time(const struct record *record, enum field field, int64_t *time) {
    const char *end = decimal_parse(record_text(record, field), 3, time);
    return end && !*end && is_time_in_range(*time);
}

struct event event_of(const struct record *record) {
    return (struct event){.record = record,
                          .ph = record_text(record, FIELD_PH)[0],
                          .cat = record_text(record, FIELD_CAT),
                          .name = record_text(record, FIELD_NAME)};
}

bool event_read_times(struct event *event) {
    int64_t duration = 0;
    /* XLA leaves out a duration of zero. */
    const bool has_duration = event->ph == 'X' && record_has(event->record, FIELD_DUR);
    if (!record_time(event->record, FIELD_TS, &event->time.start) ||
        (has_duration && !record_time(event->record, FIELD_DUR, &duration)) || duration < 0 ||
        duration > LONGEST_DURATION) {
        return false;
    }
    event->time.end = event->time.start + duration;
    return true;
}

bool is_network_transfer(const char *name) {
    return starts_with(name, "Send-") || starts_with(name, "Recv-");
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const struct span *)left)->name, ((const struct span *)right)->name);
}

void rank_add_phases(struct rank *rank, struct spans *spans) {
    ARRAY_SORT(spans, by_name);
    struct intervals times = {0};
    for (size_t i = 0; i < spans->count; times.count = 0) {
        struct phase phase = {.name = spans->items[i].name};
        for (; i < spans->count && strcmp(spans->items[i].name, phase.name) == 0; i++) {
            phase.count++;
            phase.total = add_times(phase.total, length_of(spans->items[i].time));
            ARRAY_ADD(&times, spans->items[i].time);
        }
        phase.busy = intervals_merge(&times);
        ARRAY_ADD(&rank->phases, phase);
    }
    ARRAY_FREE(&times);
}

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

void rank_sort_groups(struct rank *rank) {
    ARRAY_SORT(&rank->groups, by_id);
    size_t kept = 0;
    FOR_EACH(group, &rank->groups) {
        if (kept == 0 || rank->groups.items[kept - 1].id != group->id) {
            rank->groups.items[kept++] = *group;
        }
    }
    rank->groups.count = kept;
}

static int by_group_and_start(const void *left, const void *right) {
    const struct collective *a = *(struct collective *const *)left;
    const struct collective *b = *(struct collective *const *)right;
    ORDER_BY(a->traits.group, b->traits.group);
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(a->time.end, b->time.end);
    return 0;
}

void rank_leave_out_queueing(struct rank *rank) {
    ARRAY(struct collective *) queue = {0};
    FOR_EACH(collective, &rank->collectives) {
        const struct traits *traits = &collective->traits;
        if (traits->kind < COLLECTIVE_COUNT && (traits->group || traits->group_size != UNKNOWN)) {
            ARRAY_ADD(&queue, collective);
        }
    }
    ARRAY_SORT(&queue, by_group_and_start);
    for (size_t i = 1; i < queue.count; i++) {
        const struct collective *ahead = queue.items[i - 1];
        struct collective *next = queue.items[i];
        if (ahead->traits.group == next->traits.group && ahead->time.end < next->time.end) {
            next->time.start = max_time(next->time.start, ahead->time.end);
        }
    }
    ARRAY_FREE(&queue);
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

struct thread_span thread_span_of(struct reading *reading, const struct event *event) {
    return (struct thread_span){event->time, event_thread(event),
                                reading_keep(reading, event->name)};
}

int outermost_first(const void *left, const void *right) {
    const struct thread_span *a = left;
    const struct thread_span *b = right;
    ORDER_BY(a->thread, b->thread);
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    return strcmp(a->name, b->name);
}

void for_each_innermost(const struct thread_spans *spans, part_visitor *visit, void *context) {
    ARRAY(const struct thread_span *) open = {0};
    int64_t time = 0;
    for (size_t i = 0; i <= spans->count; i++) {
        const struct thread_span *next = i < spans->count ? &spans->items[i] : NULL;
        for (; open.count > 0; open.count--) {
            const struct thread_span *span = open.items[open.count - 1];
            const bool holds_next =
                next && next->thread == span->thread && next->time.start < span->time.end;
            const struct interval part = {time, holds_next ? next->time.start : span->time.end};
            if (length_of(part) > 0) {
                visit(span, part, context);
                time = part.end;
            }
            if (holds_next) {
                break;
            }
        }
        if (next) {
            time = next->time.start;
            ARRAY_ADD(&open, next);
        }
    }
    ARRAY_FREE(&open);
}

struct collective *rank_add_thread_span(struct rank *rank, const struct thread_span *span,
                                        enum role role, const struct traits *traits) {
    const struct span added = {.time = span->time, .name = span->name, .role = role};
    return rank_add_span(rank, added, span->time.start, traits);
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

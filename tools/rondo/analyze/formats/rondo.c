/* Rondo's own traces. */
#include "rondo/analyze/formats/format.h"

struct operation {
    struct span span;
    int64_t submitted;
    int64_t wait; /* or UNKNOWN */
    struct traits traits;
    uint64_t comm;
    bool is_unfinished;
    bool serves_keys; /* whose own spans have the arrivals, since it starts when all are ready */
};

struct range {
    struct span span;
    int64_t submitted;
    uint64_t thread;
};

struct rondo {
    struct markers markers;
    ARRAY(struct operation) operations;
    ARRAY(struct range) host_ranges;
    ARRAY(struct range) device_ranges;
    ARRAY(struct range) blocked; /* in host operations, or waiting for them */
    struct spans phases;
    int64_t pid;
    bool has_pid;
    bool has_several_pids;
    bool has_keys;
};

static int64_t time_or(const struct event *event, enum field field, int64_t otherwise) {
    int64_t time = 0;
    return record_time(event->record, field, &time) ? time : otherwise;
}

static struct range range_of(struct reading *reading, const struct event *event) {
    return (struct range){.span = span_of(reading, event),
                          .submitted = time_or(event, OWN_SUBMITTED, event->time.start),
                          .thread = event_thread(event)};
}

static void take_operation(struct rondo *rondo, struct reading *reading, const struct event *event,
                           enum role role) {
    const struct record *record = event->record;
    const struct range range = range_of(reading, event);
    const int64_t arrived = time_or(event, OWN_ARRIVED, INT64_MAX);
    struct operation operation = {
        .span = {range.span.time, range.span.name, role, NO_STEP},
        .submitted = range.submitted,
        .wait = arrived == INT64_MAX ? UNKNOWN
                                     : length_of((struct interval){
                                           event->time.start, min_time(arrived, event->time.end)}),
        .traits = traits_of_name(event->name),
        .is_unfinished = record_is(record, OWN_UNFINISHED, "true")};
    operation.traits.bytes = record_count(record, OWN_BYTES);
    operation.traits.sequence = record_count(record, OWN_SEQUENCE);
    const char *key = record_text(record, OWN_KEY);
    const bool is_key = is_cat(event, "keyed");
    operation.comm = hash_text(record_text(record, OWN_COMM));
    operation.traits.group = hash_bytes(operation.comm, key, strlen(key));
    operation.serves_keys = !is_key && record_has(record, OWN_KEY);
    rondo->has_keys |= is_key;
    ARRAY_ADD(&rondo->operations, operation);
    if (role == ROLE_HOST_COMMUNICATION && !is_key) {
        ARRAY_ADD(&rondo->blocked, range);
    }
}

static bool take(void *state, struct reading *reading, const struct event *event) {
    struct rondo *rondo = state;
    if (event->ph != 'X') {
        return false;
    }
    const bool has_comm = record_has(event->record, OWN_COMM);
    if ((is_cat(event, "operation") || is_cat(event, "keyed")) && has_comm) {
        take_operation(rondo, reading, event, ROLE_HOST_COMMUNICATION);
    } else if (is_cat(event, "gpu_operation") && has_comm) {
        take_operation(rondo, reading, event, ROLE_DEVICE_COMMUNICATION);
    } else if (is_cat(event, "step") && record_has(event->record, OWN_STEP)) {
        const char *label = reading_keep(reading, record_text(event->record, OWN_STEP));
        ARRAY_ADD(&rondo->markers, (struct marker){event->time, label});
    } else if (is_cat(event, "wait")) {
        ARRAY_ADD(&rondo->blocked,
                  (struct range){.span.time = event->time, .thread = event_thread(event)});
    } else if (is_cat(event, "compute")) {
        ARRAY_ADD(&rondo->host_ranges, range_of(reading, event));
    } else if (is_cat(event, "gpu_compute")) {
        ARRAY_ADD(&rondo->device_ranges, range_of(reading, event));
    } else if (!is_cat(event, "NET") && !is_cat(event, "proxy")) {
        return is_cat(event, "enqueue") || is_cat(event, "load");
    } else if (!is_network_transfer(event->name)) {
        ARRAY_ADD(&rondo->phases, span_of(reading, event));
    }
    const int64_t pid = record_count(event->record, FIELD_PID);
    rondo->has_several_pids |= rondo->has_pid && pid != rondo->pid;
    rondo->has_pid = true;
    rondo->pid = pid;
    return true;
}

static int by_thread_and_time(const void *left, const void *right) {
    const struct range *a = left;
    const struct range *b = right;
    ORDER_BY(a->thread, b->thread);
    ORDER_BY(a->span.time.start, b->span.time.start);
    return 0;
}

/* A thread that is blocked in an operation computes nothing, whatever range it is in. */
static void place_host_ranges(struct rondo *rondo, struct rank *rank) {
    ARRAY_SORT(&rondo->blocked, by_thread_and_time);
    ARRAY_SORT(&rondo->host_ranges, by_thread_and_time);
    const struct range *blocked = rondo->blocked.items;
    size_t first = 0;
    FOR_EACH(range, &rondo->host_ranges) {
        while (first < rondo->blocked.count && by_thread_and_time(&blocked[first], range) < 0) {
            first++;
        }
        struct span part = range->span;
        for (size_t i = first; i < rondo->blocked.count && blocked[i].thread == range->thread &&
                               blocked[i].span.time.start < range->span.time.end;
             i++) {
            part.time.end = blocked[i].span.time.start;
            if (length_of(part.time) > 0) {
                rank_add_span(rank, part, part.time.start, NULL);
            }
            part.time.start = max_time(part.time.start, blocked[i].span.time.end);
        }
        part.time.end = range->span.time.end;
        if (length_of(part.time) > 0) {
            rank_add_span(rank, part, part.time.start, NULL);
        }
    }
}

static int by_comm(const void *left, const void *right) {
    ORDER_BY(((const struct comm_size *)left)->comm, ((const struct comm_size *)right)->comm);
    return 0;
}

static int size_of_comm(const struct document *document, uint64_t comm) {
    const struct comm_size *found =
        ARRAY_SEARCH(&document->comm_sizes, &(struct comm_size){.comm = comm}, by_comm);
    return found ? as_rank(found->size) : UNKNOWN;
}

static void place_operations(struct rondo *rondo, struct reading *reading, struct rank *rank) {
    int64_t unfinished = 0;
    ARRAY_SORT(&reading->document.comm_sizes, by_comm);
    FOR_EACH(operation, &rondo->operations) {
        /* On the host, a key's span covers the operation that serves it. */
        const bool is_covered = rondo->has_keys && operation->serves_keys;
        if (is_covered && operation->span.role == ROLE_HOST_COMMUNICATION) {
            continue;
        }
        unfinished += operation->is_unfinished;
        operation->traits.group_size = size_of_comm(&reading->document, operation->comm);
        const bool is_compared = !operation->is_unfinished && !is_covered;
        struct collective *collective = rank_add_span(rank, operation->span, operation->submitted,
                                                      is_compared ? &operation->traits : NULL);
        if (collective) {
            collective->wait = operation->wait;
        }
    }
    warn_of(reading, "operations that never finished, counted to the end of the trace", unfinished);
}

static void finish(void *state, struct reading *reading) {
    struct rondo *rondo = state;
    const struct record *header = &reading->document.own;
    const int64_t number =
        record_has(header, HEADER_RANK) ? record_count(header, HEADER_RANK) : rondo->pid;
    struct rank *rank = reading_add_rank(reading, number, &rondo->markers, false);
    if (rondo->has_several_pids) {
        add_message(&reading->trace->warnings,
                    "it holds events of several ranks, which count as one");
    }
    place_operations(rondo, reading, rank);
    /* With ranges on the GPU, those on the host only launch. */
    if (rondo->device_ranges.count == 0) {
        place_host_ranges(rondo, rank);
    }
    FOR_EACH(range, &rondo->device_ranges) {
        rank_add_span(rank, range->span, range->submitted, NULL);
    }
    rank_add_phases(rank, &rondo->phases);
    warn_of(reading, "older events that the recorder dropped",
            record_count(header, HEADER_DROPPED));
    if (record_count(header, HEADER_VERSION) > 1) {
        add_message(&reading->trace->warnings,
                    "a newer Rondo wrote it, so some of it may be misread");
    }
}

static void release(void *state) {
    struct rondo *rondo = state;
    ARRAY_FREE(&rondo->markers);
    ARRAY_FREE(&rondo->operations);
    ARRAY_FREE(&rondo->host_ranges);
    ARRAY_FREE(&rondo->device_ranges);
    ARRAY_FREE(&rondo->blocked);
    ARRAY_FREE(&rondo->phases);
}

const struct format rondo_format = {.name = "rondo",
                                    .clock = CLOCK_OF_JOB,
                                    .state_bytes = sizeof(struct rondo),
                                    .take = take,
                                    .finish = finish,
                                    .release = release};

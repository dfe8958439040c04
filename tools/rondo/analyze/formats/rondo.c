/* Rondo's own traces. */
#include "rondo/analyze/formats/format.h"

enum {
    FIRST_TRACK = 10000000 /* the tids from here on are no real threads */
};

/* The ranges that Rondo's package marks in a PyTorch job. A number follows each name. */
#define OPTIMIZER_RANGE "torch.optimizer"
#define BACKWARD_RANGE "torch.backward"

struct operation {
    struct interval time;
    const char *name;
    int64_t submitted;
    int64_t wait; /* or UNKNOWN */
    struct traits traits;
    enum role role;
    bool is_unfinished;
    bool is_in_background;
    bool serves_keys; /* whose own spans have the arrivals, since it starts when all are ready */
};

struct device_range {
    struct span span;
    int64_t submitted;
};

struct rondo {
    struct markers markers;
    ARRAY(struct operation) operations;
    const char *latest_name;
    struct traits traits_of_latest_name;
    struct thread_spans host_spans; /* ranges; and, with an empty name, the time spent blocked */
    struct thread_spans claims;     /* ranges that the user has named as communication */
    ARRAY(struct device_range) device_ranges;
    struct markers optimizer_steps;
    struct markers backward_passes;
    struct intervals blocked;
    struct spans phases;
    struct packet message; /* the latest, whose phases follow it */
    int64_t message_number;
    struct packets packets;
    int64_t pid;
    bool has_pid;
    bool has_several_pids;
    bool has_keys;
};

static int64_t time_or(const struct event *event, enum field field, int64_t otherwise) {
    int64_t time = 0;
    return record_time(event->record, field, &time) ? time : otherwise;
}

static void add_blocked(struct rondo *rondo, const struct event *event) {
    ARRAY_ADD(&rondo->host_spans, (struct thread_span){event->time, event_thread(event), ""});
    ARRAY_ADD(&rondo->blocked, event->time);
}

/* Most operations have the name of the one before, and searching a name for its kind is slow. */
static struct traits traits_of(struct rondo *rondo, const struct event *event, const char *name) {
    const struct record *record = event->record;
    if (name != rondo->latest_name) {
        rondo->latest_name = name;
        rondo->traits_of_latest_name = traits_of_name(name);
    }
    struct traits traits = rondo->traits_of_latest_name;
    traits.bytes = record_count(record, FIELD_BYTES);
    traits.group = hash_text(record_text(record, OWN_COMM));
    if (traits.kind == KIND_SEND || traits.kind == KIND_RECV) {
        /* The number may be a tag, which many transfers share. */
        traits.series = series_of(record_text(record, OWN_SEQUENCE));
        traits.peer = as_rank(record_count(record, OWN_PEER));
    } else {
        traits.series = record_has(record, OWN_KEY) ? series_of(record_text(record, OWN_KEY)) : 0;
        traits.sequence = record_count(record, OWN_SEQUENCE);
    }
    return traits;
}

static void take_operation(struct rondo *rondo, struct reading *reading, const struct event *event,
                           enum role role) {
    const struct record *record = event->record;
    const int64_t arrived = time_or(event, OWN_ARRIVED, INT64_MAX);
    const struct interval waiting = {event->time.start, min_time(arrived, event->time.end)};
    const char *name = reading_keep(reading, event->name);
    const bool is_key = is_cat(event, "keyed");
    const bool is_on_host = role == ROLE_HOST_COMMUNICATION;
    const bool is_on_track = is_key || record_count(record, FIELD_TID) >= FIRST_TRACK;
    struct operation operation = {.time = event->time,
                                  .name = name,
                                  .role = role,
                                  .submitted = time_or(event, OWN_SUBMITTED, event->time.start),
                                  .wait = arrived == INT64_MAX ? UNKNOWN : length_of(waiting),
                                  .traits = traits_of(rondo, event, name),
                                  .is_unfinished = record_is(record, OWN_UNFINISHED, "true"),
                                  .is_in_background = is_on_host && is_on_track,
                                  .serves_keys = !is_key && record_has(record, OWN_KEY)};
    rondo->has_keys |= is_key;
    ARRAY_ADD(&rondo->operations, operation);
    if (is_on_host && !is_on_track) {
        add_blocked(rondo, event);
    }
}

static bool take_numbered(struct markers *list, const char *prefix, struct reading *reading,
                          const struct event *event) {
    if (!starts_with(event->name, prefix)) {
        return false;
    }
    ARRAY_ADD(list,
              (struct marker){event->time, reading_keep(reading, event->name + strlen(prefix))});
    return true;
}

static void take_host_range(struct rondo *rondo, struct reading *reading,
                            const struct event *event) {
    if (take_numbered(&rondo->optimizer_steps, OPTIMIZER_RANGE " ", reading, event) ||
        take_numbered(&rondo->backward_passes, BACKWARD_RANGE " ", reading, event)) {
        return;
    }
    struct thread_span span = thread_span_of(reading, event);
    if (matches_pattern(reading->patterns, span.name)) {
        ARRAY_ADD(&rondo->claims, span);
        span.name = "";
    } else if (!*span.name) {
        span.name = "unnamed";
    }
    ARRAY_ADD(&rondo->host_spans, span);
}

static void take_device_range(struct rondo *rondo, struct reading *reading,
                              const struct event *event) {
    struct device_range range = {span_of(reading, event),
                                 time_or(event, OWN_SUBMITTED, event->time.start)};
    if (matches_pattern(reading->patterns, event->name)) {
        range.span.role = ROLE_DEVICE_COMMUNICATION;
    }
    ARRAY_ADD(&rondo->device_ranges, range);
}

static void take_message(struct rondo *rondo, const struct event *event) {
    const struct record *record = event->record;
    const uint64_t comm = hash_text(record_text(record, OWN_COMM));
    const int64_t numbers[] = {record_count(record, OWN_CHANNEL), record_count(record, OWN_STEP)};
    const uint64_t link = comm ^ hash_text(record_text(record, OWN_LINK));
    rondo->message_number = numbers[1];
    rondo->message = (struct packet){.id = hash_bytes(link, numbers, sizeof numbers),
                                     .comm = comm,
                                     .time = event->time,
                                     .bytes = record_count(record, FIELD_BYTES),
                                     .peer = as_rank(record_count(record, OWN_PEER)),
                                     .is_send = starts_with(event->name, "Send")};
}

/* Only one phase of a message is time on the network. */
static void take_phase(struct rondo *rondo, struct reading *reading, const struct event *event) {
    struct packet *message = &rondo->message;
    ARRAY_ADD(&rondo->phases, span_of(reading, event));
    if (message->bytes > 0 &&
        strcmp(event->name, message->is_send ? "SendWait" : "RecvWait") == 0 &&
        record_count(event->record, OWN_STEP) == rondo->message_number &&
        record_count(event->record, OWN_PEER) == message->peer) {
        message->time = event->time;
        packets_add(&rondo->packets, *message, rondo->message_number);
        message->bytes = 0;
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
        add_blocked(rondo, event);
    } else if (is_cat(event, "compute")) {
        take_host_range(rondo, reading, event);
    } else if (is_cat(event, "gpu_compute")) {
        take_device_range(rondo, reading, event);
    } else if (!is_cat(event, "NET") && !is_cat(event, "proxy")) {
        return is_cat(event, "enqueue") || is_cat(event, "load");
    } else if (is_network_transfer(event->name)) {
        take_message(rondo, event);
    } else {
        take_phase(rondo, reading, event);
    }
    const int64_t pid = record_count(event->record, FIELD_PID);
    rondo->has_several_pids |= rondo->has_pid && pid != rondo->pid;
    rondo->has_pid = true;
    rondo->pid = pid;
    return true;
}

static void place_part(const struct thread_span *span, struct interval part, void *rank) {
    if (*span->name) {
        rank_add_thread_span(rank, &(struct thread_span){part, span->thread, span->name},
                             ROLE_COMPUTATION, NULL);
    }
}

/* Each moment goes to the innermost range, unless the thread is blocked in Rondo then. */
static void place_host_ranges(struct rondo *rondo, struct rank *rank) {
    ARRAY_SORT(&rondo->host_spans, outermost_first);
    for_each_innermost(&rondo->host_spans, place_part, rank);
}

/* ---- A PyTorch job with no marks of the user's ---- */

static int by_end(const void *left, const void *right) {
    ORDER_BY(((const struct marker *)left)->time.end, ((const struct marker *)right)->time.end);
    return 0;
}

/* A step ends with the last of the ranges that have its number, and the next begins there. */
static void find_steps(struct rondo *rondo, const struct trace *trace) {
    struct markers *ends =
        rondo->optimizer_steps.count > 0 ? &rondo->optimizer_steps : &rondo->backward_passes;
    ARRAY_SORT(ends, by_end);
    int64_t start = trace->first_time;
    FOR_EACH(end, ends) {
        if (end + 1 < ends->items + ends->count && end[1].label == end->label) {
            continue;
        }
        /* The recorder has dropped the start of any other first step. */
        if (start != trace->first_time || strcmp(end->label, "0") == 0) {
            ARRAY_ADD(&rondo->markers,
                      (struct marker){{min_time(start, end->time.end), end->time.end}, end->label});
        }
        start = end->time.end;
    }
}

static int by_submission(const void *left, const void *right) {
    ORDER_BY(((const struct operation *)left)->submitted,
             ((const struct operation *)right)->submitted);
    return 0;
}

/*
 * DistributedDataParallel submits its last all-reduce when the last gradient is ready. Then it
 * waits on a future, which the trace does not show.
 */
static void find_waits_for_gradients(struct rondo *rondo) {
    ARRAY_SORT(&rondo->backward_passes, by_end);
    ARRAY_SORT(&rondo->operations, by_submission);
    const struct operation *last = NULL;
    size_t next = 0;
    FOR_EACH(pass, &rondo->backward_passes) {
        while (next < rondo->operations.count &&
               rondo->operations.items[next].submitted < pass->time.end) {
            last = &rondo->operations.items[next++];
        }
        if (last && last->is_in_background && last->traits.kind == KIND_ALL_REDUCE &&
            last->submitted >= pass->time.start && last->time.end <= pass->time.end) {
            ARRAY_ADD(&rondo->blocked, (struct interval){last->submitted, last->time.end});
        }
    }
}

static void place_annotations(struct rank *rank, const struct markers *ranges, const char *name) {
    FOR_EACH(range, ranges) {
        rank_add_thread_span(rank, &(struct thread_span){range->time, 0, name}, ROLE_ANNOTATION,
                             NULL);
    }
}

/* ---- The rank ---- */

static void add_groups(struct reading *reading, struct rank *rank) {
    FOR_EACH(listed, &reading->document.groups) {
        const struct record *fields = &listed->fields;
        const char *id = record_text(fields, HEADER_ID);
        const char *name = record_text(fields, HEADER_NAME);
        ARRAY_ADD(&rank->groups,
                  (struct group){.id = hash_text(id),
                                 .name = reading_keep(reading, *name ? name : id),
                                 .size = as_rank(record_count(fields, HEADER_SIZE)),
                                 .place = as_rank(record_count(fields, HEADER_RANK))});
    }
    rank_sort_groups(rank);
}

static void place_operations(struct rondo *rondo, struct reading *reading, struct rank *rank) {
    int64_t unfinished = 0;
    ARRAY_RESERVE(&rank->spans, rondo->operations.count);
    ARRAY_RESERVE(&rank->collectives, rondo->operations.count);
    FOR_EACH(operation, &rondo->operations) {
        /* On the host, a key's span covers the operation that serves it. */
        const bool is_covered = rondo->has_keys && operation->serves_keys;
        if (is_covered && operation->role == ROLE_HOST_COMMUNICATION) {
            continue;
        }
        unfinished += operation->is_unfinished;
        const struct group *group = rank_find_group(rank, operation->traits.group);
        operation->traits.group_size = group ? group->size : UNKNOWN;
        const bool is_compared = !operation->is_unfinished && !is_covered;
        const struct span span = {
            .time = operation->time, .name = operation->name, .role = operation->role};
        struct collective *collective = rank_add_span(rank, span, operation->submitted,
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
    const bool has_own_marks = rondo->markers.count > 0;
    if (!has_own_marks) {
        find_steps(rondo, reading->trace);
    }
    struct rank *rank = reading_add_rank(reading, number, &rondo->markers, false);
    rank->job_size = as_rank(record_count(header, HEADER_SIZE));
    if (record_has(header, HEADER_HOST)) {
        rank->host = reading_keep(reading, record_text(header, HEADER_HOST));
    }
    add_groups(reading, rank);
    find_waits_for_gradients(rondo);
    rank->has_waits = true;
    rank->has_setup_in_step = !has_own_marks;
    rank->blocked = rondo->blocked;
    rondo->blocked = (struct intervals){0};
    rank->packets = rondo->packets;
    rondo->packets = (struct packets){0};
    if (rondo->has_several_pids) {
        add_message(&reading->trace->warnings,
                    "it holds events of several ranks, which count as one");
    }
    /* With ranges on the GPU, those on the host only launch. */
    if (rondo->device_ranges.count == 0) {
        place_host_ranges(rondo, rank);
    }
    ARRAY_FREE(&rondo->host_spans);
    place_operations(rondo, reading, rank);
    FOR_EACH(range, &rondo->device_ranges) {
        rank_add_span(rank, range->span, range->submitted, NULL);
    }
    FOR_EACH(claim, &rondo->claims) {
        rank_add_thread_span(rank, claim, ROLE_HOST_COMMUNICATION, NULL);
    }
    place_annotations(rank, &rondo->backward_passes, BACKWARD_RANGE);
    place_annotations(rank, &rondo->optimizer_steps, OPTIMIZER_RANGE);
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
    ARRAY_FREE(&rondo->host_spans);
    ARRAY_FREE(&rondo->claims);
    ARRAY_FREE(&rondo->optimizer_steps);
    ARRAY_FREE(&rondo->backward_passes);
    ARRAY_FREE(&rondo->device_ranges);
    ARRAY_FREE(&rondo->blocked);
    ARRAY_FREE(&rondo->phases);
    ARRAY_FREE(&rondo->packets.sample);
}

const struct format rondo_format = {.name = "rondo",
                                    .clock = CLOCK_OF_JOB,
                                    .gives_places = true,
                                    .state_bytes = sizeof(struct rondo),
                                    .take = take,
                                    .finish = finish,
                                    .release = release};

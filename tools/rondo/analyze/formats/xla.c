/* JAX and TensorFlow. A file is a host, and only the names of its threads say what a span is. */
#include "rondo/analyze/formats/format.h"

enum {
    EXPORT_LIMIT = 1000000,
    LONGEST_ID = 48,
    ROUNDING = 2 /* so many nanoseconds may seem to lie within the span before them */
};

/* A thread, or a process. */
struct track {
    uint32_t process;
    const char *name; /* or NULL */
};

struct piece {
    struct interval time;
    int64_t correlation;
    const char *name;
    uint32_t traits; /* an index plus one, if it is a collective */
    uint32_t thread;
    int device;        /* or UNKNOWN */
    bool is_operation; /* of HLO */
    enum role role;    /* by the operation alone */
    bool is_step;      /* then `name` is its label */
};

struct xla {
    struct names track_keys;
    ARRAY(struct track) tracks;
    ARRAY(struct piece) pieces;
    ARRAY(struct traits) traits;
    struct names
        replica_groups; /* until a rank is added, a group in the traits is one of these, plus one */
    struct markers host_markers;
    struct launches launches;
    int64_t event_count;
};

/* `tid` is NULL for the process. */
static uint32_t find_track(struct xla *xla, const char *pid, const char *tid) {
    char key[2 * LONGEST_ID + 2];
    char *end = mempcpy(key, pid, strnlen(pid, LONGEST_ID));
    if (tid) {
        *end++ = '/';
        end = mempcpy(end, tid, strnlen(tid, LONGEST_ID));
    }
    *end = 0;
    const uint32_t track = names_add(&xla->track_keys, key);
    if (track == xla->tracks.count) {
        ARRAY_ADD(&xla->tracks, (struct track){.process = track});
        const uint32_t process = tid ? find_track(xla, pid, NULL) : track;
        xla->tracks.items[track].process = process;
    }
    return track;
}

static void take_name(struct xla *xla, struct reading *reading, const struct event *event) {
    const bool is_thread = strcmp(event->name, "thread_name") == 0;
    if (is_thread || strcmp(event->name, "process_name") == 0) {
        const uint32_t track = find_track(xla, record_text(event->record, FIELD_PID),
                                          is_thread ? record_text(event->record, FIELD_TID) : NULL);
        xla->tracks.items[track].name =
            reading_keep(reading, record_text(event->record, FIELD_GIVEN_NAME));
    }
}

static struct traits traits_of(struct xla *xla, const struct event *event, const char *operation) {
    const char *category = record_text(event->record, XLA_CATEGORY);
    const char *instruction = record_text(event->record, XLA_INSTRUCTION);
    struct traits traits = traits_of_name(is_xla_collective(category) ? category : operation);
    /* Independent operations may run in any order, but each has the same name on every device. */
    traits.series = series_of(operation);
    /* The ends of an asynchronous one last for only a part of its transfer. */
    if (is_xla_collective(operation) && !strstr(operation, "start") && !strstr(operation, "done")) {
        traits.bytes = hlo_bytes(instruction);
    }
    size_t length = 0;
    const char *groups = hlo_find_groups(instruction, &length);
    if (length > 0) {
        char *text = allocated(strndup(groups, length));
        traits.group = names_add(&xla->replica_groups, text) + 1;
        traits.group_size = hlo_group_size(text);
        free(text);
    }
    return traits;
}

static void classify(struct xla *xla, const struct reading *reading, const struct event *event,
                     struct piece *piece) {
    const struct record *record = event->record;
    const char *operation =
        record_has(record, XLA_OPERATION) ? record_text(record, XLA_OPERATION) : event->name;
    const char *category = record_text(record, XLA_CATEGORY);
    if (is_xla_collective(operation) || is_xla_collective(category) ||
        matches_pattern(reading->patterns, operation)) {
        const struct traits traits = traits_of(xla, event, operation);
        ARRAY_ADD(&xla->traits, traits);
        piece->traits = (uint32_t)xla->traits.count;
    } else if (is_xla_copy(operation) || is_xla_copy(category)) {
        piece->role = ROLE_COPY;
    } else if (is_xla_control_flow(operation) || is_xla_control_flow(category)) {
        piece->role = ROLE_ANNOTATION;
    }
}

static bool take(void *state, struct reading *reading, const struct event *event) {
    struct xla *xla = state;
    const struct record *record = event->record;
    xla->event_count++;
    if (event->ph == 'M') {
        take_name(xla, reading, event);
    }
    if (event->ph != 'X' || *event->cat) {
        return false;
    }
    struct piece piece = {
        .time = event->time,
        .correlation = record_count(record, XLA_CORRELATION),
        .name = reading_keep(reading, record_has(record, XLA_STEP) ? record_text(record, XLA_STEP)
                                                                   : event->name),
        .is_operation = record_has(record, XLA_OPERATION) && !starts_with(event->name, "end: "),
        .thread = find_track(xla, record_text(record, FIELD_PID), record_text(record, FIELD_TID)),
        .device = as_rank(record_count(record, XLA_ORDINAL)),
        .is_step = record_has(record, XLA_STEP)};
    classify(xla, reading, event, &piece);
    ARRAY_ADD(&xla->pieces, piece);
    return true;
}

/* The ordinal in /device:GPU:3 or /device:TPU:0 (pid 2), or UNKNOWN on the host. */
static int device_of(const struct xla *xla, const struct piece *piece) {
    const char *process = xla->tracks.items[xla->tracks.items[piece->thread].process].name;
    const char *type = process ? strstr(process, "/device:") : NULL;
    const char *colon = type ? strchr(type + strlen("/device:"), ':') : NULL;
    int64_t ordinal = 0;
    return colon && !starts_with(type, "/device:CUSTOM") && decimal_parse(colon + 1, 0, &ordinal)
               ? as_rank(ordinal)
               : UNKNOWN;
}

static bool is_on(const struct xla *xla, const struct piece *piece, const char *thread_prefix) {
    const char *thread = xla->tracks.items[piece->thread].name;
    return thread && starts_with(thread, thread_prefix);
}

static bool has_device_work(const struct xla *xla, const char *thread_prefix) {
    FOR_EACH(piece, &xla->pieces) {
        if (is_on(xla, piece, thread_prefix) && device_of(xla, piece) != UNKNOWN) {
            return true;
        }
    }
    return false;
}

/*
 * Takes the host's markers and launches. Keeps the devices' markers, and their work on threads
 * named `work_threads`; or, if that is NULL, the work of CPU devices.
 */
static void sift(struct xla *xla, const char *work_threads) {
    size_t kept = 0;
    FOR_EACH(piece, &xla->pieces) {
        const int device = device_of(xla, piece);
        bool is_kept = false;
        if (device != UNKNOWN) {
            piece->device = device;
            piece->is_step = is_on(xla, piece, "Steps");
            is_kept = work_threads && (piece->is_step || is_on(xla, piece, work_threads));
        } else if (piece->is_step) {
            ARRAY_ADD(&xla->host_markers, (struct marker){piece->time, piece->name});
        } else if (piece->correlation != UNKNOWN) {
            ARRAY_ADD(&xla->launches, (struct launch){piece->correlation, piece->time.start, 0});
        } else {
            is_kept = !work_threads && piece->is_operation && piece->device != UNKNOWN;
        }
        if (is_kept) {
            xla->pieces.items[kept++] = *piece;
        }
    }
    xla->pieces.count = kept;
}

static int markers_first_by_device(const void *left, const void *right) {
    const struct piece *a = left;
    const struct piece *b = right;
    ORDER_BY(a->device, b->device);
    ORDER_BY(b->is_step, a->is_step);
    ORDER_BY(a->thread, b->thread);
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    return 0;
}

enum hardware {
    HARDWARE_GPU,
    HARDWARE_TPU,
    HARDWARE_CPU
};

static bool encloses(const struct piece *outer, const struct piece *inner) {
    return outer->device == inner->device && outer->thread == inner->thread &&
           inner->time.start < outer->time.end && inner->time.end <= outer->time.end &&
           length_of(inner->time) > ROUNDING;
}

/* On a GPU, a span is a kernel or a copy, whichever operation it is a part of. */
static enum role role_of(const struct piece *piece, enum hardware hardware, bool is_outer) {
    if (starts_with(piece->name, "Memcpy") || starts_with(piece->name, "Memset")) {
        return ROLE_COPY;
    }
    if (hardware == HARDWARE_GPU) {
        return ROLE_COMPUTATION;
    }
    return is_outer ? ROLE_ANNOTATION : piece->role;
}

static void place(const struct xla *xla, struct reading *reading, struct rank *rank,
                  const struct piece *piece, enum hardware hardware, bool is_outer) {
    if (piece->time.start == 0 && piece->time.end == 0) {
        reading->bad_times++;
        return;
    }
    int64_t launch_time = piece->time.start;
    if (hardware == HARDWARE_GPU && xla->host_markers.count > 0) {
        const struct launch *launch = launches_find(&xla->launches, piece->correlation);
        launch_time = launch ? launch->time : NO_LAUNCH;
    }
    struct span span = {
        .time = piece->time, .name = piece->name, .role = role_of(piece, hardware, is_outer)};
    const bool is_memcpy = hardware == HARDWARE_GPU && span.role == ROLE_COPY;
    const bool is_named = matches_pattern(reading->patterns, piece->name);
    struct traits traits;
    if (is_memcpy && (is_named || is_peer_copy(piece->name))) {
        traits = traits_of_copy(UNKNOWN);
    } else if (piece->traits && !is_memcpy) {
        traits = xla->traits.items[piece->traits - 1];
    } else if (is_named || (hardware == HARDWARE_GPU && is_communication_kernel(piece->name))) {
        traits = traits_of_name(piece->name);
    } else {
        rank_add_span(rank, span, launch_time, NULL);
        return;
    }
    span.role = hardware == HARDWARE_CPU ? ROLE_HOST_COMMUNICATION : ROLE_DEVICE_COMMUNICATION;
    rank_add_span(rank, span, launch_time, &traits);
}

/* A group stands for a whole list of replica groups, until the devices have their ranks. */
static void add_groups(const struct xla *xla, struct reading *reading, struct rank *rank) {
    FOR_EACH(text, &xla->replica_groups.texts) {
        ARRAY_ADD(&rank->groups, (struct group){.id = hash_text(*text),
                                                .name = reading_keep(reading, *text),
                                                .size = hlo_group_size(*text),
                                                .place = UNKNOWN});
    }
    FOR_EACH(collective, &rank->collectives) {
        uint64_t *group = &collective->traits.group;
        *group = *group ? rank->groups.items[*group - 1].id : 0;
    }
    rank_sort_groups(rank);
}

/* Returns the first piece of the next device. */
static const struct piece *add_device(struct xla *xla, struct reading *reading,
                                      const struct piece *piece, enum hardware hardware) {
    const struct piece *end = xla->pieces.items + xla->pieces.count;
    const int device = piece->device;
    struct markers own = {0};
    for (; piece < end && piece->device == device && piece->is_step; piece++) {
        ARRAY_ADD(&own, (struct marker){piece->time, piece->name});
    }
    if (piece < end && piece->device == device) {
        struct markers *markers = xla->host_markers.count > 0 ? &xla->host_markers : &own;
        struct rank *rank = reading_add_rank(reading, device, markers, false);
        rank->has_kernels = hardware != HARDWARE_CPU;
        for (; piece < end && piece->device == device; piece++) {
            const bool is_outer = piece + 1 < end && encloses(piece, piece + 1);
            place(xla, reading, rank, piece, hardware, is_outer);
        }
        add_groups(xla, reading, rank);
    }
    ARRAY_FREE(&own);
    return piece;
}

static void finish(void *state, struct reading *reading) {
    /* A device's other threads restate the same time. */
    static const char *const work_threads[] = {
        [HARDWARE_GPU] = "Stream #", [HARDWARE_TPU] = "XLA Ops", [HARDWARE_CPU] = NULL};
    struct xla *xla = state;
    if (xla->event_count >= EXPORT_LIMIT && xla->pieces.count <= EXPORT_LIMIT) {
        add_message(&reading->trace->warnings,
                    "it is at XLA's limit of %d events, so some are probably missing: raise "
                    "TF_PROFILER_TRACE_VIEWER_MAX_EVENTS",
                    EXPORT_LIMIT);
    }
    enum hardware hardware = HARDWARE_GPU;
    while (hardware != HARDWARE_CPU && !has_device_work(xla, work_threads[hardware])) {
        hardware++;
    }
    sift(xla, work_threads[hardware]);
    launches_sort(&xla->launches);
    ARRAY_SORT(&xla->pieces, markers_first_by_device);
    for (size_t i = 0; i < xla->pieces.count;) {
        i = (size_t)(add_device(xla, reading, &xla->pieces.items[i], hardware) - xla->pieces.items);
    }
}

static void release(void *state) {
    struct xla *xla = state;
    names_free(&xla->track_keys);
    ARRAY_FREE(&xla->tracks);
    ARRAY_FREE(&xla->pieces);
    ARRAY_FREE(&xla->traits);
    names_free(&xla->replica_groups);
    ARRAY_FREE(&xla->host_markers);
    ARRAY_FREE(&xla->launches);
}

const struct format xla_format = {.name = "xla",
                                  .clock = CLOCK_OF_FILE,
                                  .numbers_devices = true,
                                  .state_bytes = sizeof(struct xla),
                                  .take = take,
                                  .finish = finish,
                                  .release = release};

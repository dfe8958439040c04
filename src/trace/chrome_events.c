/* Prints each type of event, on its thread or on a track. */
#include "trace/chrome.h"
#include "util/text.h"
#include "util/types.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    LABEL_BYTES = 256,
    NO_THREAD = -1,
    SHARED_THREAD_ID = 9999999,
    FIRST_ROW_ID = 10000000, /* above any thread id that Linux gives */
    ROWS_TO_TRY = 8
};

/*
 * Spans on one thread of a Chrome trace must nest. Those that run side by side, or on no thread,
 * are laid out on tracks: made-up threads, each with as many rows as it takes.
 */
struct row {
    uint64_t track;
    int number; /* within the track, from 0 */
    int thread_id;
    bool is_new;
    int64_t busy_until;

    /* In a track's first row only */
    int row_count;
    int latest_tried;
};

static bool is_same_row(const void *item, const void *key) {
    const struct row *row = item;
    const struct row *wanted = key;
    return row->track == wanted->track && row->number == wanted->number;
}

/* NULL without memory. */
static struct row *find_or_add_row(struct hash_table *rows, uint64_t track, int number) {
    const struct row fresh = {.track = track,
                              .number = number,
                              .thread_id = FIRST_ROW_ID + (int)rows->count,
                              .is_new = true,
                              .busy_until = INT64_MIN};
    const uint64_t hash = hash_bytes((uint64_t)number, &track, sizeof track);
    struct row *row = hash_table_find(rows, hash, is_same_row, &fresh);
    if (row) {
        return row;
    }
    row = malloc(sizeof *row);
    if (!row || !hash_table_add(rows, hash, row)) {
        free(row);
        return NULL;
    }
    *row = fresh;
    return row;
}

/* Thousands of keys can be pending, so it tries the first rows and then those next in turn. */
static struct row *find_free_row(struct hash_table *rows, struct row *first, int64_t start) {
    for (int attempt = 0; attempt < first->row_count && attempt < 2 * ROWS_TO_TRY; attempt++) {
        const bool is_in_turn = attempt >= ROWS_TO_TRY && first->row_count > 2 * ROWS_TO_TRY;
        const int number = is_in_turn ? ++first->latest_tried % first->row_count : attempt;
        struct row *row = find_or_add_row(rows, first->track, number);
        if (!row || row->busy_until <= start) {
            return row;
        }
    }
    return find_or_add_row(rows, first->track, first->row_count++);
}

static const struct {
    const char *category;
    const char *name; /* if it is always the same */
} event_names[EVENT_TYPE_COUNT] = {
    [EVENT_OPERATION] = {"operation", NULL},
    [EVENT_LOAD] = {"load", NULL},
    [EVENT_KEYED] = {"keyed", NULL},
    [EVENT_ENQUEUE] = {"enqueue", NULL},
    [EVENT_GPU_OPERATION] = {"gpu_operation", NULL},
    [EVENT_RANGE] = {"compute", NULL},
    [EVENT_GPU_RANGE] = {"gpu_compute", NULL},
    [EVENT_STEP] = {"step", NULL},
    [EVENT_NET_SEND] = {"NET", "Send"},
    [EVENT_NET_RECV] = {"NET", "Recv"},
    [EVENT_WAIT] = {"wait", "wait"},
    [EVENT_SLEEP] = {"proxy", "Sleep"},
    [EVENT_IDLE] = {"proxy", "Idle"},
    [EVENT_APPEND] = {"proxy", "Append"},
    [EVENT_ERROR] = {"error", NULL},
};

/* ---- Values. These run millions of times, and printf would take most of the time. ---- */

static void put(const struct printer *printer, const char *text) {
    fputs_unlocked(text, printer->file);
}

static void put_digits(const struct printer *printer, uint64_t number, unsigned base, int least) {
    char digits[24] = "";
    char *first = digits + sizeof digits - 1;
    for (; number > 0 || least > 0; number /= base, least--) {
        *--first = "0123456789abcdef"[number % base];
    }
    put(printer, first);
}

static void put_number(const struct printer *printer, const char *before, uint64_t number) {
    put(printer, before);
    put_digits(printer, number, 10, 1);
}

static void put_microseconds(const struct printer *printer, const char *before,
                             int64_t nanoseconds) {
    const uint64_t size = nanoseconds < 0 ? -(uint64_t)nanoseconds : (uint64_t)nanoseconds;
    put(printer, before);
    put_number(printer, nanoseconds < 0 ? "-" : "", size / 1000);
    put(printer, ".");
    put_digits(printer, size % 1000, 10, 3);
}

static void put_time(const struct printer *printer, const char *before, int64_t time) {
    put_microseconds(printer, before, time + printer->shift);
}

static void put_string(const struct printer *printer, const char *before, const char *text) {
    put(printer, before);
    print_json_string(printer->file, text);
}

/* ---- Where an event goes ---- */

static const struct ring_comm *comm_of(const struct printer *printer, const struct event *event) {
    return &printer->ring->catalog.comms[event->comm];
}

static bool is_transfer(const struct event *event) {
    return event->kind == KIND_SEND || event->kind == KIND_RECV;
}

static void name_thread(const struct printer *printer, int thread_id, const char *name) {
    fprintf(printer->file, ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d",
            printer->rank, thread_id);
    put_string(printer, ",\"args\":{\"name\":", name);
    put(printer, "}}");
}

static int place_on_thread(struct printer *printer, const struct event *event) {
    const struct ring_thread *thread = &printer->ring->threads[event->thread - 1];
    const int thread_id = thread->id > 0 ? thread->id : SHARED_THREAD_ID;
    if (!printer->is_named[event->thread - 1]) {
        char name[sizeof thread->name + 1] = "";
        memcpy(name, thread->name, sizeof thread->name);
        name_thread(printer, thread_id, thread->id > 0 ? name : "other threads");
        printer->is_named[event->thread - 1] = true;
    }
    return thread_id;
}

static uint64_t track_of(const struct event *event) {
    const uint64_t type = event->type;
    if (type == EVENT_STEP) {
        return type;
    }
    const bool is_operation =
        type == EVENT_OPERATION || type == EVENT_LOAD || type == EVENT_GPU_OPERATION;
    const uint64_t track = type | (uint64_t)event->comm << 8;
    if (type == EVENT_KEYED || (is_operation && !is_transfer(event))) {
        return track;
    }
    const uint64_t queue = is_operation ? event->kind : event->channel;
    return track | queue << 24 | (uint64_t)event->peer << 32;
}

static void describe_queue(const struct event *event, char *queue, size_t bytes) {
    const char *place = event->type == EVENT_GPU_OPERATION ? "GPU "
                        : event->type == EVENT_LOAD        ? "loads of "
                                                           : "";
    if (event_is_net(event)) {
        snprintf(queue, bytes, "channel %d %s %d", event->channel,
                 event->type == EVENT_NET_SEND ? "to" : "from", event->peer);
    } else if (event->type == EVENT_GPU_RANGE) {
        snprintf(queue, bytes, "GPU stream %d", event->peer);
    } else if (event->type == EVENT_KEYED) {
        snprintf(queue, bytes, "keys");
    } else if (is_transfer(event)) {
        snprintf(queue, bytes, "%s%s %d", place,
                 event->kind == KIND_SEND ? "sends to" : "receives from", event->peer);
    } else {
        snprintf(queue, bytes, "%scollectives", place);
    }
}

static void name_row(const struct printer *printer, const struct event *event,
                     const struct row *row) {
    char label[LABEL_BYTES] = "steps";
    if (event->type != EVENT_STEP) {
        const struct ring_comm *comm = comm_of(printer, event);
        char queue[64];
        char id[24];
        describe_queue(event, queue, sizeof queue);
        snprintf(id, sizeof id, "%016" PRIx64, comm->id);
        snprintf(label, sizeof label, "%s: %s", comm->name[0] ? comm->name : id, queue);
    }
    if (row->number > 0) {
        snprintf(label + strlen(label), sizeof label - strlen(label), " (%d)", row->number + 1);
    }
    name_thread(printer, row->thread_id, label);
}

static bool needs_track(const struct event *event) {
    return event_is_net(event) || event->type == EVENT_STEP || event->type == EVENT_GPU_RANGE ||
           event->type == EVENT_GPU_OPERATION || event->type == EVENT_LOAD ||
           event->type == EVENT_KEYED || (event->type == EVENT_OPERATION && event->submitted != 0);
}

static int place(struct printer *printer, const struct event *event) {
    if (!needs_track(event)) {
        return place_on_thread(printer, event);
    }
    struct row *first = find_or_add_row(&printer->rows, track_of(event), 0);
    struct row *row = first ? find_free_row(&printer->rows, first, event->start) : NULL;
    if (!row) {
        return NO_THREAD;
    }
    row->busy_until = event->end;
    if (row->is_new) {
        name_row(printer, event, row);
        row->is_new = false;
    }
    return row->thread_id;
}

/* ---- Events ---- */

/* Leaves the arguments open. */
static void begin_event(const struct printer *printer, const struct event *event, int thread_id,
                        const char *name) {
    const bool is_instant = event->type == EVENT_ERROR;
    put(printer, is_instant ? ",\n{\"ph\":\"i\",\"s\":\"p\"" : ",\n{\"ph\":\"X\"");
    put_string(printer, ",\"cat\":", event_names[event->type].category);
    put_string(printer, ",\"name\":", name);
    put_number(printer, ",\"pid\":", (uint64_t)printer->rank);
    put_number(printer, ",\"tid\":", (uint64_t)thread_id);
    put_time(printer, ",\"ts\":", event->start);
    if (!is_instant) {
        put_microseconds(printer, ",\"dur\":", event->end - event->start);
    }
    put(printer, ",\"args\":{");
}

static void put_comm(const struct printer *printer, const struct event *event) {
    put(printer, "\"comm\":\"");
    put_digits(printer, comm_of(printer, event)->id, 16, 16);
    put(printer, "\"");
}

static void put_submission(const struct printer *printer, const struct event *event) {
    const bool is_on_gpu = event->type == EVENT_GPU_OPERATION || event->type == EVENT_GPU_RANGE;
    if (event->submitted == 0 && is_on_gpu) {
        put(printer, ",\"replay\":true");
    } else {
        /* Two threads' clocks may differ by a little. */
        const bool is_earlier = event->submitted != 0 && event->submitted < event->start;
        put_time(printer, ",\"submitted\":", is_earlier ? event->submitted : event->start);
    }
}

static void put_transport(const struct printer *printer, const struct event *event) {
    const struct ring_comm *comm = comm_of(printer, event);
    const char *local = is_transfer(event) && event->is_remote ? "" : comm->local_transport;
    const char *remote = is_transfer(event) && !event->is_remote ? "" : comm->remote_transport;
    char both[2 * RING_NAME_BYTES];
    const char *transport = *remote ? remote : local;
    if (*local && *remote) {
        snprintf(both, sizeof both, "%s+%s", local, remote);
        transport = both;
    }
    put_string(printer, ",\"transport\":", *transport ? transport : "none");
}

static void put_operation(const struct printer *printer, const struct event *event,
                          const char *key) {
    const struct kind_info *kind = &kind_table[event->kind];
    const struct type_info *type = &type_table[event->data_type];
    const bool per_rank =
        kind->input == EXTENT_COUNT_PER_RANK || kind->output == EXTENT_COUNT_PER_RANK;
    const uint64_t blocks = per_rank ? (uint64_t)comm_of(printer, event)->size : 1;
    put_comm(printer, event);
    if (event->sequence != 0) {
        put_number(printer, ",\"seq\":", event->sequence);
    }
    put_number(printer, ",\"bytes\":", event->count * type->bytes * blocks);
    put_number(printer, ",\"count\":", event->count);
    put_string(printer, ",\"type\":", type->name);
    if (kind->reduces) {
        put_string(printer, ",\"op\":", op_names[event->op]);
    }
    if (is_transfer(event) || kind->rooted != ROOTED_NOT) {
        put_number(printer, is_transfer(event) ? ",\"peer\":" : ",\"root\":", event->peer);
    }
    if (event->algorithm != UNKNOWN_ALGORITHM) {
        put_string(printer, ",\"algorithm\":", printer->ring->catalog.algorithms[event->algorithm]);
    }
    put_transport(printer, event);
    if (*key) {
        put_string(printer, ",\"key\":", key);
    }
    put_submission(printer, event);
    if (event->arrived >= event->start && event->arrived <= event->end) {
        put_time(printer, ",\"arrived\":", event->arrived);
    }
}

static void put_slot(const struct printer *printer, const struct event *event) {
    put_number(printer, "\"channel\":", event->channel);
    put_number(printer, ",\"peer\":", event->peer);
    put_number(printer, ",\"step\":", event->net.step);
}

static void print_net(const struct printer *printer, const struct event *event, int thread_id) {
    static const char *const send_phases[MOST_PHASES] = {"BufferWait", "GPUWait", "SendWait"};
    static const char *const recv_phases[MOST_PHASES] = {"BufferWait", "RecvWait", "FlushWait",
                                                         "GPUWait"};
    const char *const *phases = event->type == EVENT_NET_SEND ? send_phases : recv_phases;
    char name[LABEL_BYTES];
    snprintf(name, sizeof name, "%s-%d-%u", event_names[event->type].name, event->peer,
             event->net.step);
    begin_event(printer, event, thread_id, name);
    put_slot(printer, event);
    put(printer, ",");
    put_comm(printer, event);
    put_number(printer, ",\"seq\":", event->sequence);
    put_string(printer, ",\"link\":", event->net.is_for_transfer ? "transfers" : "collectives");
    put_number(printer, ",\"bytes\":", event->net.bytes);
    put(printer, "}}");

    struct event phase = *event;
    for (int i = 0; i < MOST_PHASES && phases[i]; i++) {
        const bool is_last = i + 1 == MOST_PHASES || !phases[i + 1];
        phase.end = is_last ? event->end : event->net.phase_ends[i];
        if (phase.end >= phase.start && phase.end <= event->end) {
            begin_event(printer, &phase, thread_id, phases[i]);
            put_slot(printer, event);
            put(printer, "}}");
            phase.start = phase.end;
        }
    }
}

/* Returns whether it printed any arguments. */
static bool print_open_event(const struct printer *printer, const struct event *event,
                             int thread_id, const char *text) {
    char name[LABEL_BYTES];
    switch (event->type) {
    case EVENT_OPERATION:
    case EVENT_LOAD:
    case EVENT_KEYED:
    case EVENT_ENQUEUE:
    case EVENT_GPU_OPERATION:
        begin_event(printer, event, thread_id, kind_table[event->kind].name);
        put_operation(printer, event, text);
        return true;
    case EVENT_GPU_RANGE:
        begin_event(printer, event, thread_id, text);
        put_comm(printer, event);
        put_submission(printer, event);
        return true;
    case EVENT_STEP:
        snprintf(name, sizeof name, "Step %" PRIu64, event->count);
        begin_event(printer, event, thread_id, name);
        put_number(printer, "\"step\":", event->count);
        return true;
    case EVENT_APPEND:
        begin_event(printer, event, thread_id, event_names[event->type].name);
        put_number(printer, "\"added\":", event->count);
        return true;
    case EVENT_ERROR:
        begin_event(printer, event, thread_id, "error");
        put_comm(printer, event);
        put_string(printer, ",\"message\":", text);
        return true;
    default:
        begin_event(printer, event, thread_id,
                    event->type == EVENT_RANGE ? text : event_names[event->type].name);
        return false;
    }
}

bool print_event(struct printer *printer, const struct event *event, const char *text,
                 bool is_unfinished) {
    const int thread_id = place(printer, event);
    if (thread_id == NO_THREAD) {
        return false;
    }
    if (event_is_net(event)) {
        print_net(printer, event, thread_id);
        return true;
    }
    const bool has_arguments = print_open_event(printer, event, thread_id, text);
    if (is_unfinished) {
        put(printer, has_arguments ? ",\"unfinished\":true" : "\"unfinished\":true");
    }
    put(printer, "}}");
    return true;
}

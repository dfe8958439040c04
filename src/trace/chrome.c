/* Prints a ring as a Chrome trace. docs/reference/traces.md describes the format. */
#include "trace/files.h"

#include "util/clock.h"
#include "util/hash_table.h"
#include "util/text.h"
#include "util/types.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>

/* PyTorch's profiler floors its base to the same period, so the two traces can be overlaid. */
#define BASE_PERIOD (7889238 * SECOND)
/* Sums of a few such times cannot overflow. */
#define LATEST_TIME (INT64_C(1) << 61)

enum {
    FORMAT_VERSION = 1,
    MOST_EVENT_BYTES = 16 * 1024,
    MOST_COMM_BYTES = 1024,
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

struct printer {
    FILE *file;
    const struct ring *ring;
    int rank;
    int64_t shift;          /* from the ring's times to the file's */
    struct hash_table rows; /* of the tracks; the printer frees them */
    bool is_named[RING_THREADS];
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
    [EVENT_OPERATION] = {"operation", NULL}, [EVENT_KEYED] = {"keyed", NULL},
    [EVENT_ENQUEUE] = {"enqueue", NULL},     [EVENT_GPU_OPERATION] = {"gpu_operation", NULL},
    [EVENT_RANGE] = {"compute", NULL},       [EVENT_GPU_RANGE] = {"gpu_compute", NULL},
    [EVENT_STEP] = {"step", NULL},           [EVENT_NET_SEND] = {"NET", "Send"},
    [EVENT_NET_RECV] = {"NET", "Recv"},      [EVENT_WAIT] = {"wait", "wait"},
    [EVENT_SLEEP] = {"proxy", "Sleep"},      [EVENT_IDLE] = {"proxy", "Idle"},
    [EVENT_APPEND] = {"proxy", "Append"},    [EVENT_ERROR] = {"error", NULL},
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

static bool is_operation(const struct event *event) {
    return event->type >= EVENT_OPERATION && event->type <= EVENT_GPU_OPERATION;
}

static void name_thread(const struct printer *printer, int thread_id, const char *name) {
    fprintf(printer->file, ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d",
            printer->rank, thread_id);
    put_string(printer, ",\"args\":{\"name\":", name);
    put(printer, "}}");
}

static int own_thread(struct printer *printer, const struct event *event) {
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
    const bool has_kind = type == EVENT_OPERATION || type == EVENT_GPU_OPERATION;
    const uint64_t track = type | (uint64_t)event->comm << 8;
    if (type == EVENT_KEYED || (has_kind && !kind_is_transfer(event->kind))) {
        return track;
    }
    const uint64_t queue = has_kind ? event->kind : event->channel;
    return track | queue << 24 | (uint64_t)event->peer << 32;
}

static void describe_queue(const struct event *event, char *queue, size_t bytes) {
    const char *prefix = event->type == EVENT_GPU_OPERATION ? "GPU " : "";
    if (event_is_net(event)) {
        snprintf(queue, bytes, "channel %d %s %d", event->channel,
                 event->type == EVENT_NET_SEND ? "to" : "from", event->peer);
    } else if (event->type == EVENT_GPU_RANGE) {
        snprintf(queue, bytes, "GPU stream %d", event->peer);
    } else if (event->type == EVENT_KEYED) {
        snprintf(queue, bytes, "keys");
    } else if (kind_is_transfer(event->kind)) {
        snprintf(queue, bytes, "%s%s %d", prefix,
                 event->kind == KIND_SEND ? "sends to" : "receives from", event->peer);
    } else {
        snprintf(queue, bytes, "%scollectives", prefix);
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
           event->type == EVENT_GPU_OPERATION || event->type == EVENT_KEYED ||
           (event->type == EVENT_OPERATION && event->submitted != 0);
}

static int choose_thread(struct printer *printer, const struct event *event) {
    if (!needs_track(event)) {
        return own_thread(printer, event);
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
    const char *local =
        kind_is_transfer(event->kind) && event->is_remote ? "" : comm->local_transport;
    const char *remote =
        kind_is_transfer(event->kind) && !event->is_remote ? "" : comm->remote_transport;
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
    if (kind_is_transfer(event->kind) || kind->rooted != ROOTED_NOT) {
        put_number(printer,
                   kind_is_transfer(event->kind) ? ",\"peer\":" : ",\"root\":", event->peer);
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
    if (is_operation(event)) {
        begin_event(printer, event, thread_id, kind_table[event->kind].name);
        put_operation(printer, event, text);
        return true;
    }
    char name[LABEL_BYTES];
    switch (event->type) {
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

/* The event has an end, and `is_unfinished` says that it was given one. False without memory. */
static bool print_event(struct printer *printer, const struct event *event, const char *text,
                        bool is_unfinished) {
    const int thread_id = choose_thread(printer, event);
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

/* ---- Which events are a rank's, and the file around them ---- */

/* What a first pass over the events finds. */
struct summary {
    uint64_t event_count;
    int64_t end;
    int64_t failed_at[RING_COMMS];
    bool serves_this_rank[RING_THREADS];
    bool serves_any_rank[RING_THREADS];
};

struct cursor {
    const struct ring *ring;
    uint64_t left; /* positions */
    struct event event;
    char text[RING_TEXT_BYTES + 1];
};

static bool is_time(int64_t time) {
    return time >= 0 && time < LATEST_TIME;
}

static bool is_offset(int64_t offset) {
    return offset > -LATEST_TIME && offset < LATEST_TIME;
}

static bool has_comm(const struct event *event) {
    return is_operation(event) || event_is_net(event) || event->type == EVENT_GPU_RANGE ||
           event->type == EVENT_ERROR;
}

static bool is_valid(const struct ring_catalog *catalog, const struct event *event) {
    if (event->thread == 0 || event->thread > RING_THREADS || !is_time(event->start) ||
        !is_time(event->end)) {
        return false;
    }
    if (has_comm(event) && (event->comm >= catalog->comm_count ||
                            event->start < catalog->comms[event->comm].joined_at)) {
        return false;
    }
    if (event_is_net(event)) {
        return true;
    }
    return is_time(event->submitted) && event->kind < KIND_COUNT && event->op < OP_COUNT &&
           event->data_type < TYPE_COUNT && event->algorithm < RING_ALGORITHMS;
}

static struct cursor first_of(const struct ring *ring) {
    return (struct cursor){.ring = ring, .left = min_size(ring->head, ring->capacity)};
}

static bool next_event(struct cursor *cursor) {
    const struct ring *ring = cursor->ring;
    while (cursor->left > 0) {
        const uint64_t position = ring->head - --cursor->left;
        if (ring_read(ring, ring->capacity, position, &cursor->event, cursor->text) &&
            is_valid(&ring->catalog, &cursor->event)) {
            return true;
        }
    }
    return false;
}

static void summarize(const struct ring *ring, int owner, struct summary *summary) {
    struct cursor cursor = first_of(ring);
    const struct event *event = &cursor.event;
    summary->end = is_time(ring->catalog.alive_at) ? ring->catalog.alive_at : 0;
    while (next_event(&cursor)) {
        summary->event_count++;
        summary->end = max_time(summary->end, max_time(event->start, event->end));
        if (event->type == EVENT_ERROR) {
            summary->failed_at[event->comm] = event->start;
        } else if (is_operation(event)) {
            summary->serves_any_rank[event->thread - 1] = true;
            summary->serves_this_rank[event->thread - 1] |=
                ring->catalog.comms[event->comm].owner == owner;
        }
    }
}

/* Steps and ranges go with the ranks whose calls their thread makes, or else with all. */
static bool belongs_to(const struct ring *ring, int owner, const struct summary *summary,
                       const struct event *event) {
    if (has_comm(event)) {
        return ring->catalog.comms[event->comm].owner == owner;
    }
    return summary->serves_this_rank[event->thread - 1] ||
           !summary->serves_any_rank[event->thread - 1];
}

static int64_t end_of(const struct summary *summary, const struct event *event) {
    const int64_t failed_at = has_comm(event) ? summary->failed_at[event->comm] : 0;
    const int64_t cut_off_at = failed_at != 0 ? failed_at : summary->end;
    return max_time(event->start, event->end != 0 ? event->end : cut_off_at);
}

static void print_comms(FILE *file, const struct ring_catalog *catalog, int owner) {
    const char *separator = "";
    for (const struct ring_comm *comm = catalog->comms; comm < catalog->comms + catalog->comm_count;
         comm++) {
        if (comm->owner != owner || (comm->left_at != 0 && comm->left_at < catalog->began_at)) {
            continue;
        }
        fprintf(file, "%s\n{\"id\":\"%016" PRIx64 "\",\"name\":", separator, comm->id);
        print_json_string(file, comm->name);
        fprintf(file, ",\"rank\":%d,\"size\":%d,\"device\":%d}", comm->rank, comm->size,
                comm->device);
        separator = ",";
    }
}

static void print_header(struct printer *printer, int owner, const struct summary *summary,
                         bool is_complete) {
    FILE *file = printer->file;
    const struct ring *ring = printer->ring;
    const struct ring_catalog *catalog = &ring->catalog;
    const struct ring_rank *rank = &catalog->ranks[owner];
    const int64_t wall_offset = is_offset(catalog->wall_offset) ? catalog->wall_offset : 0;
    const int64_t host_offset = is_offset(catalog->host_offset) ? catalog->host_offset : 0;
    const int64_t offset = wall_offset + host_offset;
    const int64_t began_at = (is_time(catalog->began_at) ? catalog->began_at : 0) + offset;
    const int64_t base = began_at - began_at % BASE_PERIOD;
    const uint64_t recorded = ring_count_events(ring);
    printer->shift = offset - base;

    fprintf(file,
            "{\"rondoTrace\":{\"version\":%d,\"rank\":%d,\"size\":%d,\"host\":", FORMAT_VERSION,
            rank->number, rank->size);
    print_json_string(file, catalog->host);
    fprintf(file, ",\"pid\":%d,\"job\":\"%016" PRIx64 "\",\"dropped\":%" PRIu64 ",\"complete\":%s",
            catalog->pid, rank->job, recorded - min_size(recorded, summary->event_count),
            is_complete ? "true" : "false");
    fprintf(file, ",\"clockOffsetNanoseconds\":%" PRId64 ",\"monotonicOffsetNanoseconds\":%" PRId64,
            host_offset, offset);
    fputs(",\"communicators\":[", file);
    print_comms(file, catalog, owner);
    fprintf(file,
            "]},\n\"distributedInfo\":{\"backend\":\"rondo\",\"rank\":%d,\"world_size\":%d},\n",
            rank->number, rank->size);
    fprintf(file, "\"baseTimeNanoseconds\":%" PRId64 ",\"displayTimeUnit\":\"ns\",\n", base);
    fprintf(file,
            "\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"tid\":0,"
            "\"args\":{\"name\":\"rank %d\"}}",
            rank->number, rank->number);
}

/* Passing the limit on a file's size would raise SIGXFSZ. */
static bool has_room(FILE *file, size_t most_bytes, size_t bytes) {
    if (most_bytes != SIZE_MAX && (size_t)ftell(file) + bytes > most_bytes) {
        errno = EFBIG;
        return false;
    }
    return !ferror_unlocked(file);
}

static bool print_all(struct printer *printer, size_t most_bytes, int owner,
                      struct summary *summary, bool is_complete) {
    const struct ring *ring = printer->ring;
    const size_t comm_bytes = (size_t)ring->catalog.comm_count * MOST_COMM_BYTES;
    if (!has_room(printer->file, most_bytes, MOST_EVENT_BYTES + comm_bytes)) {
        return false;
    }
    summarize(ring, owner, summary);
    print_header(printer, owner, summary, is_complete);
    struct cursor cursor = first_of(ring);
    struct event *event = &cursor.event;
    while (next_event(&cursor)) {
        if (!belongs_to(ring, owner, summary, event)) {
            continue;
        }
        const bool is_unfinished = event->end == 0;
        event->end = end_of(summary, event);
        if (!has_room(printer->file, most_bytes, MOST_EVENT_BYTES) ||
            !print_event(printer, event, cursor.text, is_unfinished)) {
            return false;
        }
    }
    fputs("\n]}\n", printer->file);
    return !ferror(printer->file);
}

bool chrome_print(FILE *file, size_t most_bytes, const struct ring *ring, int owner,
                  bool is_complete) {
    struct printer printer = {
        .file = file, .ring = ring, .rank = ring->catalog.ranks[owner].number};
    struct summary *summary = calloc(1, sizeof *summary);
    __fsetlocking(file, FSETLOCKING_BYCALLER);
    const bool is_printed = summary && print_all(&printer, most_bytes, owner, summary, is_complete);
    size_t cursor = 0;
    for (void *row; (row = hash_table_next(&printer.rows, &cursor));) {
        free(row);
    }
    hash_table_free(&printer.rows);
    free(summary);
    return is_printed;
}

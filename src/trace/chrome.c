/* Decides which events are a rank's, and prints the file around them. */
#include "trace/chrome.h"

#include "util/clock.h"
#include "util/text.h"
#include "util/types.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio_ext.h>
#include <stdlib.h>

/* PyTorch's profiler floors its base to the same period, so the two traces can be overlaid. */
#define BASE_PERIOD (7889238 * SECOND)
/* Sums of a few such times cannot overflow. */
#define LATEST_TIME (INT64_C(1) << 61)

enum {
    FORMAT_VERSION = 1,
    MOST_EVENT_BYTES = 16 * 1024,
    MOST_COMM_BYTES = 1024
};

/* What a first pass over the events finds. */
struct survey {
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

static bool is_operation(const struct event *event) {
    return event->type >= EVENT_OPERATION && event->type <= EVENT_GPU_OPERATION;
}

static bool has_comm(const struct event *event) {
    return is_operation(event) || event_is_net(event) || event->type == EVENT_GPU_RANGE ||
           event->type == EVENT_ERROR;
}

static bool is_sound(const struct ring_catalog *catalog, const struct event *event) {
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

static void rewind_cursor(struct cursor *cursor, const struct ring *ring) {
    cursor->ring = ring;
    cursor->left = min_size(ring->head, ring->capacity);
}

static bool next_event(struct cursor *cursor) {
    const struct ring *ring = cursor->ring;
    while (cursor->left > 0) {
        const uint64_t position = ring->head - --cursor->left;
        if (ring_read(ring, ring->capacity, position, &cursor->event, cursor->text) &&
            is_sound(&ring->catalog, &cursor->event)) {
            return true;
        }
    }
    return false;
}

static void take_survey(const struct ring *ring, int owner, struct survey *survey) {
    struct cursor cursor;
    const struct event *event = &cursor.event;
    survey->end = is_time(ring->catalog.alive_at) ? ring->catalog.alive_at : 0;
    for (rewind_cursor(&cursor, ring); next_event(&cursor);) {
        survey->event_count++;
        survey->end = max_time(survey->end, max_time(event->start, event->end));
        if (event->type == EVENT_ERROR) {
            survey->failed_at[event->comm] = event->start;
        } else if (is_operation(event)) {
            survey->serves_any_rank[event->thread - 1] = true;
            survey->serves_this_rank[event->thread - 1] |=
                ring->catalog.comms[event->comm].owner == owner;
        }
    }
}

/* Steps and ranges go with the ranks whose calls their thread makes, or else with all. */
static bool belongs_to(const struct ring *ring, int owner, const struct survey *survey,
                       const struct event *event) {
    if (has_comm(event)) {
        return ring->catalog.comms[event->comm].owner == owner;
    }
    return survey->serves_this_rank[event->thread - 1] ||
           !survey->serves_any_rank[event->thread - 1];
}

static int64_t end_of(const struct survey *survey, const struct event *event) {
    const int64_t failed_at = has_comm(event) ? survey->failed_at[event->comm] : 0;
    const int64_t cut_off_at = failed_at != 0 ? failed_at : survey->end;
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

static void print_header(struct printer *printer, int owner, const struct survey *survey,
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
            catalog->pid, rank->job, recorded - min_size(recorded, survey->event_count),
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

static bool print_all(struct printer *printer, size_t most_bytes, int owner, struct survey *survey,
                      bool is_complete) {
    const struct ring *ring = printer->ring;
    const size_t comm_bytes = (size_t)ring->catalog.comm_count * MOST_COMM_BYTES;
    if (!has_room(printer->file, most_bytes, MOST_EVENT_BYTES + comm_bytes)) {
        return false;
    }
    take_survey(ring, owner, survey);
    print_header(printer, owner, survey, is_complete);
    struct cursor cursor;
    struct event *event = &cursor.event;
    for (rewind_cursor(&cursor, ring); next_event(&cursor);) {
        if (!belongs_to(ring, owner, survey, event)) {
            continue;
        }
        const bool is_unfinished = event->end == 0;
        event->end = end_of(survey, event);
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
    struct survey *survey = calloc(1, sizeof *survey);
    __fsetlocking(file, FSETLOCKING_BYCALLER);
    const bool is_printed = survey && print_all(&printer, most_bytes, owner, survey, is_complete);
    size_t cursor = 0;
    for (void *row; (row = hash_table_next(&printer.rows, &cursor));) {
        free(row);
    }
    hash_table_free(&printer.rows);
    free(survey);
    return is_printed;
}

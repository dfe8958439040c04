#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/hangs/dump.h"
#include "util/util.h"

#include <inttypes.h>

enum {
    /* So many objects with no event among them are some other data. */
    MOST_OBJECTS_BEFORE_EVENT = 1000
};

/* Paddle shares categories with Kineto, and must be asked first. */
static const struct format *const formats[] = {&paddle_format, &kineto_format, &xla_format,
                                               &rondo_format, &proxy_format};

struct reader {
    struct reading reading;
    struct record record;
    void *states[COUNT_OF(formats)];
    int64_t taken[COUNT_OF(formats)];
    int64_t spans_taken[COUNT_OF(formats)];
    int64_t unknown_spans; /* spans that no format took */
    const char *unknown_cat;
    int64_t unusable_events; /* events that may be work, but are no whole spans */
    int64_t objects;
    bool has_events;
};

static void offer(struct reader *reader, struct event *event) {
    struct trace *trace = reader->reading.trace;
    const bool is_span = event->ph == 'X' || event->ph == 'b' || event->ph == 'e';
    if (event->ph != 'M' && !event_read_times(event)) {
        reader->reading.bad_times += is_span;
        return;
    }
    if (event->time.end != 0) {
        trace->first_time = min_time(trace->first_time, event->time.start);
        trace->last_time = max_time(trace->last_time, event->time.end);
    }
    for (size_t i = 0; i < COUNT_OF(formats) && (is_span || event->ph == 'M'); i++) {
        if (formats[i]->take(reader->states[i], &reader->reading, event)) {
            reader->taken[i]++;
            reader->spans_taken[i] += event->ph == 'X';
            return;
        }
    }
    if (event->ph == 'X' && matches_pattern(reader->reading.patterns, event->name)) {
        /* PyTorch adds categories for new devices, and the user has said what this span is. */
        event->cat = "cpu_op";
        offer(reader, event);
    } else if (event->ph == 'X' && reader->unknown_spans++ == 0) {
        reader->unknown_cat = reading_keep(&reader->reading, event->cat);
    }
}

static enum token read_event(struct scanner *scanner, void *context) {
    struct reader *reader = context;
    struct record *record = &reader->record;
    record_clear(record);
    const enum token token = record_read(record, SCOPE_EVENT, scanner);
    reader->has_events |= record_has(record, FIELD_PH);
    if (!reader->has_events && ++reader->objects > MOST_OBJECTS_BEFORE_EVENT) {
        return document_reject(&reader->reading.document, scanner, "its objects are not events");
    }
    struct event event = event_of(record);
    if (token != TOKEN_CLOSE) {
        return token;
    }
    if (event.ph) {
        offer(reader, &event);
    }
    reader->unusable_events += event.ph ? event.ph == 'B' : *event.name != '\0';
    return token;
}

/* An index into the formats, or UNKNOWN. The header speaks only for a trace with no work. */
static int choose_format(const struct reader *reader) {
    const struct document *document = &reader->reading.document;
    const struct format *declared = record_has(&document->own, HEADER_VERSION) ? &rondo_format
                                    : record_has(&document->distributed, HEADER_RANK) ||
                                            record_is(&document->header, HEADER_SCHEMA, "1")
                                        ? &kineto_format
                                        : NULL;
    int chosen = UNKNOWN;
    int64_t most = 0;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        const int64_t votes = 2 * reader->taken[i] + (formats[i] == declared);
        if (votes > most) {
            most = votes;
            chosen = (int)i;
        }
    }
    return chosen;
}

static void warn_of_losses(const struct reading *reading, size_t first_rank, uint64_t end_offset) {
    const struct document *document = &reading->document;
    struct messages *warnings = &reading->trace->warnings;
    if (document->is_cut) {
        add_message(warnings, "it is cut off at offset %" PRIu64, end_offset);
    }
    if (document->damaged_events > 0) {
        add_message(warnings, "damaged events dropped: %" PRIu64 ", the first at offset %" PRIu64,
                    document->damaged_events, document->first_damage_offset);
    }
    warn_of(reading, "events dropped for lost, negative or impossible times", reading->bad_times);
    int64_t outside = 0;
    for (size_t i = first_rank; i < reading->ranks->count; i++) {
        outside += reading->ranks->items[i].outside_steps;
    }
    warn_of(reading, "kernels or operations left out, as no step launched them", outside);
}

static void finish_trace(struct reader *reader, struct scanner *scanner) {
    struct reading *reading = &reader->reading;
    struct trace *trace = reading->trace;
    const size_t first_rank = reading->ranks->count;
    const int chosen = choose_format(reader);
    if (chosen != UNKNOWN) {
        trace->format = formats[chosen];
        trace->format->finish(reader->states[chosen], reading);
    }
    if (reading->ranks->count == first_rank) {
        document_reject(&reading->document, scanner,
                        "it holds no work recorded by Rondo, PyTorch, Paddle, XLA or NCCL");
    }
    const int64_t base_time = record_count(&reading->document.header, HEADER_BASE_TIME);
    trace->base_time = base_time > 0 && is_time_in_range(base_time) ? base_time : 0;
    if (reader->unknown_spans > 0) {
        add_message(&trace->warnings,
                    "spans of unknown categories, such as '%.80s', left out: %" PRId64,
                    reader->unknown_cat, reader->unknown_spans);
    }
    for (int i = 0; i < (int)COUNT_OF(formats); i++) {
        reader->unusable_events += i != chosen ? reader->spans_taken[i] : 0;
    }
    warn_of(reading,
            "events left out, as they have no phase, are B and E pairs, or are of another format",
            reader->unusable_events);
    warn_of_losses(reading, first_rank, scanner_offset(scanner));
}

static void trace_free(struct trace *trace) {
    names_free(&trace->names);
    messages_free(&trace->warnings);
    free(trace);
}

/* Returns whether the scanner's error, if any, says only that this is no trace. */
static bool read_trace(struct input *input, const struct patterns *patterns,
                       struct scanner *scanner, enum token token) {
    struct trace *trace = NEW(struct trace);
    *trace = (struct trace){.path = input->path, .first_time = INT64_MAX};
    struct reader reader = {.reading = {.patterns = patterns,
                                        .document = {.read_event = read_event, .context = &reader},
                                        .trace = trace,
                                        .ranks = &input->ranks}};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        reader.states[i] = allocated(calloc(1, formats[i]->state_bytes));
    }
    document_read(&reader.reading.document, scanner, token);
    if (scanner->error.length == 0) {
        finish_trace(&reader, scanner);
    }
    if (scanner->error.length == 0) {
        ARRAY_ADD(&input->traces, trace);
    } else {
        trace_free(trace);
    }
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        formats[i]->release(reader.states[i]);
        free(reader.states[i]);
    }
    ARRAY_FREE(&reader.record.texts);
    document_free(&reader.reading.document);
    return reader.reading.document.is_foreign;
}

static void read_traces(struct input *input, const struct patterns *patterns,
                        struct scanner *scanner, enum token token) {
    bool is_foreign = false;
    do {
        is_foreign = read_trace(input, patterns, scanner, token);
    } while ((token = scan_outermost(scanner)) != TOKEN_END);

    if (is_foreign && input->traces.count > 0) {
        add_message(&input->warnings, "the rest was left out: %s", scanner->error.string);
    } else if (is_foreign && !input->is_named) {
        add_message(&input->warnings, "skipped: %s", scanner->error.string);
    } else if (scanner->error.length > 0) {
        add_message(&input->errors, "%s", scanner->error.string);
    }
}

void input_read(struct input *input, const struct request *request) {
    struct scanner scanner;
    scanner_open(&scanner, input->path);
    const enum token token = scan_outermost(&scanner);
    if (is_dump(&scanner, token)) {
        dump_read(input, &scanner, token);
    } else {
        read_traces(input, &request->patterns, &scanner, token);
    }
    if (scanner.source->is_gzip_cut) {
        const bool was_read = input->traces.count > 0 || input->dump;
        add_message(was_read || !input->is_named ? &input->warnings : &input->errors,
                    "the gzip data is cut off: the file is not whole");
    }
    scanner_close(&scanner);
    FOR_EACH(rank, &input->ranks) {
        rank_add_figures(rank, &request->steps);
        if (!request->keeps_spans) {
            ARRAY_FREE(&rank->spans);
        }
    }
}

void input_free(struct input *input) {
    FOR_EACH(rank, &input->ranks) {
        rank_free(rank);
    }
    FOR_EACH(trace, &input->traces) {
        trace_free(*trace);
    }
    ARRAY_FREE(&input->ranks);
    ARRAY_FREE(&input->traces);
    messages_free(&input->warnings);
    messages_free(&input->errors);
    dump_free(input->dump);
    free(input->path);
}

/* Copies every event into one valid Chrome trace, with times aligned and ids kept apart. */
#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/report/report.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdio_ext.h>

struct merger {
    FILE *file;
    const struct trace *trace;
    bool has_events;

    /* An event's text is held back until it is known to be whole. */
    FILE *draft;
    char *draft_text;
    size_t draft_bytes;
    struct record record;
    ARRAY(char) scalar;

    struct names pids; /* of this trace */
    ARRAY(char *) process_names;
    struct names ids;
    size_t first_pid;
    size_t first_id;
};

static const char *skip_digits(const char *at) {
    return at + strspn(at, "0123456789");
}

static bool is_json_word(const char *word) {
    if (strcmp(word, "true") == 0 || strcmp(word, "false") == 0 || strcmp(word, "null") == 0) {
        return true;
    }
    const char *digits = word + (*word == '-');
    const char *at = *digits == '0' ? digits + 1 : skip_digits(digits);
    if (at > digits && *at == '.') {
        digits = at + 1;
        at = skip_digits(digits);
    }
    if (at > digits && (*at == 'e' || *at == 'E')) {
        digits = at + (at[1] == '-' || at[1] == '+' ? 2 : 1);
        at = skip_digits(digits);
    }
    return at > digits && !*at;
}

static void copy_scalar(struct merger *merger, const struct scanner *scanner, enum token token) {
    ARRAY_RESERVE(&merger->scalar, scanner->length + 1);
    char *text = memcpy(merger->scalar.items, scanner->text, scanner->length);
    text[scanner->length] = 0;
    if (token == TOKEN_WORD && is_json_word(text)) {
        fputs(text, merger->draft);
    } else {
        print_json_string(merger->draft, text);
    }
}

static enum token copy_value(struct merger *merger, struct scanner *scanner, enum token token) {
    if (!is_value(token)) {
        return token;
    }
    if (is_scalar(token)) {
        copy_scalar(merger, scanner, token);
        return TOKEN_CLOSE;
    }
    const bool is_object = token == TOKEN_OBJECT;
    fputc(is_object ? '{' : '[', merger->draft);
    for (const char *separator = "";; separator = ",") {
        token = is_object ? scan_key(scanner) : scan_element(scanner);
        if (!is_value(token)) {
            fputc(is_object ? '}' : ']', merger->draft);
            return token;
        }
        fputs(separator, merger->draft);
        if (is_object) {
            const enum field field = record_find_field(scanner, SCOPE_ARGS);
            copy_scalar(merger, scanner, token);
            fputc(':', merger->draft);
            token = scan_value(scanner);
            if (field == FIELD_GIVEN_NAME && is_scalar(token)) {
                record_read_value(&merger->record, field, scanner, token);
            }
        }
        token = copy_value(merger, scanner, token);
        if (token != TOKEN_CLOSE) {
            return token;
        }
    }
}

/* Drafts the members that stay as they are, each followed by a comma. */
static enum token draft_event(struct merger *merger, struct scanner *scanner) {
    enum token token;
    while ((token = scan_key(scanner)) == TOKEN_STRING) {
        const enum field field = record_find_field(scanner, SCOPE_EVENT);
        if (field == FIELD_TS || field == FIELD_PID || field == FIELD_ID ||
            field == FIELD_BIND_ID) {
            token = record_read_value(&merger->record, field, scanner, scan_value(scanner));
        } else {
            copy_scalar(merger, scanner, token);
            fputc(':', merger->draft);
            token = scan_value(scanner);
            if (is_scalar(token)) {
                record_read_value(&merger->record, field, scanner, token);
            }
            token = copy_value(merger, scanner, token);
            fputc(',', merger->draft);
        }
        if (token != TOKEN_CLOSE) {
            break;
        }
    }
    return token;
}

static void open_event(struct merger *merger) {
    fputs(merger->has_events ? ",\n{" : "\n{", merger->file);
    merger->has_events = true;
}

static void put_id(struct merger *merger, enum field field, const char *key) {
    if (record_has(&merger->record, field)) {
        const size_t id = names_add(&merger->ids, record_text(&merger->record, field));
        fprintf(merger->file, "\"%s\":%zu,", key, merger->first_id + id);
    }
}

static void write_event(struct merger *merger, size_t process, int64_t time) {
    open_event(merger);
    fflush(merger->draft);
    fwrite(merger->draft_text, 1, merger->draft_bytes, merger->file);
    put_id(merger, FIELD_ID, "id");
    put_id(merger, FIELD_BIND_ID, "bind_id");
    fprintf(merger->file, "\"pid\":%zu,\"ts\":%" PRId64 ".%03d}", merger->first_pid + process,
            time / 1000, (int)(time % 1000));
}

static enum token copy_event(struct scanner *scanner, void *context) {
    struct merger *merger = context;
    record_clear(&merger->record);
    rewind(merger->draft);
    const enum token token = draft_event(merger, scanner);
    struct event event = event_of(&merger->record);
    if (token != TOKEN_CLOSE || !event.ph || (event.ph != 'M' && !event_read_times(&event))) {
        return token;
    }
    const size_t process = names_add(&merger->pids, record_text(event.record, FIELD_PID));
    if (process == merger->process_names.count) {
        ARRAY_ADD(&merger->process_names, allocated(strdup(record_text(event.record, FIELD_PID))));
    }
    /* Only a lost time falls before the timeline's start. */
    const int64_t time = event.ph == 'M' ? 0 : add_times(event.time.start, merger->trace->offset);
    if (event.ph == 'M' && strcmp(event.name, "process_name") == 0) {
        free(merger->process_names.items[process]);
        merger->process_names.items[process] =
            allocated(strdup(record_text(event.record, FIELD_GIVEN_NAME)));
    } else if (time >= 0 && !(event.ph == 'M' && strcmp(event.name, "process_sort_index") == 0)) {
        write_event(merger, process, time);
    }
    return token;
}

/* Names each process after the trace's ranks, and sorts the processes by rank. */
static void name_processes(struct merger *merger, const struct ranks *ranks) {
    int first = INT32_MAX;
    int last = 0;
    FOR_EACH(rank, ranks) {
        if (rank->trace == merger->trace || rank->trace == merger->trace->leader) {
            first = rank->number < first ? rank->number : first;
            last = rank->number;
        }
    }
    struct messages titles = {0};
    FOR_EACH(name, &merger->process_names) {
        const size_t pid = merger->first_pid + titles.count;
        if (first > last || merger->trace->format == &rondo_format) {
            add_message(&titles, "%s", *name);
        } else if (first != last) {
            add_message(&titles, "ranks %d-%d: %s", first, last, *name);
        } else {
            add_message(&titles, "rank %d: %s", first, *name);
        }
        open_event(merger);
        fprintf(merger->file,
                "\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%zu,\"args\":{\"name\":", pid);
        print_json_string(merger->file, titles.items[titles.count - 1]);
        fprintf(merger->file,
                "}},\n{\"ph\":\"M\",\"name\":\"process_sort_index\",\"pid\":%zu,"
                "\"args\":{\"sort_index\":%d}}",
                pid, first);
        free(*name);
    }
    messages_free(&titles);
    merger->process_names.count = 0;
}

static void copy_input(struct merger *merger, struct analysis *analysis,
                       const struct input *input) {
    if (!S_ISREG(input->file.st_mode)) {
        add_message(&analysis->errors, "%s: --merge reads it twice, so it must be a file",
                    input->path);
        return;
    }
    struct scanner scanner;
    scanner_open(&scanner, input->path);
    FOR_EACH(trace, &input->traces) {
        merger->trace = *trace;
        struct document document = {.read_event = copy_event, .context = merger};
        document_read(&document, &scanner, scan_outermost(&scanner));
        document_free(&document);
        name_processes(merger, &analysis->ranks);
        merger->first_pid += merger->pids.texts.count;
        merger->first_id += merger->ids.texts.count;
        names_free(&merger->pids);
        names_free(&merger->ids);
    }
    if (scanner.error.length > 0) {
        add_message(&analysis->errors, "%s: %s", input->path, scanner.error.string);
    }
    scanner_close(&scanner);
}

void write_merged(FILE *file, struct analysis *analysis) {
    struct merger merger = {.file = file, .first_pid = 1, .first_id = 1};
    merger.draft = allocated(open_memstream(&merger.draft_text, &merger.draft_bytes));
    __fsetlocking(merger.draft, FSETLOCKING_BYCALLER);
    fputs("{\"rondoMerged\":1,\"displayTimeUnit\":\"ns\",\"traceEvents\":[", file);
    progress_bar_start("Merging", analysis->input_bytes);
    FOR_EACH(input, &analysis->inputs) {
        if (input->traces.count > 0 && !ferror(file)) {
            copy_input(&merger, analysis, input);
        }
    }
    progress_bar_stop();
    fputs("\n]}\n", file);
    fclose(merger.draft);
    free(merger.draft_text);
    ARRAY_FREE(&merger.record.texts);
    ARRAY_FREE(&merger.scalar);
    ARRAY_FREE(&merger.process_names);
}

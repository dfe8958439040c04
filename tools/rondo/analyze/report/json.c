#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/hangs/hangs.h"
#include "rondo/analyze/report/report.h"
#include "util/text.h"

#include <inttypes.h>

enum {
    REPORT_VERSION = 1
};

static void open_item(FILE *file, bool is_first, const char *indent) {
    fprintf(file, "%s\n%s", is_first ? "" : ",", indent);
}

static void put_integer(FILE *file, const char *key, int64_t value) {
    fprintf(file, ", \"%s\": %" PRId64, key, value);
}

static void put_number_or_null(FILE *file, const char *key, int digits, double value,
                               bool is_known) {
    if (is_known) {
        fprintf(file, ", \"%s\": %.*g", key, digits, value);
    } else {
        fprintf(file, ", \"%s\": null", key);
    }
}

static void write_figures(FILE *file, const char *label, const struct figures *figures) {
    fputs("{\"step\": ", file);
    print_json_string(file, label);
#define PUT_FIGURE(member, key) put_integer(file, key, figures->member);
    FOR_EACH_FIGURE(PUT_FIGURE)
    fputc('}', file);
}

static void write_rank(FILE *file, const struct analysis *analysis, const struct rank *rank) {
    fprintf(file, "{\"rank\": %d, \"source\": ", rank->number);
    print_json_string(file, rank->trace->path);
    fprintf(file, ", \"format\": \"%s\",\n   \"steps\": [", rank->trace->format->name);
    FOR_EACH(step, &rank->steps) {
        open_item(file, step == rank->steps.items, "    ");
        write_figures(file, step->label, &step->figures);
    }
    fputs("],\n   \"all\": ", file);
    write_figures(file, "all", &rank->all);
    fputs(",\n   \"phases\": [", file);
    FOR_EACH(phase, &rank->phases) {
        open_item(file, phase == rank->phases.items, "    {\"name\": ");
        print_json_string(file, phase->name);
        put_integer(file, "spans", phase->count);
        put_integer(file, "busy_ns", phase->busy);
        put_integer(file, "total_ns", phase->total);
        fputc('}', file);
    }
    fprintf(file, "],\n   \"matched_calls\": %" PRId64, rank->matched_calls);
    put_integer(file, "last_arrivals", rank->last_arrivals);
    put_integer(file, "transfer_ns", rank->transferring);
    put_integer(file, "wait_ns", rank->waiting);
    put_integer(file, "delay_ns", rank->delay);
    fputs(",\n   \"waits_for\": [", file);
    FOR_EACH(wait, &rank->waits) {
        open_item(file, wait == rank->waits.items, "    ");
        fprintf(file, "{\"rank\": %d, \"wait_ns\": %" PRId64 "}",
                analysis->ranks.items[wait->culprit].number, wait->time);
    }
    fputs("]}", file);
}

static void write_bandwidth(FILE *file, const struct bandwidth *row) {
    const int exact = 17;
    const int enough = 6;
    fprintf(file, "{\"kind\": \"%s\"", kind_name(row->kind));
    put_number_or_null(file, "bytes", exact, (double)row->bytes, row->bytes != UNKNOWN);
    put_number_or_null(file, "group_size", exact, row->group_size, row->group_size != UNKNOWN);
    put_integer(file, "calls", row->calls);
    put_integer(file, "time_ns", row->time);
    put_integer(file, "transfer_ns", row->transfer_time);
    put_number_or_null(file, "algbw_gb_per_s", enough, row->algorithm, row->algorithm > 0);
    put_number_or_null(file, "busbw_gb_per_s", enough, row->bus, row->bus > 0);
    fputc('}', file);
}

static void write_messages(FILE *file, const char *key, const struct messages *messages) {
    fprintf(file, ",\n \"%s\": [", key);
    FOR_EACH(text, messages) {
        open_item(file, text == messages->items, "  ");
        print_json_string(file, *text);
    }
    fputc(']', file);
}

void write_json(FILE *file, struct analysis *analysis) {
    fprintf(file, "{\"version\": %d,\n \"ranks\": [", REPORT_VERSION);
    FOR_EACH(rank, &analysis->ranks) {
        open_item(file, rank == analysis->ranks.items, "  ");
        write_rank(file, analysis, rank);
    }
    fputs("],\n \"collectives\": [", file);
    FOR_EACH(row, &analysis->bandwidths) {
        open_item(file, row == analysis->bandwidths.items, "  ");
        write_bandwidth(file, row);
    }
    fputs("],\n \"stragglers\": [", file);
    FOR_EACH(straggler, &analysis->stragglers) {
        open_item(file, straggler == analysis->stragglers.items, "  ");
        fprintf(file, "{\"rank\": %d", (*straggler)->number);
        put_integer(file, "delay_ns", (*straggler)->delay);
        put_integer(file, "caused_wait_ns", (*straggler)->caused_waiting);
        fputc('}', file);
    }
    fputc(']', file);
    fputs(",\n \"hangs\": ", file);
    write_hangs(file, &analysis->hangs);
    write_messages(file, "findings", &analysis->findings);
    write_messages(file, "warnings", &analysis->warnings);
    fputs("}\n", file);
}

#include "rondo/bench/report.h"

#include "util/text.h"
#include "util/util.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

enum {
    JSON_VERSION = 1
};

__attribute__((format(printf, 2, 3))) static void put(FILE *file, const char *format, ...) {
    if (file) {
        va_list arguments;
        va_start(arguments, format);
        vfprintf(file, format, arguments);
        va_end(arguments);
    }
}

static void end_line(FILE *table) {
    if (table && (fputc('\n', table) == EOF || fflush(table) != 0)) {
        fatal("cannot write the table: %s", strerror(errno));
    }
}

static const char *library_label(int library) {
    return library == 0 ? "library" : "peer";
}

void report_begin(struct report *report, struct library *const *libraries, int library_count) {
    const struct worker *worker = libraries[0]->worker;
    const struct options *options = worker->options;
    const char *subject = options->setup ? "setup" : collective_name(options->kind);
    *report = (struct report){.options = options, .library_count = library_count};
    if (worker->index == 0 && options->json) {
        report->json = strcmp(options->json, "-") == 0 ? stdout : fopen(options->json, "we");
        if (!report->json) {
            fatal("cannot write %s: %s", options->json, strerror(errno));
        }
    }
    report->table = worker->index == 0 && report->json != stdout ? stdout : NULL;

    put(report->table, "# %s on %s, %d ranks (processes %d, threads in each %d, ranks in each %d)",
        subject, worker->device->name, options_rank_count(options), options->processes,
        options->threads, options->ranks_per_thread);
    put(report->json,
        "{\"version\": %d, \"benchmark\": \"%s\", \"device\": \"%s\", \"ranks\": %d, "
        "\"processes\": %d, \"threads\": %d,\n \"calls_per_group\": %d, \"graph_replays\": %d, "
        "\"registration\": %d, \"checks\": %d, \"cpus\": [",
        JSON_VERSION, subject, worker->device->name, options_rank_count(options),
        options->processes, options->threads, options->calls_per_group, options->graph_replays,
        options->registration, options->checks);
    for (int i = 0; i < options->cpu_count; i++) {
        put(report->table, "%s%d", i ? "," : ", on CPUs ", options->cpus[i]);
        put(report->json, "%s%d", i ? ", " : "", options->cpus[i]);
    }
    put(report->json, "]");
    for (int i = 0; i < library_count; i++) {
        put(report->table, "\n# %s: %s", library_label(i), libraries[i]->name);
        put(report->json, ",\n \"%s\": ", library_label(i));
        if (report->json) {
            print_json_string(report->json, libraries[i]->name);
        }
    }
    put(report->json, ",\n \"results\": [");
    put(report->table, "\n#");
    end_line(report->table);
}

void report_end(struct report *report) {
    put(report->json, "\n ],\n \"wrong\": %zu}\n", report->wrong);
    if (report->json && (report->json == stdout ? fflush(stdout) : fclose(report->json)) != 0) {
        fatal("cannot write %s: %s", report->options->json, strerror(errno));
    }
}

static void begin_json_result(struct report *report, int library, size_t wrong) {
    put(report->json, "%s\n  {\"contender\": \"%s\", \"wrong\": %zu, ",
        report->json_results++ ? "," : "", library_label(library), wrong);
    report->wrong += wrong;
}

void report_headings(const struct report *report) {
    FILE *table = report->table;
    const bool has_peer = report->library_count > 1;
    put(table, "#%49s%24s%34s", "", "out-of-place", "in-place");
    if (has_peer) {
        put(table, "%34s%26s", "peer out-of-place", "peer in-place");
    }
    put(table, "\n#%11s %11s %11s %10s %4s", "size", "count", "type", "redop", "root");
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++) {
        put(table, " %10s %7s %7s %6s", "time", "algbw", "busbw", "#wrong");
    }
    for (int placement = 0; has_peer && placement < PLACEMENT_COUNT; placement++) {
        put(table, " %10s %6s %7s", "time", "#wrong", "speedup");
    }
    put(table, "\n#%11s %11s %27s", "(B)", "(elements)", "");
    put(table, " %10s %7s %7s %17s %7s %7s", "(us)", "(GB/s)", "(GB/s)", "(us)", "(GB/s)",
        "(GB/s)");
    if (has_peer) {
        put(table, " %17s %25s", "(us)", "(us)");
    }
    end_line(table);
}

/* In GB/s. */
static double algorithm_bandwidth(const struct row *row, const struct result *result) {
    return (double)workload_bytes(&row->workload) / result->microseconds / 1e3;
}

static double bus_bandwidth(const struct row *row, const struct result *result) {
    return algorithm_bandwidth(row, result) *
           kind_bus_factor(row->workload.kind, row->workload.rank_count);
}

static void put_time(const struct report *report, const struct result *result) {
    const int decimals = result->microseconds < 100 ? 3 : 1;
    put(report->table, " %10.*f", decimals, result->microseconds);
}

static void put_wrong(const struct report *report, const struct result *result) {
    if (report->options->checks) {
        put(report->table, " %6zu", result->wrong);
    } else {
        put(report->table, " %6s", "N/A");
    }
}

static void put_own_cells(struct report *report, const struct row *row, int placement) {
    const struct result *result = &row->results[0][placement];
    if (!result->is_measured) {
        put(report->table, " %10s %7s %7s %6s", "N/A", "N/A", "N/A", "N/A");
        return;
    }
    put_time(report, result);
    put(report->table, " %7.2f %7.2f", algorithm_bandwidth(row, result),
        bus_bandwidth(row, result));
    put_wrong(report, result);
    report->timed_results++;
    report->bus_bandwidth_sum += bus_bandwidth(row, result);
}

static void put_peer_cells(struct report *report, const struct row *row, int placement) {
    const struct result *result = &row->results[1][placement];
    if (!result->is_measured) {
        put(report->table, " %10s %6s %7s", "N/A", "N/A", "N/A");
        return;
    }
    const double speedup = result->microseconds / row->results[0][placement].microseconds;
    put_time(report, result);
    put_wrong(report, result);
    put(report->table, " %7.2f", speedup);
    report->log_speedup_sum += log(speedup);
}

static void put_json_result(struct report *report, const struct row *row, int library,
                            int placement) {
    const struct workload *workload = &row->workload;
    const struct result *result = &row->results[library][placement];
    if (!result->is_measured) {
        return;
    }
    begin_json_result(report, library, result->wrong);
    put(report->json,
        "\"bytes\": %zu, \"count\": %zu, \"type\": \"%s\", \"op\": \"%s\", \"root\": %d, "
        "\"in_place\": %s, \"iterations\": %d, \"time_us\": %.4f, \"algbw\": %.6g, \"busbw\": "
        "%.6g}",
        workload_bytes(workload), workload->count, type_table[workload->type].name,
        op_names[workload->op], workload->root, placement == IN_PLACE ? "true" : "false",
        row->iterations, result->microseconds, algorithm_bandwidth(row, result),
        bus_bandwidth(row, result));
}

void report_row(struct report *report, const struct row *row) {
    const struct workload *workload = &row->workload;
    put(report->table, "%12zu %11zu %11s %10s %4d", workload_bytes(workload), workload->count,
        type_table[workload->type].name, workload->op == OP_COPY ? "none" : op_names[workload->op],
        workload->root);
    for (int library = 0; library < report->library_count; library++) {
        for (int placement = 0; placement < PLACEMENT_COUNT; placement++) {
            if (library == 0) {
                put_own_cells(report, row, placement);
            } else {
                put_peer_cells(report, row, placement);
            }
            put_json_result(report, row, library, placement);
        }
    }
    end_line(report->table);
}

void report_totals(const struct report *report) {
    if (report->options->checks) {
        put(report->table, "# Out of bounds values : %zu %s\n", report->wrong,
            report->wrong ? "FAILED" : "OK");
    }
    put(report->table, "# Avg bus bandwidth    : %.4g",
        report->bus_bandwidth_sum / report->timed_results);
    if (report->library_count > 1) {
        put(report->table, "\n# Speedup over the peer, geometric mean : %.2f",
            exp(report->log_speedup_sum / report->timed_results));
    }
    end_line(report->table);
}

void report_setup_headings(const struct report *report) {
    put(report->table, "#%8s %23s %43s\n", "", "time to make (ms)", "memory a rank (MiB)");
    put(report->table, "#%8s %11s %11s %10s %10s %10s %10s %7s", "", "first", "median", "PSS",
        "RSS", "device", "further", "#wrong");
    end_line(report->table);
}

void report_setup_row(struct report *report, const struct setup_row *row) {
    put(report->table, "%9s %11.2f %11.2f %10.2f %10.2f %10.2f %10.2f %7zu",
        library_label(row->library), row->first_milliseconds, row->median_milliseconds,
        row->memory.proportional / (double)MIB, row->memory.resident / (double)MIB,
        row->memory.device / (double)MIB, row->further_device_bytes / (double)MIB, row->wrong);
    end_line(report->table);
    begin_json_result(report, row->library, row->wrong);
    put(report->json,
        "\"first_ms\": %.3f, \"median_ms\": %.3f, \"pss_bytes\": %.0f, \"rss_bytes\": %.0f, "
        "\"device_bytes\": %.0f, \"further_device_bytes\": %.0f}",
        row->first_milliseconds, row->median_milliseconds, row->memory.proportional,
        row->memory.resident, row->memory.device, row->further_device_bytes);
}

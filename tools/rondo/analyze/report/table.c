/* The tables for people, and the CSV for spreadsheets. */
#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/report/report.h"
#include "util/text.h"

#include <inttypes.h>

enum {
    MOST_BANDWIDTH_ROWS = 20
};

static double milliseconds(int64_t time) {
    return (double)time / MILLISECOND;
}

static void write_name(FILE *file, const char *name, int width) {
    print_for_terminal(file, name);
    const int length = (int)strlen(name);
    fprintf(file, "%*s", length < width ? width - length : 0, "");
}

static void write_figures(FILE *file, const char *label, const struct figures *figures) {
    fputs("  ", file);
    write_name(file, label, 6);
    fprintf(file, " %11.3f %14.3f %12.3f %11.3f %11.3f %7.1f%% %10" PRId64 " %10" PRId64 "\n",
            milliseconds(figures->step), milliseconds(figures->communication),
            milliseconds(figures->computation), milliseconds(figures->overlap),
            milliseconds(figures->others),
            percent((double)(figures->communication - figures->overlap), (double)figures->step),
            figures->host_calls, figures->device_calls);
}

static void write_rank(FILE *file, const struct rank *rank) {
    fprintf(file, "Rank %d: ", rank->number);
    print_for_terminal(file, rank->trace->path);
    fprintf(file, " (%s; times in ms)\n", rank->trace->format->name);
    fprintf(file, "  %-6s %11s %14s %12s %11s %11s %8s %10s %10s\n", "step", "length",
            "communication", "computation", "overlap", "others", "exposed", "CPU calls",
            "GPU calls");
    FOR_EACH(step, &rank->steps) {
        write_figures(file, step->label, &step->figures);
    }
    write_figures(file, "all", &rank->all);
    if (rank->phases.count > 0) {
        fprintf(file, "\n  %-16s %9s %12s %12s\n", "proxy phase", "spans", "busy", "added up");
    }
    FOR_EACH(phase, &rank->phases) {
        fputs("  ", file);
        write_name(file, phase->name, 16);
        fprintf(file, " %9" PRId64 " %12.3f %12.3f\n", phase->count, milliseconds(phase->busy),
                milliseconds(phase->total));
    }
    fputc('\n', file);
}

static void write_number(FILE *file, int width, int decimals, double value) {
    if (value > 0) {
        fprintf(file, " %*.*f", width, decimals, value);
    } else {
        fprintf(file, " %*s", width, "-");
    }
}

static int longest_first(const void *left, const void *right) {
    ORDER_BY(((const struct bandwidth *)right)->time, ((const struct bandwidth *)left)->time);
    return 0;
}

static void write_bandwidths(FILE *file, const struct analysis *analysis) {
    ARRAY(struct bandwidth) rows = {0};
    FOR_EACH(row, &analysis->bandwidths) {
        ARRAY_ADD(&rows, *row);
    }
    ARRAY_SORT(&rows, longest_first);
    fputs("Collectives, summed over the ranks (times in ms, bandwidth in GB/s)\n", file);
    fprintf(file, "  %-14s %9s %5s %9s %11s %12s %9s %9s\n", "kind", "size", "ranks", "calls",
            "time", "transferring", "algbw", "busbw");
    FOR_EACH(row, &rows) {
        if (row - rows.items == MOST_BANDWIDTH_ROWS) {
            fprintf(file, "  and %zu more, which --format json lists\n",
                    rows.count - MOST_BANDWIDTH_ROWS);
            break;
        }
        fprintf(file, "  %-14s %9s", kind_name(row->kind), size_in_words(row->bytes).text);
        write_number(file, 5, 0, row->group_size);
        fprintf(file, " %9" PRId64 " %11.3f %12.3f", row->calls, milliseconds(row->time),
                milliseconds(row->transfer_time));
        write_number(file, 9, 3, row->algorithm);
        write_number(file, 9, 3, row->bus);
        fputc('\n', file);
    }
    fputc('\n', file);
    ARRAY_FREE(&rows);
}

static void write_waits(FILE *file, const struct analysis *analysis) {
    bool has_rows = false;
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->matched_calls == 0) {
            continue;
        }
        if (!has_rows) {
            fputs("Across ranks (times in ms)\n", file);
            fprintf(file, "  %-6s %11s %12s %11s %10s %11s\n", "rank", "collectives",
                    "transferring", "waiting", "came last", "delay");
        }
        has_rows = true;
        fprintf(file, "  %-6d %11" PRId64 " %12.3f %11.3f %10" PRId64 " %11.3f\n", rank->number,
                rank->matched_calls, milliseconds(rank->transferring), milliseconds(rank->waiting),
                rank->last_arrivals, milliseconds(rank->delay));
    }
    fputs(has_rows ? "\n" : "", file);
}

void write_table(FILE *file, struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        write_rank(file, rank);
    }
    if (analysis->bandwidths.count > 0) {
        write_bandwidths(file, analysis);
    }
    write_waits(file, analysis);
    fputs("Findings\n", file);
    FOR_EACH(finding, &analysis->findings) {
        fputs("  - ", file);
        print_for_terminal(file, *finding);
        fputc('\n', file);
    }
}

/* A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. */
static void write_csv_text(FILE *file, const char *text) {
    const char first = text[strspn(text, " ")];
    const bool is_plain = text[strspn(text, "0123456789abcdefghijklmnopqrstuvwxyz")] == 0;
    fputs(is_plain ? "" : "\"", file);
    fputs(first && strchr("=+-@", first) ? "'" : "", file);
    char *copy = allocated(strdup(text));
    for (char *rest = copy; rest;) {
        print_for_terminal(file, strsep(&rest, "\""));
        fputs(rest ? "\"\"" : "", file);
    }
    free(copy);
    fputs(is_plain ? "" : "\"", file);
}

static void write_csv_row(FILE *file, const struct rank *rank, const char *label,
                          const struct figures *figures) {
    fprintf(file, "%d,", rank->number);
    write_csv_text(file, rank->trace->path);
    fputc(',', file);
    write_csv_text(file, label);
#define WRITE_CELL(member, key) fprintf(file, ",%" PRId64, figures->member);
    FOR_EACH_FIGURE(WRITE_CELL)
    fputc('\n', file);
}

#define HEADING(member, key) "," key

void write_csv(FILE *file, struct analysis *analysis) {
    fputs("rank,source,step" FOR_EACH_FIGURE(HEADING) "\n", file);
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(step, &rank->steps) {
            write_csv_row(file, rank, step->label, &step->figures);
        }
        write_csv_row(file, rank, "all", &rank->all);
    }
}

/* The tables for people, and the CSV for spreadsheets. */
#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/report/report.h"
#include "rondo/analyze/words.h"
#include "util/util.h"

#include <inttypes.h>

enum {
    MOST_ROWS = 20,
    MOST_ROWS_IN_SUMMARY = 4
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
    fprintf(file, "  Of others: copies %.3f, waiting for the host %.3f, idle %.3f\n",
            milliseconds(rank->all.copies), milliseconds(rank->all.host_wait),
            milliseconds(rank->all.idle));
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

static void write_rest(FILE *file, size_t count) {
    fprintf(file, "  and %zu more, which --format json lists\n", count);
}

static int longest_first(const void *left, const void *right) {
    ORDER_BY(((const struct bandwidth *)right)->time, ((const struct bandwidth *)left)->time);
    return 0;
}

static void write_bandwidths(FILE *file, const struct analysis *analysis, size_t most) {
    if (analysis->bandwidths.count == 0) {
        return;
    }
    ARRAY(struct bandwidth) rows = {0};
    FOR_EACH(row, &analysis->bandwidths) {
        ARRAY_ADD(&rows, *row);
    }
    ARRAY_SORT(&rows, longest_first);
    fputs("Collectives, summed over the ranks (times in ms, bandwidth in GB/s)\n", file);
    fprintf(file, "  %-14s %9s %5s %9s %11s %12s %9s %9s\n", "kind", "size", "ranks", "calls",
            "time", "transferring", "algbw", "busbw");
    FOR_EACH(row, &rows) {
        if ((size_t)(row - rows.items) == most) {
            write_rest(file, rows.count - most);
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

struct exposure_row {
    const struct group_figures *group;
    const struct exposure *exposure;
};

static int most_exposed_first(const void *left, const void *right) {
    const struct exposure_row *a = left;
    const struct exposure_row *b = right;
    ORDER_BY(b->exposure->exposed, a->exposure->exposed);
    ORDER_BY(a->group, b->group);
    ORDER_BY(a->exposure->kind, b->exposure->kind);
    return 0;
}

static void write_exposure(FILE *file, const struct analysis *analysis, size_t most) {
    ARRAY(struct exposure_row) rows = {0};
    FOR_EACH(group, &analysis->groups) {
        FOR_EACH(exposure, &group->kinds) {
            ARRAY_ADD(&rows, (struct exposure_row){group, exposure});
        }
    }
    if (rows.count == 0) {
        return;
    }
    ARRAY_SORT(&rows, most_exposed_first);
    fputs("Exposed time, summed over the ranks (times in ms)\n", file);
    fprintf(file, "  %-14s %9s %11s %11s %11s  %s\n", "kind", "calls", "time", "waiting", "exposed",
            "group");
    for (size_t i = 0; i < min_size(rows.count, most); i++) {
        const struct exposure *row = rows.items[i].exposure;
        fprintf(file, "  %-14s %9" PRId64 " %11.3f %11.3f %11.3f  ", kind_name(row->kind),
                row->calls, milliseconds(row->time), milliseconds(row->waiting),
                milliseconds(row->exposed));
        struct text group = {0};
        text_add_group(&group, rows.items[i].group);
        print_for_terminal(file, group.string);
        fputc('\n', file);
    }
    if (rows.count > most) {
        write_rest(file, rows.count - most);
    }
    fputc('\n', file);
    ARRAY_FREE(&rows);
}

static void write_reasons(FILE *file, const struct analysis *analysis) {
    bool has_rows = false;
    FOR_EACH(straggler, &analysis->stragglers) {
        FOR_EACH(reason, &straggler->reasons) {
            if (!has_rows) {
                fputs("What took longer on the stragglers (ms in a step in which they were late)\n",
                      file);
                fprintf(file, "  %-6s %11s %11s\n", "rank", "there", "elsewhere");
            }
            has_rows = true;
            fprintf(file, "  %-6d %11.3f %11.3f  ", straggler->rank->number,
                    milliseconds(reason->activity.time), milliseconds(reason->usual_time));
            struct text name = {0};
            text_add_activity(&name, &reason->activity);
            print_for_terminal(file, name.string);
            fputc('\n', file);
        }
    }
    fputs(has_rows ? "\n" : "", file);
}

static void write_findings(FILE *file, const struct messages *findings) {
    fputs("Findings\n", file);
    FOR_EACH(finding, findings) {
        fputs("  - ", file);
        print_for_terminal(file, *finding);
        fputc('\n', file);
    }
}

void write_table(FILE *file, struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        write_rank(file, rank);
    }
    write_bandwidths(file, analysis, MOST_ROWS);
    write_exposure(file, analysis, MOST_ROWS);
    write_waits(file, analysis);
    write_reasons(file, analysis);
    write_findings(file, &analysis->findings);
}

/* ---- The summary, whose length does not depend on the job's size ---- */

/* Columns: the title of a row, and its value for a rank. */
#define FOR_EACH_SUMMARY_ROW(X)                                                                    \
    X("length", rank->all.step)                                                                    \
    X("computation", rank->all.computation)                                                        \
    X("communication", rank->all.communication)                                                    \
    X("  exposed", rank->all.communication - rank->all.overlap)                                    \
    X("  waiting for ranks", rank->waiting)                                                        \
    X("copies", rank->all.copies)                                                                  \
    X("waiting for the host", rank->all.host_wait)                                                 \
    X("idle", rank->all.idle)

struct rank_value {
    int64_t value;
    int rank;
};

NAMED_ARRAY(rank_values, struct rank_value);

static int by_value(const void *left, const void *right) {
    const struct rank_value *a = left;
    const struct rank_value *b = right;
    ORDER_BY(a->value, b->value);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

static void add_value(struct rank_values *values, const struct rank *rank, int64_t total) {
    if (rank->steps.count > 0) {
        ARRAY_ADD(values, (struct rank_value){total / (int64_t)rank->steps.count, rank->number});
    }
}

/* Empties the list. */
static void write_spread(FILE *file, const char *title, struct rank_values *values) {
    if (values->count == 0) {
        return;
    }
    ARRAY_SORT(values, by_value);
    const struct rank_value *least = values->items;
    const struct rank_value *most = &values->items[values->count - 1];
    fprintf(file, "  %-20s %11.3f", title,
            milliseconds(values->items[(values->count - 1) / 2].value));
    if (least->value < most->value) {
        fprintf(file, " %11.3f %7d %11.3f %7d", milliseconds(least->value), least->rank,
                milliseconds(most->value), most->rank);
    }
    fputc('\n', file);
    values->count = 0;
}

void write_summary(FILE *file, struct analysis *analysis) {
    fprintf(file,
            "A mean step on each of %zu ranks (times in ms; --full lists every rank and step)\n",
            analysis->ranks.count);
    fprintf(file, "  %-20s %11s %11s %7s %11s %7s\n", "", "median", "least", "on rank", "most",
            "on rank");
    struct rank_values values = {0};
#define WRITE_ROW(title, total)                                                                    \
    FOR_EACH(rank, &analysis->ranks) {                                                             \
        add_value(&values, rank, total);                                                           \
    }                                                                                              \
    write_spread(file, title, &values);
    FOR_EACH_SUMMARY_ROW(WRITE_ROW)
    ARRAY_FREE(&values);
    fputc('\n', file);
    write_bandwidths(file, analysis, MOST_ROWS_IN_SUMMARY);
    write_exposure(file, analysis, MOST_ROWS_IN_SUMMARY);
    write_findings(file, &analysis->findings);
}

/* ---- Two recordings ---- */

void write_comparison_table(FILE *file, const struct comparison *comparison) {
    fputs(
        "A mean step of a mean rank (times in ms; * marks a change by more than the steps vary)\n",
        file);
    fprintf(file, "  %11s %11s %11s %10s\n", "before", "after", "change", "margin");
    FOR_EACH(change, &comparison->changes) {
        fprintf(file, "  %11.3f %11.3f %+11.3f", milliseconds(change->before),
                milliseconds(change->after), milliseconds(change->after - change->before));
        if (change->margin == UNKNOWN) {
            fprintf(file, " %10s", "-");
        } else {
            fprintf(file, " %10.3f", milliseconds(change->margin));
        }
        fputs(is_significant(change) ? " *  " : "    ", file);
        struct text name = {0};
        text_add_change(&name, change);
        print_for_terminal(file, name.string);
        fputc('\n', file);
    }
    fputc('\n', file);
    write_findings(file, &comparison->findings);
}

/* ---- CSV ---- */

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

void write_comparison_csv(FILE *file, const struct comparison *comparison) {
    fputs("kind,name,before_ns,after_ns,margin_ns\n", file);
    FOR_EACH(change, &comparison->changes) {
        fprintf(file, "%s,", change_kind_name(change));
        write_csv_text(file, change->name);
        fprintf(file, ",%" PRId64 ",%" PRId64 ",", change->before, change->after);
        if (change->margin != UNKNOWN) {
            fprintf(file, "%" PRId64, change->margin);
        }
        fputc('\n', file);
    }
}

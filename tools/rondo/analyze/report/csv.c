#include "rondo/analyze/report/report.h"
#include "util/text.h"

#include <inttypes.h>
#include <string.h>

/* A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. */
static void write_text(FILE *file, const char *text) {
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

static void write_row(FILE *file, const struct rank *rank, const char *label,
                      const struct figures *figures) {
    fprintf(file, "%d,", rank->number);
    write_text(file, rank->trace->path);
    fputc(',', file);
    write_text(file, label);
#define WRITE_CELL(member, key) fprintf(file, ",%" PRId64, figures->member);
    FOR_EACH_FIGURE(WRITE_CELL)
    fputc('\n', file);
}

#define HEADING(member, key) "," key

void write_csv(FILE *file, struct analysis *analysis) {
    fputs("rank,source,step" FOR_EACH_FIGURE(HEADING) "\n", file);
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(step, &rank->steps) {
            write_row(file, rank, step->label, &step->figures);
        }
        write_row(file, rank, "all", &rank->all);
    }
}

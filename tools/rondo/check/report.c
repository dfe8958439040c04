#include "rondo/check/report.h"

#include "util/util.h"

#include <stdarg.h>
#include <string.h>

enum {
    DETAIL_INDENT = 16,
    MOST_WARNINGS = 16
};

struct text size_text(size_t bytes) {
    struct text text = {0};
    if (bytes % MIB == 0) {
        text_add(&text, "%zu MiB", bytes / MIB);
    } else if (bytes % KIB == 0) {
        text_add(&text, "%zu KiB", bytes / KIB);
    } else {
        text_add(&text, "%zu B", bytes);
    }
    return text;
}

struct text speed_text(double speed) {
    const int decimals = (speed < 100) + (speed < 10) + (speed < 1);
    struct text text = {0};
    text_add(&text, "%.*f", decimals, speed);
    return text;
}

/* Each line goes out at once, since the process may be ended before the next. */
__attribute__((format(printf, 1, 0))) static void finish_line(const char *format, va_list values) {
    vprintf(format, values);
    putchar('\n');
    fflush(stdout);
}

void report_stage(const char *stage, bool has_passed, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("%-8s%-8s", stage, has_passed ? "passed" : "FAILED");
    finish_line(format, values);
    va_end(values);
}

void report_detail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("%*s", DETAIL_INDENT, "");
    finish_line(format, values);
    va_end(values);
}

struct warning {
    const char *text;
    int first_rank;
    int last_rank;
    int rank_count;
};

struct warnings {
    struct warning list[MOST_WARNINGS];
    int count;
    int left_out;
};

static void add_warning(struct warnings *warnings, const char *text, int rank) {
    for (int i = 0; i < warnings->count; i++) {
        struct warning *warning = &warnings->list[i];
        if (strcmp(warning->text, text) == 0) {
            warning->rank_count += warning->last_rank != rank;
            warning->last_rank = rank;
            return;
        }
    }
    if (warnings->count < MOST_WARNINGS) {
        warnings->list[warnings->count++] = (struct warning){text, rank, rank, 1};
    } else {
        warnings->left_out++;
    }
}

void report_warnings(char (*messages)[MESSAGES_BYTES], int rank_count, const char *shown) {
    struct warnings warnings = {0};
    for (int rank = 0; rank < rank_count; rank++) {
        char *rest = NULL;
        for (char *line = strtok_r(messages[rank], "\n", &rest); line;
             line = strtok_r(NULL, "\n", &rest)) {
            if (!strstr(shown, line)) {
                add_warning(&warnings, line, rank);
            }
        }
    }
    printf("\nWarnings:%s\n", warnings.count ? "" : " none");
    for (int i = 0; i < warnings.count; i++) {
        const struct warning *warning = &warnings.list[i];
        printf("  rank %d", warning->first_rank);
        if (warning->rank_count > 1) {
            printf(" and %d more", warning->rank_count - 1);
        }
        printf(": %s\n", warning->text);
    }
    if (warnings.left_out) {
        printf("  and %d more lines\n", warnings.left_out);
    }
    fflush(stdout);
}

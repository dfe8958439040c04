/* `rondo analyze`: communication, computation, their overlap and stragglers, from traces. */
#include "rondo/analyze/report/report.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "util/text.h"
#include "util/util.h"

#include <ctype.h>

static const char usage[] =
    "usage: rondo analyze [OPTIONS] PATH...\n"
    "       rondo analyze [OPTIONS] --compare BEFORE AFTER\n"
    "\n"
    "Shows communication, computation and their overlap for each rank and step, bandwidth by\n"
    "size, which ranks or links are slow and why, and what mending them would gain. A PATH is a\n"
    "file or a folder of traces, gzipped or not, from Rondo, PyTorch, Paddle, JAX or NCCL's\n"
    "proxy. From dumps of PyTorch's Flight Recorder, it tells which rank made a job hang. A\n"
    "PATTERN is an extended regular expression that ignores case.\n";

enum {
    MOST_WARNINGS_IN_SUMMARY = 4
};

static const char *const format_names[] = {"table", "csv", "json"};
static report_writer *const format_writers[] = {write_table, write_csv, write_json};
static comparison_writer *const comparison_writers[] = {
    write_comparison_table, write_comparison_csv, write_comparison_json};

struct options {
    int format;
    const char *html;
    const char *merge;
    bool is_full;
    bool compares;
    struct request request;
};

static void add_pattern(const char *text, void *target) {
    struct patterns *patterns = target;
    regex_t pattern;
    const int error = regcomp(&pattern, text, REG_EXTENDED | REG_ICASE | REG_NOSUB);
    if (error) {
        char cause[256];
        regerror(error, &pattern, cause, sizeof cause);
        die(EXIT_USAGE, "--communication '%s' is not a regular expression: %s", text, cause);
    }
    ARRAY_ADD(patterns, pattern);
}

/* Leaves the number as it is if there is none. */
static const char *parse_step(const char *text, int64_t *number) {
    char *end = (char *)text;
    if (isdigit((unsigned char)*text)) {
        *number = strtoll(text, &end, 10);
    }
    return end;
}

static void add_steps(const char *text, void *target) {
    struct step_ranges *ranges = target;
    const char *at = text;
    do {
        struct step_range range = {0, INT64_MAX};
        const char *start = at;
        at = parse_step(at, &range.first);
        if (*at == '-') {
            at = parse_step(at + 1, &range.last);
        } else {
            range.last = range.first;
        }
        if (strcspn(start, "0123456789") >= (size_t)(at - start) || (*at && *at != ',') ||
            range.first > range.last) {
            die(EXIT_USAGE, "--steps '%s' is not a list of steps, such as 3,5-9 or 2-", text);
        }
        ARRAY_ADD(ranges, range);
    } while (*at++);
}

static void parse_options(int argc, char **argv, struct options *options) {
    const struct flag flags[] = {
        {0, "format", CHOICE("FORMAT", &options->format, format_names, COUNT_OF(format_names)),
         "table (the default), csv or json"},
        {0, "html", TEXT("FILE", &options->html), "also write a page with charts and a timeline"},
        {0, "merge", TEXT("FILE", &options->merge),
         "also write all ranks as one aligned trace, for Perfetto"},
        {0, "communication", CUSTOM("PATTERN", add_pattern, &options->request.patterns),
         "count the events that match as communication; may be repeated"},
        {0, "steps", CUSTOM("LIST", add_steps, &options->request.steps),
         "use only these steps, such as 3,5-9 or 2-"},
        {0, "full", SWITCH(&options->is_full),
         "list every rank and step in the table, however many there are"},
        {0, "compare", SWITCH(&options->compares), "say what changed between two recordings"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    if (optind == argc) {
        die(EXIT_USAGE, "name a trace, or a folder of them; see --help");
    }
    if (options->compares && argc - optind != 2) {
        die(EXIT_USAGE, "--compare takes two paths, BEFORE and AFTER");
    }
    if (options->compares && (options->html || options->merge)) {
        die(EXIT_USAGE, "--compare cannot be used with --html or --merge");
    }
    options->request.keeps_spans = options->html != NULL;
}

static void print_messages(const char *prefix, const struct messages *messages, size_t most) {
    for (size_t i = 0; i < min_size(messages->count, most); i++) {
        fputs(prefix, stderr);
        print_for_terminal(stderr, messages->items[i]);
        fputc('\n', stderr);
    }
    if (messages->count > most) {
        fprintf(stderr, "%sand %zu more, which --full lists\n", prefix, messages->count - most);
    }
}

static bool is_summarised(const struct analysis *analysis, const struct options *options) {
    size_t steps = 0;
    FOR_EACH(rank, &analysis->ranks) {
        steps += rank->steps.count;
    }
    return format_writers[options->format] == write_table && !options->is_full &&
           (analysis->ranks.count > MOST_RANKS_IN_FULL || steps > MOST_STEPS_IN_FULL);
}

static bool read_paths(struct analysis *analysis, char **paths, int count,
                       const struct options *options) {
    for (int i = 0; i < count; i++) {
        struct stat file;
        if (stat(paths[i], &file) == 0 && S_ISDIR(file.st_mode)) {
            traces_recover(paths[i]);
        }
        analysis_add_path(analysis, paths[i]);
    }
    bool is_done = analysis_run(analysis, &options->request);
    if (is_done && analysis->ranks.count == 0 &&
        (options->html || options->merge || options->compares ||
         format_writers[options->format] == write_csv)) {
        add_message(&analysis->errors,
                    "dumps of the Flight Recorder have no steps and no timeline: "
                    "leave out --html, --merge, --compare and --format csv");
        is_done = false;
    }
    print_messages("rondo: warning: ", &analysis->warnings,
                   is_summarised(analysis, options) ? MOST_WARNINGS_IN_SUMMARY : SIZE_MAX);
    return is_done;
}

/* Frees the analysis, and returns whether it had no errors. */
static bool finish(struct analysis *analysis) {
    fflush(stdout);
    print_messages("rondo: ", &analysis->errors, SIZE_MAX);
    const bool is_clean = analysis->errors.count == 0;
    analysis_free(analysis);
    return is_clean;
}

static bool report(char **paths, int count, const struct options *options) {
    struct analysis analysis = {0};
    if (read_paths(&analysis, paths, count, options)) {
        if (options->html) {
            write_to_path(options->html, write_html, &analysis);
        }
        if (options->merge) {
            write_to_path(options->merge, write_merged, &analysis);
        }
        report_writer *write =
            is_summarised(&analysis, options) ? write_summary : format_writers[options->format];
        write(stdout, &analysis);
    }
    return finish(&analysis);
}

static bool compare(char **paths, const struct options *options) {
    struct analysis before = {0};
    struct analysis after = {0};
    if (read_paths(&before, paths, 1, options) && read_paths(&after, paths + 1, 1, options)) {
        struct comparison comparison = {.before = &before, .after = &after};
        if (before.has_marks == after.has_marks) {
            comparison_run(&comparison);
            comparison_writers[options->format](stdout, &comparison);
        } else {
            add_message(&after.errors,
                        "%s marks its steps and %s does not, so they cannot be compared",
                        paths[after.has_marks], paths[before.has_marks]);
        }
        comparison_free(&comparison);
    }
    const bool is_clean = finish(&before);
    return finish(&after) && is_clean;
}

int analyze_command(int argc, char **argv) {
    static struct options options; /* its patterns last until the exit */
    parse_options(argc, argv, &options);
    const bool is_clean = options.compares ? compare(argv + optind, &options)
                                           : report(argv + optind, argc - optind, &options);
    return is_clean ? EXIT_SUCCESS : EXIT_FAILURE;
}

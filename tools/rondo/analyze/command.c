/* `rondo analyze`: communication, computation, their overlap and stragglers, from traces. */
#include "rondo/analyze/report/report.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "util/text.h"
#include "util/util.h"

static const char usage[] =
    "usage: rondo analyze [OPTIONS] PATH...\n"
    "\n"
    "Shows communication, computation and their overlap for each rank and step, bandwidth by\n"
    "size, and stragglers. A PATH is a file or a folder of traces, gzipped or not, from Rondo,\n"
    "PyTorch, Paddle, JAX or NCCL's proxy. From dumps of PyTorch's Flight Recorder, it tells\n"
    "which rank made a job hang. A PATTERN is an extended regular expression that ignores case.\n";

static const char *const format_names[] = {"table", "csv", "json"};
static report_writer *const format_writers[] = {write_table, write_csv, write_json};

struct options {
    int format;
    const char *html;
    const char *merge;
    struct patterns patterns;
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

static void parse_options(int argc, char **argv, struct options *options) {
    const struct flag flags[] = {
        {0, "format", CHOICE("FORMAT", &options->format, format_names, COUNT_OF(format_names)),
         "table (the default), csv or json"},
        {0, "html", TEXT("FILE", &options->html), "also write a page with charts and a timeline"},
        {0, "merge", TEXT("FILE", &options->merge),
         "also write all ranks as one aligned trace, for Perfetto"},
        {0, "communication", CUSTOM("PATTERN", add_pattern, &options->patterns),
         "count the events that match as communication; may be repeated"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    if (optind == argc) {
        die(EXIT_USAGE, "name a trace, or a folder of them; see --help");
    }
}

static void print_messages(const char *prefix, const struct messages *messages) {
    FOR_EACH(text, messages) {
        fputs(prefix, stderr);
        print_for_terminal(stderr, *text);
        fputc('\n', stderr);
    }
}

int analyze_command(int argc, char **argv) {
    static struct options options; /* its patterns last until the exit */
    parse_options(argc, argv, &options);
    struct analysis analysis = {0};
    for (char **paths = argv + optind; *paths; paths++) {
        struct stat file;
        if (stat(*paths, &file) == 0 && S_ISDIR(file.st_mode)) {
            traces_recover(*paths);
        }
        analysis_add_path(&analysis, *paths);
    }
    bool is_done = analysis_run(&analysis, &options.patterns, options.html != NULL);
    if (is_done && analysis.ranks.count == 0 &&
        (options.html || options.merge || format_writers[options.format] == write_csv)) {
        add_message(&analysis.errors, "dumps of the Flight Recorder have no steps and no timeline: "
                                      "leave out --html, --merge and --format csv");
        is_done = false;
    }
    print_messages("rondo: warning: ", &analysis.warnings);
    if (is_done && options.html) {
        write_to_path(options.html, write_html, &analysis);
    }
    if (is_done && options.merge) {
        write_to_path(options.merge, write_merged, &analysis);
    }
    if (is_done) {
        format_writers[options.format](stdout, &analysis);
        fflush(stdout);
    }
    print_messages("rondo: ", &analysis.errors);
    const int status = analysis.errors.count == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    analysis_free(&analysis);
    return status;
}

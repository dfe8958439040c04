/* `rondo analyze`: communication, computation, their overlap and stragglers, from traces. */
#include "rondo/analyze/analysis.h"
#include "rondo/analyze/report/report.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/traces.h"
#include "util/text.h"
#include "util/util.h"

#include <getopt.h>

static const char usage[] =
    "usage: rondo analyze [OPTIONS] PATH...\n"
    "\n"
    "Shows communication, computation and their overlap for each rank and step, bandwidth by\n"
    "size, and stragglers. A PATH is a file or a folder of traces, gzipped or not, from Rondo,\n"
    "PyTorch, Paddle, JAX or NCCL's proxy.\n"
    "\n"
    "  --format FORMAT          table (the default), csv or json\n"
    "  --html FILE              also write a page with charts and a timeline\n"
    "  --merge FILE             also write all ranks as one aligned trace, for Perfetto\n"
    "  --communication PATTERN  count the kernels whose names match as communication: an\n"
    "                           extended regular expression, in either case; may be repeated\n";

static const char *const format_names[] = {"table", "csv", "json"};
static report_writer *const format_writers[] = {write_table, write_csv, write_json};

struct options {
    int format;
    const char *html;
    const char *merge;
    struct patterns patterns;
    bool help;
};

static bool add_pattern(struct patterns *patterns, const char *text) {
    regex_t pattern;
    const int error = regcomp(&pattern, text, REG_EXTENDED | REG_ICASE | REG_NOSUB);
    if (error) {
        char cause[256];
        regerror(error, &pattern, cause, sizeof cause);
        complain("--communication '%s' is not a regular expression: %s", text, cause);
        return false;
    }
    LIST_ADD(patterns, pattern);
    return true;
}

static bool take_option(int option, char **argv, struct options *options) {
    switch (option) {
    case 'f':
        return parse_choice("--format", optarg, format_names, COUNT_OF(format_names),
                            &options->format);
    case 'c':
        return add_pattern(&options->patterns, optarg);
    case 'p':
        options->html = optarg;
        return true;
    case 'm':
        options->merge = optarg;
        return true;
    case 'h':
        options->help = true;
        return true;
    default:
        complain_about_option(option, argv);
        return false;
    }
}

static bool parse_options(int argc, char **argv, struct options *options) {
    static const struct option known[] = {
        {"format", required_argument, NULL, 'f'}, {"html", required_argument, NULL, 'p'},
        {"merge", required_argument, NULL, 'm'},  {"communication", required_argument, NULL, 'c'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (!take_option(option, argv, options)) {
            return false;
        }
    }
    if (optind == argc && !options->help) {
        complain("name a trace, or a folder of them; see --help");
        return false;
    }
    return true;
}

static void print_notes(const char *prefix, const struct notes *notes) {
    FOR_EACH(text, notes) {
        fputs(prefix, stderr);
        print_for_terminal(stderr, *text);
        fputc('\n', stderr);
    }
}

static int analyze(const struct options *options, char **paths) {
    struct analysis analysis = {0};
    for (; *paths; paths++) {
        struct stat file;
        if (stat(*paths, &file) == 0 && S_ISDIR(file.st_mode)) {
            traces_recover(*paths);
        }
        analysis_add_path(&analysis, *paths);
    }
    const bool is_done = analysis_run(&analysis, &options->patterns, options->html != NULL);
    print_notes("rondo: warning: ", &analysis.warnings);
    if (is_done && options->html) {
        write_to_path(options->html, write_html, &analysis);
    }
    if (is_done && options->merge) {
        write_to_path(options->merge, write_merged, &analysis);
    }
    if (is_done) {
        format_writers[options->format](stdout, &analysis);
        fflush(stdout);
    }
    print_notes("rondo: ", &analysis.errors);
    const int status = analysis.errors.count == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    analysis_free(&analysis);
    return status;
}

int analyze_command(int argc, char **argv) {
    struct options options = {0};
    int status = parse_options(argc, argv, &options) ? EXIT_SUCCESS : EXIT_USAGE;
    if (status == EXIT_SUCCESS && options.help) {
        fputs(usage, stdout);
    } else if (status == EXIT_SUCCESS) {
        status = analyze(&options, argv + optind);
    }
    FOR_EACH(pattern, &options.patterns) {
        regfree(pattern);
    }
    LIST_FREE(&options.patterns);
    return status;
}

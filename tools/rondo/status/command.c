/* `rondo status`: what the ranks of a live or hung job are doing. */
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/status/status.h"
#include "rondo/traces.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: rondo status [PID] [--json] [--trace]\n"
    "       rondo status --recover FOLDER\n"
    "\n"
    "Shows each rank's call, how long it has waited and for whom, with a verdict on each\n"
    "communicator. It covers PID and its descendants, or else all of your processes.\n"
    "\n"
    "  --json             print JSON instead of tables\n"
    "  --trace            also write the traces of the processes that are tracing\n"
    "  --recover FOLDER   only write the traces of killed ranks, from their *.ring files\n";

struct options {
    int pid; /* or 0, for all */
    const char *folder_to_recover;
    bool json;
    bool trace;
    bool help;
};

static bool parse_options(int argc, char **argv, struct options *options) {
    static const struct option known[] = {
        {"json", no_argument, NULL, 'j'},
        {"trace", no_argument, NULL, 't'},
        {"recover", required_argument, NULL, 'r'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (option == 'j') {
            options->json = true;
        } else if (option == 't') {
            options->trace = true;
        } else if (option == 'r') {
            options->folder_to_recover = optarg;
        } else if (option == 'h') {
            options->help = true;
        } else {
            complain_about_option(option, argv);
            return false;
        }
    }
    const int most_arguments = options->folder_to_recover ? 0 : 1;
    if (argc - optind > most_arguments) {
        complain("unexpected argument '%s'", argv[optind + most_arguments]);
        return false;
    }
    return optind == argc || parse_integer("PID", argv[optind], 1, INT_MAX, &options->pid);
}

static bool any_is_shown(const struct comm_views *views) {
    FOR_EACH_VIEW(view, views) {
        if (view->is_shown) {
            return true;
        }
    }
    return false;
}

static void print(const struct options *options, const struct comm_views *views) {
    if (options->json) {
        views_print_json(views);
    } else if (any_is_shown(views)) {
        views_print_tables(views);
    } else if (options->pid) {
        printf("Process %d and its descendants have no Rondo communicator.\n", options->pid);
    } else {
        puts("None of your processes has a Rondo communicator.");
    }
}

static bool recover(const char *folder) {
    const struct trace_tally tally = traces_recover(folder);
    if (tally.written + tally.failed == 0) {
        complain("no killed rank has left a ring in %s", folder);
    }
    return tally.failed == 0;
}

static bool dump_traces(pid_t pid) {
    const struct trace_tally tally = traces_find_and_dump(pid);
    if (tally.written + tally.failed == 0) {
        complain("no process is tracing: start the job with RONDO_TRACE=FOLDER");
    }
    return tally.written > 0 && tally.failed == 0;
}

int status_command(int argc, char **argv) {
    struct options options = {0};
    if (!parse_options(argc, argv, &options)) {
        return EXIT_USAGE;
    }
    if (options.help) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    if (options.folder_to_recover) {
        return recover(options.folder_to_recover) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    struct comm_views views = {0};
    const bool has_looked = views_find(options.pid, &views) && views_judge(&views);
    if (has_looked) {
        print(&options, &views);
    }
    views_free(&views);
    return has_looked && (!options.trace || dump_traces(options.pid)) ? EXIT_SUCCESS : EXIT_FAILURE;
}

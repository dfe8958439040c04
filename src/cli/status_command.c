/* `rondo status`: what the ranks of a live or hung job are doing. */
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/status.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: rondo status [PID] [--json]\n"
    "\n"
    "Shows each rank's call, how long it has waited and for whom, with a verdict on each\n"
    "communicator. It covers PID and its descendants, or else all of your processes.\n"
    "\n"
    "  --json   print JSON instead of tables\n";

struct options {
    int pid; /* or 0, for all */
    bool json;
    bool help;
};

static bool parse_options(int argc, char **argv, struct options *options) {
    static const struct option known[] = {
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (option == 'j') {
            options->json = true;
        } else if (option == 'h') {
            options->help = true;
        } else {
            complain_about_option(option, argv);
            return false;
        }
    }
    if (argc - optind > 1) {
        complain("unexpected argument '%s'", argv[optind + 1]);
        return false;
    }
    return optind == argc || parse_integer("PID", argv[optind], 1, INT_MAX, &options->pid);
}

static bool any_is_shown(const struct comm_view *views) {
    while (views && !views->is_shown) {
        views = views->next;
    }
    return views != NULL;
}

static void print(const struct options *options, const struct comm_view *views) {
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

int status_command(int argc, char **argv) {
    struct options options = {0};
    if (!parse_options(argc, argv, &options)) {
        return EXIT_USAGE;
    }
    if (options.help) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    struct comm_view *views = NULL;
    const bool has_looked = views_find(options.pid, &views);
    if (has_looked) {
        print(&options, views);
    }
    views_free(views);
    return has_looked ? EXIT_SUCCESS : EXIT_FAILURE;
}

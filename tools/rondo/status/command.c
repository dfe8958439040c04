/* `rondo status`: what the ranks of a live or hung job are doing. */
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/status/status.h"
#include "rondo/traces.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: rondo status [PID] [--json] [--trace]\n"
    "       rondo status --recover FOLDER\n"
    "\n"
    "Shows each rank's call, how long it has waited and for whom, with a verdict on each\n"
    "communicator. It covers PID and its descendants, or else all of your processes.\n";

struct options {
    int pid; /* or 0, for all */
    const char *folder_to_recover;
    bool json;
    bool trace;
};

static bool parse_options(int argc, char **argv, struct options *options) {
    const struct flag flags[] = {
        {0, "json", SWITCH(&options->json), "print JSON instead of tables"},
        {0, "trace", SWITCH(&options->trace),
         "also write the traces of the processes that are tracing"},
        {0, "recover", TEXT("FOLDER", &options->folder_to_recover),
         "only write the traces of killed ranks, from their *.ring files"},
        {0}};
    if (!parse_flags(argc, argv, usage, flags, ANYWHERE)) {
        return false;
    }
    const int most_arguments = options->folder_to_recover ? 0 : 1;
    if (argc - optind > most_arguments) {
        complain("unexpected argument '%s'", argv[optind + most_arguments]);
        return false;
    }
    return optind == argc || parse_integer("PID", argv[optind], 1, INT_MAX, &options->pid);
}

static void print(const struct options *options, const struct comm_views *views) {
    if (options->json) {
        views_print_json(views);
        return;
    }
    const int printed = views_print_tables(views);
    if (printed == 0 && options->pid) {
        printf("Process %d and its descendants have no Rondo communicator.\n", options->pid);
    } else if (printed == 0) {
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
    if (options.folder_to_recover) {
        return recover(options.folder_to_recover) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    struct comm_views views = {0};
    const bool has_looked = views_find(options.pid, &views);
    if (has_looked) {
        views_judge(&views);
        print(&options, &views);
    }
    views_free(&views);
    return has_looked && (!options.trace || dump_traces(options.pid)) ? EXIT_SUCCESS : EXIT_FAILURE;
}

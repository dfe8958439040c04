/* `rondo status`: what the ranks of a live or hung job are doing. */
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/status/status.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: rondo status [PID] [--json] [--trace]\n"
    "       rondo status --recover FOLDER\n"
    "\n"
    "Shows each rank's call, how long it has waited and for whom, with a verdict on each\n"
    "communicator. It covers PID and its descendants, or else all of your processes.\n";

static int recover(const char *folder) {
    const struct trace_tally tally = traces_recover(folder);
    if (tally.written + tally.failed == 0) {
        complain("no killed rank has left a ring in %s", folder);
    }
    return tally.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int dump_traces(pid_t pid) {
    const struct trace_tally tally = traces_find_and_dump(pid);
    if (tally.written + tally.failed == 0) {
        die(EXIT_FAILURE, "no process is tracing: start the job with RONDO_TRACE=FOLDER");
    }
    return tally.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int status_command(int argc, char **argv) {
    static struct comm_views views; /* they last until the exit */
    bool prints_json = false;
    bool dumps_traces = false;
    const char *folder = NULL;
    const struct flag flags[] = {{0, "json", SWITCH(&prints_json), "print JSON instead of tables"},
                                 {0, "trace", SWITCH(&dumps_traces),
                                  "also write the traces of the processes that are tracing"},
                                 {0, "recover", TEXT("FOLDER", &folder),
                                  "only write the traces of killed ranks, from their *.ring files"},
                                 {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    const char *pid_text = !folder && optind < argc ? argv[optind++] : NULL;
    refuse_operands(argv + optind);
    if (folder) {
        return recover(folder);
    }
    const pid_t pid = pid_text ? integer_from("PID", pid_text, 1, INT_MAX) : 0;
    views_find(pid, &views);
    views_judge(&views);
    if (prints_json) {
        views_print_json(&views);
    } else if (views_print_tables(&views) == 0) {
        printf(pid ? "Process %d and its descendants have no Rondo communicator.\n"
                   : "None of your processes has a Rondo communicator.\n",
               pid);
    }
    return dumps_traces ? dump_traces(pid) : EXIT_SUCCESS;
}

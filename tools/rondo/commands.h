/* The subcommands, and what several of them need. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Each gets its own name as argv[0], and returns the exit status. */
int run_command(int argc, char **argv);
int status_command(int argc, char **argv);
int analyze_command(int argc, char **argv);
int check_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int info_command(int argc, char **argv);
int plan_command(int argc, char **argv);

/* Writes where the drop-in should be, as an absolute path, and gives whether it is there. */
bool drop_in_locate(char path[PATH_MAX]);

/* The same, but exits if it is missing. */
void drop_in_require(char path[PATH_MAX]);

/* As drop_in_locate, for the library that JAX loads on CPUs. */
bool xla_library_locate(char path[PATH_MAX]);

/* In a build folder, adds its Python package to PYTHONPATH, so that PyTorch finds the backend. */
void python_package_expose(void);

/* ---- traces.c turns rings into traces, for ranks that are hung or were killed ---- */

struct trace_tally {
    int written; /* rings */
    int failed;
};

/* Both say on stderr what they wrote, and what they could not. */

/* For each ring in `folder` whose process is gone. Those rings are then removed. */
struct trace_tally traces_recover(const char *folder);

/* `path` is any file that a live process has open. Only a ring is looked at. */
void traces_dump(const char *path, struct trace_tally *tally);

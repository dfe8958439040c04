/* The subcommands, and the drop-in that was built or installed with them. */
#ifndef RONDO_COMMANDS_H
#define RONDO_COMMANDS_H

#include <limits.h>
#include <stdbool.h>

/* Each gets its own name as argv[0], and returns the exit status. */
int run_command(int argc, char **argv);
int status_command(int argc, char **argv);
int analyze_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int info_command(int argc, char **argv);
int plan_command(int argc, char **argv);

#define DROP_IN_NAME "libnccl.so.2"

/* Writes where the drop-in should be, as an absolute path, and gives whether it is there. */
bool drop_in_locate(char path[PATH_MAX]);

/* The same, with a complaint if it is missing. */
bool drop_in_require(char path[PATH_MAX]);

#endif

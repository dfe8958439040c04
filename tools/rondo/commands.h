/* The subcommands. Each gets its own name as argv[0], and returns the exit status. */
#ifndef RONDO_COMMANDS_H
#define RONDO_COMMANDS_H

int run_command(int argc, char **argv);
int status_command(int argc, char **argv);
int analyze_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int info_command(int argc, char **argv);
int plan_command(int argc, char **argv);

#endif

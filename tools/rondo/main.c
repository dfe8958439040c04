#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "util/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv); /* NULL if run_named does it */
    const char *summary;
} commands[] = {
    {"run", run_command, "run a program with Rondo in place of NCCL"},
    {"status", status_command, "show what each rank of a live or hung job waits for"},
    {"analyze", analyze_command, "show communication, overlap and stragglers in traces"},
    {"check", check_command, "try whether Rondo works on this machine or cluster"},
    {"bench", bench_command, "time a collective and check its results"},
    {"info", info_command, "show the build, the machine and the settings"},
    {"plan", plan_command, "print and check the plan for a collective"},
    {"version", NULL, "print the version"},
    {"help", NULL, "print this text"},
};

static void print_usage(FILE *stream) {
    fputs("usage: rondo COMMAND [ARGUMENTS]\n\n", stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-9s%s\n", commands[i].name, commands[i].summary);
    }
    fputs("\n`rondo COMMAND --help` describes a command.\n", stream);
}

static int run_named(const char *name, int argc, char **argv) {
    if (strcmp(name, "help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "--help") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "version") == 0 || strcmp(name, "--version") == 0) {
        printf("rondo %s\n", rondo_version());
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (commands[i].run && strcmp(name, commands[i].name) == 0) {
            return commands[i].run(argc, argv);
        }
    }
    die(EXIT_USAGE, "there is no command '%s'; see `rondo help`", name);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const int status = run_named(argv[1], argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        complain("could not write the output");
        return status ? status : EXIT_FAILURE;
    }
    return status;
}

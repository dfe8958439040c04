#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "util/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int help_command(int argc, char **argv);
static int version_command(int argc, char **argv);

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", run_command, "run a program with Rondo in place of NCCL"},
    {"status", status_command, "show what each rank of a live or hung job waits for"},
    {"analyze", analyze_command, "show communication, overlap and stragglers in traces"},
    {"bench", bench_command, "time a collective and check its results"},
    {"info", info_command, "show the build, the machine and the settings"},
    {"plan", plan_command, "print and check the plan for a collective"},
    {"version", version_command, "print the version"},
    {"help", help_command, "print this text"},
};

static void print_usage(FILE *stream) {
    fputs("usage: rondo COMMAND [ARGUMENTS]\n\n", stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-9s%s\n", commands[i].name, commands[i].summary);
    }
    fputs("\n`rondo COMMAND --help` describes a command.\n", stream);
}

static int help_command(int argc, char **argv) {
    (void)argc;
    (void)argv;
    print_usage(stdout);
    return EXIT_SUCCESS;
}

static int version_command(int argc, char **argv) {
    (void)argc;
    (void)argv;
    printf("rondo %s\n", rondo_version());
    return EXIT_SUCCESS;
}

static const struct command *find_command(const char *name) {
    if (strcmp(name, "-h") == 0 || strcmp(name, "--help") == 0) {
        name = "help";
    } else if (strcmp(name, "--version") == 0) {
        name = "version";
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            return &commands[i];
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const struct command *command = find_command(argv[1]);
    if (!command) {
        complain("there is no command '%s'; see `rondo help`", argv[1]);
        return EXIT_USAGE;
    }
    const int status = command->run(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        complain("could not write the output");
        return status ? status : EXIT_FAILURE;
    }
    return status;
}

/* `rondo run`: a command with the drop-in preloaded, alone or as several local ranks. */
#include "gpu/driver.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/run/launch.h"
#include "rondo/run/variables.h"
#include "util/system.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DROP_IN_NAME "libnccl.so.2"

enum {
    MAX_LOCAL_RANKS = 4096,
    /* As a shell reports them. */
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127
};

static const char usage[] = "usage: rondo run [-n N] [FLAGS] COMMAND [ARGUMENTS]\n\n"
                            "Runs COMMAND with Rondo in place of NCCL and Gloo. COMMAND is a "
                            "program, or a Python script.\n";

struct run {
    int rank_count; /* 0 without -n */
    int grace_seconds;
    bool share_gpus;
    bool jax_cpu;
    const char *trace_folder;
    char **words; /* one of ours, which has been read and may be replaced, and then the command */
};

static void parse_run(int argc, char **argv, struct run *run) {
    const struct flag flags[] = {{'n', "ranks", NUMBER("N", &run->rank_count, 1, MAX_LOCAL_RANKS),
                                  "start N local ranks, with the variables that torchrun sets"},
                                 {0, "share-gpus", SWITCH(&run->share_gpus),
                                  "show each rank one GPU, dealt in turn, and set LOCAL_RANK=0"},
                                 {0, "jax-cpu", SWITCH(&run->jax_cpu),
                                  "run JAX's collectives on CPUs with Rondo in place of Gloo"},
                                 {0, "grace", NUMBER("SECONDS", &run->grace_seconds, 0, INT_MAX),
                                  "after a rank fails, the time from SIGTERM to SIGKILL (5)"},
                                 {0, "trace", TEXT("FOLDER", &run->trace_folder),
                                  "write a trace for each rank there, even for one that is killed"},
                                 {0}};
    parse_flags(argc, argv, usage, flags, BEFORE_OPERANDS);
    run->words = argv + optind - 1;
    if (optind == argc) {
        die(EXIT_USAGE, "no command to run; see --help");
    } else if (run->trace_folder && !*run->trace_folder) {
        die(EXIT_USAGE, "--trace needs a folder");
    } else if (run->share_gpus && !run->rank_count) {
        die(EXIT_USAGE, "--share-gpus needs -n");
    }
}

static void prepend(const char *name, const char *item) {
    variable_set(name, "%s%s%s", item, variable_is_set(name) ? ":" : "",
                 variable_is_set(name) ? getenv(name) : "");
}

static bool locate(const char *below_prefix, char path[PATH_MAX]) {
    char command[PATH_MAX];
    /* The command is PREFIX/bin/rondo. */
    const char *prefix = realpath("/proc/self/exe", command) ? dirname(dirname(command)) : "/";
    snprintf(path, PATH_MAX, "%s/%s", strcmp(prefix, "/") == 0 ? "" : prefix, below_prefix);
    return access(path, R_OK) == 0;
}

void python_package_expose(void) {
    char path[PATH_MAX];
    if (locate("python/rondo_ccl.dist-info", path)) {
        prepend("PYTHONPATH", dirname(path));
    }
}

bool drop_in_locate(char path[PATH_MAX]) {
    return locate("lib/rondo/" DROP_IN_NAME, path);
}

void drop_in_require(char path[PATH_MAX]) {
    if (!drop_in_locate(path)) {
        die(EXIT_FAILURE, "the drop-in is missing: it should be at %s", path);
    }
}

bool xla_library_locate(char path[PATH_MAX]) {
    return locate("lib/rondo/jax/librondo-xla.so", path);
}

/* Rondo's plugin for JAX lies beside the library. */
static void select_xla_library(void) {
    char path[PATH_MAX];
    if (!xla_library_locate(path)) {
        die(EXIT_FAILURE, "the library for JAX is missing: it should be at %s", path);
    }
    variable_set("JAX_CPU_COLLECTIVES_IMPLEMENTATION", "mpi");
    variable_set("MPITRAMPOLINE_LIB", "%s", path);
    prepend("PYTHONPATH", dirname(path));
}

/* The loader splits LD_PRELOAD at ' ' and ':', LD_LIBRARY_PATH at ':' and ';', with no quoting. */
static void preload_drop_in(void) {
    char path[PATH_MAX];
    drop_in_require(path);
    if (!strpbrk(path, " :")) {
        prepend("LD_PRELOAD", path);
    } else if (!strpbrk(path, ":;")) {
        prepend("LD_LIBRARY_PATH", dirname(path));
        prepend("LD_PRELOAD", DROP_IN_NAME);
    } else {
        die(EXIT_FAILURE, "cannot preload %s: move Rondo to a path with no ':' or ';'", path);
    }
}

/* The ranks may change their working folder before they make a communicator. */
static void set_trace_folder(const char *folder) {
    char here[PATH_MAX];
    const bool is_relative = folder[0] != '/' && getcwd(here, sizeof here);
    variable_set("RONDO_TRACE", "%s%s%s", is_relative ? here : "", is_relative ? "/" : "", folder);
}

static void narrow_to_one_gpu(int rank) {
    static const char name[] = "CUDA_VISIBLE_DEVICES";
    const char *list = getenv(name);
    int count = 0;
    if (!list || !*list) {
        if (cuda_driver_load(&count) != RONDO_OK || count == 0) {
            die(EXIT_FAILURE, "--share-gpus found no GPU");
        }
        variable_set(name, "%d", rank % count);
        return;
    }
    for (const char *comma = list; comma; comma = strchr(comma + 1, ',')) {
        count++;
    }
    for (int skipped = 0; skipped < rank % count; skipped++) {
        list += strcspn(list, ",") + 1;
    }
    variable_set(name, "%.*s", (int)strcspn(list, ","), list);
}

static bool is_file(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode);
}

/* A script that can run by itself does, since its first line may choose another Python. */
static _Noreturn void execute_script(char **words) {
    const char *script = words[1];
    char start[sizeof "#!"];
    if (file_read_start(script, start, sizeof start) && strcmp(start, "#!") == 0) {
        execv(script, words + 1);
    }
    words[0] = "python3";
    execvp(words[0], words);
    if (errno == ENOENT) {
        die(EXIT_NOT_FOUND, "cannot run %s with python3: there is no python3 on PATH", script);
    }
    die(EXIT_CANNOT_RUN, "cannot run %s with python3: %s", script, strerror(errno));
}

static _Noreturn void execute(char **words) {
    const char *name = words[1];
    if (fnmatch("*.py", name, 0) == 0 && is_file(name)) {
        execute_script(words);
    }
    execvp(name, words + 1);
    const int error = errno;
    if (error == ENOENT && !strchr(name, '/') && is_file(name)) {
        die(EXIT_NOT_FOUND, "cannot run %s: it is not on PATH; for the file here, write ./%s", name,
            name);
    }
    die(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s", name,
        strerror(error));
}

static int rank_main(int rank, void *context) {
    const struct run *run = context;
    variables_set_for_rank(rank, run->share_gpus ? 0 : rank);
    if (run->jax_cpu) {
        variables_set_for_jax_rank(rank, run->share_gpus ? 0 : rank);
    }
    if (rank > 0) {
        close(STDIN_FILENO);
        if (open("/dev/null", O_RDONLY) != STDIN_FILENO) {
            die(EXIT_FAILURE, "cannot open /dev/null: %s", strerror(errno));
        }
    }
    if (run->share_gpus) {
        narrow_to_one_gpu(rank);
    }
    execute(run->words);
}

int run_command(int argc, char **argv) {
    struct run run = {.grace_seconds = 5};
    parse_run(argc, argv, &run);
    preload_drop_in();
    python_package_expose();
    if (run.jax_cpu) {
        select_xla_library();
    }
    if (!variable_is_set("RONDO_REPLACE_GLOO")) {
        variable_set("RONDO_REPLACE_GLOO", "1");
    }
    if (run.trace_folder) {
        set_trace_folder(run.trace_folder);
    }
    if (!run.rank_count) {
        execute(run.words);
    }
    variables_set_for_job(run.rank_count);
    if (run.jax_cpu) {
        variables_set_for_jax_job(run.rank_count);
    }
    const struct job job = {.process_count = run.rank_count,
                            .noun = "rank",
                            .grace_seconds = run.grace_seconds,
                            .main = rank_main,
                            .context = &run};
    const int status = launch(&job);
    if (run.trace_folder && access(run.trace_folder, R_OK | W_OK | X_OK) == 0) {
        traces_recover(run.trace_folder);
    }
    return status;
}

/* `rondo run`: a command with the drop-in preloaded, alone or as several local ranks. */
#include "gpu/driver.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/run/launch.h"
#include "util/system.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define DROP_IN_NAME "libnccl.so.2"

enum {
    MAX_LOCAL_RANKS = 4096,
    /* As a shell reports them. */
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127
};

static const char usage[] =
    "usage: rondo run [-n N] [FLAGS] COMMAND [ARGUMENTS]\n\n"
    "Runs COMMAND with Rondo in place of NCCL. COMMAND is a program, or a Python script.\n";

struct run {
    int rank_count; /* 0 without -n */
    int grace_seconds;
    bool share_gpus;
    const char *trace_folder;
    char **words; /* one of ours, which has been read and may be replaced, and then the command */
};

static void parse_run(int argc, char **argv, struct run *run) {
    const struct flag flags[] = {{'n', "ranks", NUMBER("N", &run->rank_count, 1, MAX_LOCAL_RANKS),
                                  "start N local ranks, with the variables that torchrun sets"},
                                 {0, "share-gpus", SWITCH(&run->share_gpus),
                                  "show each rank one GPU, dealt in turn, and set LOCAL_RANK=0"},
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

__attribute__((format(printf, 2, 3))) static void set(const char *name, const char *format, ...) {
    char *value = NULL;
    va_list values;
    va_start(values, format);
    if (vasprintf(&value, format, values) < 0 || setenv(name, value, 1) != 0) {
        die(EXIT_FAILURE, "cannot set %s: %s", name, strerror(errno));
    }
    va_end(values);
    free(value);
}

static bool is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

static void prepend(const char *name, const char *item) {
    set(name, "%s%s%s", item, is_set(name) ? ":" : "", is_set(name) ? getenv(name) : "");
}

bool drop_in_locate(char path[PATH_MAX]) {
    char command[PATH_MAX];
    /* The command is PREFIX/bin/rondo. */
    const char *prefix = realpath("/proc/self/exe", command) ? dirname(dirname(command)) : "/";
    snprintf(path, PATH_MAX, "%s/lib/rondo/" DROP_IN_NAME, strcmp(prefix, "/") == 0 ? "" : prefix);
    return access(path, R_OK) == 0;
}

void drop_in_require(char path[PATH_MAX]) {
    if (!drop_in_locate(path)) {
        die(EXIT_FAILURE, "the drop-in is missing: it should be at %s", path);
    }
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

/* Free on every interface, since that is where PyTorch's store listens. */
static int free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof address;
    const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0 || bind(probe, (struct sockaddr *)&address, length) != 0 ||
        getsockname(probe, (struct sockaddr *)&address, &length) != 0) {
        die(EXIT_FAILURE, "cannot find a free port for MASTER_PORT: %s", strerror(errno));
    }
    close(probe);
    return ntohs(address.sin_port);
}

static void set_job_variables(int rank_count) {
    set("WORLD_SIZE", "%d", rank_count);
    set("LOCAL_WORLD_SIZE", "%d", rank_count);
    set("ROLE_WORLD_SIZE", "%d", rank_count);
    set("ROLE_NAME", "default");
    set("GROUP_RANK", "0");
    set("GROUP_WORLD_SIZE", "1");
    set("MASTER_ADDR", "127.0.0.1");
    set("TORCHELASTIC_RESTART_COUNT", "0");
    set("TORCHELASTIC_MAX_RESTARTS", "0");
    set("TORCHELASTIC_RUN_ID", "none");
    set("TORCHELASTIC_USE_AGENT_STORE", "False");
    if (!is_set("TORCH_NCCL_ASYNC_ERROR_HANDLING")) {
        set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    }
    if (rank_count > 1 && !is_set("OMP_NUM_THREADS")) {
        set("OMP_NUM_THREADS", "1");
    }
    if (!is_set("RONDO_SECRET")) {
        uint64_t secret[2];
        if (random_bytes(secret, sizeof secret) != RONDO_OK) {
            exit(EXIT_FAILURE); /* the library has said why */
        }
        set("RONDO_SECRET", "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    }
    if (!is_set("MASTER_PORT")) {
        set("MASTER_PORT", "%d", free_port());
    }
}

/* The ranks may change their working folder before they make a communicator. */
static void set_trace_folder(const char *folder) {
    char here[PATH_MAX];
    const bool is_relative = folder[0] != '/' && getcwd(here, sizeof here);
    set("RONDO_TRACE", "%s%s%s", is_relative ? here : "", is_relative ? "/" : "", folder);
}

static void narrow_to_one_gpu(int rank) {
    static const char name[] = "CUDA_VISIBLE_DEVICES";
    const char *list = getenv(name);
    int count = 0;
    if (!list || !*list) {
        if (cuda_driver_load(&count) != RONDO_OK || count == 0) {
            die(EXIT_FAILURE, "--share-gpus found no GPU");
        }
        set(name, "%d", rank % count);
        return;
    }
    for (const char *comma = list; comma; comma = strchr(comma + 1, ',')) {
        count++;
    }
    for (int skipped = 0; skipped < rank % count; skipped++) {
        list += strcspn(list, ",") + 1;
    }
    set(name, "%.*s", (int)strcspn(list, ","), list);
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
    set("RANK", "%d", rank);
    set("ROLE_RANK", "%d", rank);
    set("LOCAL_RANK", "%d", run->share_gpus ? 0 : rank);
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
    if (run.trace_folder) {
        set_trace_folder(run.trace_folder);
    }
    if (!run.rank_count) {
        execute(run.words);
    }
    set_job_variables(run.rank_count);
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

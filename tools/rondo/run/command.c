/* `rondo run`: a command with the drop-in preloaded, alone or as several local ranks. */
#include "gpu/driver.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/run/launch.h"
#include "rondo/traces.h"
#include "util/system.h"
#include "util/util.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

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
    char **command;
};

static bool parse_run(int argc, char **argv, struct run *run) {
    const struct flag flags[] = {{'n', "ranks", NUMBER("N", &run->rank_count, 1, MAX_LOCAL_RANKS),
                                  "start N local ranks, with the variables that torchrun sets"},
                                 {0, "share-gpus", SWITCH(&run->share_gpus),
                                  "show each rank one GPU, dealt in turn, and set LOCAL_RANK=0"},
                                 {0, "grace", NUMBER("SECONDS", &run->grace_seconds, 0, INT_MAX),
                                  "after a rank fails, the time from SIGTERM to SIGKILL (5)"},
                                 {0, "trace", TEXT("FOLDER", &run->trace_folder),
                                  "write a trace for each rank there, even for one that is killed"},
                                 {0}};
    if (!parse_flags(argc, argv, usage, flags, BEFORE_OPERANDS)) {
        return false;
    }
    run->command = argv + optind;
    if (!run->command[0]) {
        complain("no command to run; see --help");
    } else if (run->trace_folder && !*run->trace_folder) {
        complain("--trace needs a folder");
    } else if (run->share_gpus && !run->rank_count) {
        complain("--share-gpus needs -n");
    } else {
        return true;
    }
    return false;
}

static bool set_text(const char *name, const char *value) {
    if (setenv(name, value, 1) != 0) {
        complain("cannot set %s: %s", name, strerror(errno));
        return false;
    }
    return true;
}

static bool set_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    return set_text(name, text);
}

static bool is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

static bool prepend(const char *name, const char *item) {
    if (!is_set(name)) {
        return set_text(name, item);
    }
    char *list = NULL;
    if (asprintf(&list, "%s:%s", item, getenv(name)) < 0) {
        complain("out of memory");
        return false;
    }
    const bool done = set_text(name, list);
    free(list);
    return done;
}

/* The loader splits LD_PRELOAD at ' ' and ':', LD_LIBRARY_PATH at ':' and ';', with no quoting. */
static bool preload_drop_in(void) {
    char path[PATH_MAX];
    if (!drop_in_require(path)) {
        return false;
    }
    if (!strpbrk(path, " :")) {
        return prepend("LD_PRELOAD", path);
    }
    if (strpbrk(path, ":;")) {
        complain("cannot preload %s: move Rondo to a path with no ':' or ';'", path);
        return false;
    }
    path[strlen(path) - strlen("/" DROP_IN_NAME)] = '\0';
    return prepend("LD_LIBRARY_PATH", path) && prepend("LD_PRELOAD", DROP_IN_NAME);
}

/* Free on every interface, since that is where PyTorch's store listens. */
static bool set_free_port(const char *name) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const bool found = probe >= 0 && bind(probe, (struct sockaddr *)&address, length) == 0 &&
                       getsockname(probe, (struct sockaddr *)&address, &length) == 0;
    if (!found) {
        complain("cannot find a free port for %s: %s", name, strerror(errno));
    }
    descriptor_close(&probe);
    return found && set_number(name, ntohs(address.sin_port));
}

static bool set_secret(void) {
    uint64_t secret[2];
    if (random_bytes(secret, sizeof secret) != RONDO_OK) {
        return false;
    }
    char digits[2 * sizeof secret + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    return set_text("RONDO_SECRET", digits);
}

static bool set_job_variables(int rank_count) {
    static const struct {
        const char *name;
        const char *value; /* NULL for the rank count */
        bool keeps_users_value;
    } variables[] = {
        {"WORLD_SIZE", NULL, false},
        {"LOCAL_WORLD_SIZE", NULL, false},
        {"ROLE_WORLD_SIZE", NULL, false},
        {"ROLE_NAME", "default", false},
        {"GROUP_RANK", "0", false},
        {"GROUP_WORLD_SIZE", "1", false},
        {"MASTER_ADDR", "127.0.0.1", false},
        {"TORCHELASTIC_RESTART_COUNT", "0", false},
        {"TORCHELASTIC_MAX_RESTARTS", "0", false},
        {"TORCHELASTIC_RUN_ID", "none", false},
        {"TORCHELASTIC_USE_AGENT_STORE", "False", false},
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", true},
    };
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *name = variables[i].name;
        const char *value = variables[i].value;
        if (variables[i].keeps_users_value && is_set(name)) {
            continue;
        }
        if (!(value ? set_text(name, value) : set_number(name, rank_count))) {
            return false;
        }
    }
    return (rank_count == 1 || is_set("OMP_NUM_THREADS") || set_number("OMP_NUM_THREADS", 1)) &&
           (is_set("RONDO_SECRET") || set_secret()) &&
           (is_set("MASTER_PORT") || set_free_port("MASTER_PORT"));
}

/* The ranks may change their working folder before they make a communicator. */
static bool set_trace_folder(const char *folder) {
    char here[PATH_MAX];
    char path[2 * PATH_MAX];
    const bool is_relative = folder[0] != '/' && getcwd(here, sizeof here);
    snprintf(path, sizeof path, "%s%s%s", is_relative ? here : "", is_relative ? "/" : "", folder);
    return set_text("RONDO_TRACE", path);
}

static bool narrow_to_one_gpu(int rank) {
    static const char name[] = "CUDA_VISIBLE_DEVICES";
    const char *list = getenv(name);
    int count = 0;
    if (!list || !*list) {
        if (cuda_driver_load(&count) != RONDO_OK || count == 0) {
            complain("--share-gpus found no GPU");
            return false;
        }
        return set_number(name, rank % count);
    }
    for (const char *comma = list; comma; comma = strchr(comma + 1, ',')) {
        count++;
    }
    for (int skipped = 0; skipped < rank % count; skipped++) {
        list += strcspn(list, ",") + 1;
    }
    char gpu[128];
    snprintf(gpu, sizeof gpu, "%.*s", (int)strcspn(list, ","), list);
    return set_text(name, gpu);
}

static bool detach_stdin(void) {
    close(STDIN_FILENO);
    if (open("/dev/null", O_RDONLY) != STDIN_FILENO) {
        complain("cannot open /dev/null: %s", strerror(errno));
        return false;
    }
    return true;
}

static bool is_file(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode);
}

static bool names_its_interpreter(const char *script) {
    char start[2] = "";
    int file = open(script, O_RDONLY | O_CLOEXEC);
    const bool has_line = read(file, start, sizeof start) == 2 && memcmp(start, "#!", 2) == 0;
    descriptor_close(&file);
    return has_line;
}

/* A script that can run by itself does, since its first line may choose another Python. */
static int execute_script(char **command) {
    const char *script = command[0];
    if (names_its_interpreter(script)) {
        execv(script, command);
    }
    /* The word before the command is one of ours, and has been read. */
    command[-1] = "python3";
    execvp(command[-1], command - 1);
    const int error = errno;
    complain("cannot run %s with python3: %s", script,
             error == ENOENT ? "there is no python3 on PATH" : strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

/* Returns only after a failure, with the exit status. */
static int execute(char **command) {
    const char *name = command[0];
    if (fnmatch("*.py", name, 0) == 0 && is_file(name)) {
        return execute_script(command);
    }
    execvp(name, command);
    const int error = errno;
    if (error == ENOENT && !strchr(name, '/') && is_file(name)) {
        complain("cannot run %s: it is not on PATH; for the file here, write ./%s", name, name);
    } else {
        complain("cannot run %s: %s", name, strerror(error));
    }
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static int rank_main(int rank, void *context) {
    const struct run *run = context;
    const bool is_ready = set_number("RANK", rank) && set_number("ROLE_RANK", rank) &&
                          set_number("LOCAL_RANK", run->share_gpus ? 0 : rank) &&
                          (rank == 0 || detach_stdin()) &&
                          (!run->share_gpus || narrow_to_one_gpu(rank));
    return is_ready ? execute(run->command) : EXIT_FAILURE;
}

int run_command(int argc, char **argv) {
    struct run run = {.grace_seconds = 5};
    if (!parse_run(argc, argv, &run)) {
        return EXIT_USAGE;
    }
    if (!preload_drop_in() || (run.trace_folder && !set_trace_folder(run.trace_folder))) {
        return EXIT_FAILURE;
    }
    if (!run.rank_count) {
        return execute(run.command);
    }
    if (!set_job_variables(run.rank_count)) {
        return EXIT_FAILURE;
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

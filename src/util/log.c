#include "util/log.h"

#include "util/hash_table.h"
#include "util/status.h"
#include "util/util.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

enum {
    /* Under PIPE_BUF, so that lines from several ranks never mix in a pipe. */
    LINE_BYTES = STATUS_TEXT_BYTES + 128,
    REMEMBERED_TEXTS = 256
};

static const struct {
    const char *rondo;
    const char *nccl;
} level_names[] = {
    [LOG_ERROR] = {"error", "WARN"},
    [LOG_WARN] = {"warning", "WARN"},
    [LOG_INFO] = {"info", "INFO"},
    [LOG_TRACE] = {"trace", "TRACE"},
};

atomic_int log_threshold = LOG_WARN;
static atomic_int stderr_level = LOG_WARN;
static atomic_int nccl_level = LOG_OFF;
static atomic_int nccl_output = STDOUT_FILENO;

static pthread_mutex_t configure_lock = PTHREAD_MUTEX_INITIALIZER;
static char file_path[PATH_MAX];
static int file_descriptor = -1;
static pid_t process_with_banner;

/* A closed pipe or a file at its size limit raises a signal, which must not reach the user. */
static void write_without_signals(int descriptor, const char *line, size_t length) {
    sigset_t ours;
    sigset_t old_mask;
    sigset_t pending_before;
    sigemptyset(&ours);
    sigaddset(&ours, SIGPIPE);
    sigaddset(&ours, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &ours, &old_mask);
    sigpending(&pending_before);

    const ssize_t written = TEMP_FAILURE_RETRY(write(descriptor, line, length));
    if (written < 0 && (errno == EPIPE || errno == EFBIG)) {
        const int raised = errno == EPIPE ? SIGPIPE : SIGXFSZ;
        if (!sigismember(&pending_before, raised)) {
            const struct timespec no_wait = {0};
            sigemptyset(&ours);
            sigaddset(&ours, raised);
            sigtimedwait(&ours, NULL, &no_wait);
        }
    }
    pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
}

/* The first label of the host's name. */
static const char *host_name(struct utsname *system) {
    if (uname(system) != 0) {
        return "unknown";
    }
    system->nodename[strcspn(system->nodename, "./")] = '\0';
    return system->nodename;
}

static bool is_open_as(const struct stat *file, int descriptor) {
    struct stat other;
    return fstat(descriptor, &other) == 0 && file->st_dev == other.st_dev &&
           file->st_ino == other.st_ino;
}

static bool is_stderr(int descriptor) {
    struct stat file;
    return fstat(descriptor, &file) == 0 && is_open_as(&file, STDERR_FILENO);
}

static void write_line(enum log_level level, const char *text, bool to_stderr, bool to_nccl) {
    const int saved_errno = errno;
    struct utsname system;
    const char *host = host_name(&system);
    char line[LINE_BYTES];
    if (to_stderr) {
        snprintf(line, sizeof line, "Rondo %s [%s:%d]: %s\n", level_names[level].rondo, host,
                 getpid(), text);
        write_without_signals(STDERR_FILENO, line, strlen(line));
    }
    /* Where both outputs are one terminal or file, a line appears once. */
    const int output = nccl_output;
    if (to_nccl && !(to_stderr && is_stderr(output))) {
        snprintf(line, sizeof line, "%s:%d:%d [0] NCCL %s %s\n", host, getpid(), gettid(),
                 level_names[level].nccl, text);
        write_without_signals(output, line, strlen(line));
    }
    errno = saved_errno;
}

bool log_reaches_stderr(enum log_level level) {
    return (int)level <= stderr_level;
}

/* Once the table is full, no text counts as new: that bounds the noise. */
static bool is_new(const char *text) {
    static _Atomic uint64_t seen[REMEMBERED_TEXTS];
    const uint64_t hash = hash_text(text) | 1;
    for (size_t i = 0; i < COUNT_OF(seen); i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&seen[i], &found, hash)) {
            return true;
        }
        if (found == hash) {
            break;
        }
    }
    return false;
}

void log_write(enum log_level level, bool only_if_new, const char *format, ...) {
    char text[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!only_if_new || is_new(text)) {
        write_line(level, text, log_reaches_stderr(level), (int)level <= nccl_level);
    }
}

static bool expand_path(const char *pattern, char path[PATH_MAX]) {
    struct utsname system;
    size_t length = 0;
    for (const char *next = pattern; *next && length < PATH_MAX; next++) {
        char *end = path + length;
        const size_t room = PATH_MAX - length;
        if (next[0] == '%' && next[1] == 'h') {
            length += (size_t)snprintf(end, room, "%s", host_name(&system));
            next++;
        } else if (next[0] == '%' && next[1] == 'p') {
            length += (size_t)snprintf(end, room, "%d", getpid());
            next++;
        } else {
            length += (size_t)snprintf(end, room, "%c", *next);
            next += next[0] == '%' && next[1] == '%';
        }
    }
    return length < PATH_MAX;
}

/* Gives a descriptor, or -1 with errno set. A path is emptied only when it is first used. */
static int open_output(const char *pattern) {
    char path[PATH_MAX] = "";
    if (!expand_path(pattern, path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    if (strcmp(path, file_path) == 0) {
        return file_descriptor;
    }
    /* Opening /dev/stderr afresh would empty the file that it is redirected to. */
    struct stat file;
    if (stat(path, &file) == 0) {
        for (int standard = STDOUT_FILENO; standard <= STDERR_FILENO; standard++) {
            if (is_open_as(&file, standard)) {
                return standard;
            }
        }
    }
    const int opened = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666);
    if (opened < 0) {
        return -1;
    }
    if (file_descriptor < 0) {
        file_descriptor = opened;
    } else {
        /* Writers take no lock, so the number that they use must never be closed. */
        dup3(opened, file_descriptor, O_CLOEXEC);
        close(opened);
    }
    memcpy(file_path, path, sizeof file_path);
    return file_descriptor;
}

static void write_banner(const struct log_config *config) {
    const bool to_stderr = config->level >= LOG_INFO;
    const bool to_nccl = config->nccl_level != LOG_OFF;
    if ((!to_stderr && !to_nccl) || process_with_banner == getpid()) {
        return;
    }
    process_with_banner = getpid();
    char text[128];
    snprintf(text, sizeof text, "NCCL version 2.32.3 interface, served by Rondo %d.%d.%d",
             RONDO_VERSION_MAJOR, RONDO_VERSION_MINOR, RONDO_VERSION_PATCH);
    write_line(LOG_INFO, text, to_stderr, to_nccl);
}

void log_configure(const struct log_config *config) {
    pthread_mutex_lock(&configure_lock);
    const bool uses_file = config->nccl_level != LOG_OFF && config->nccl_file[0];
    const int output = uses_file ? open_output(config->nccl_file) : STDOUT_FILENO;
    const int cause = errno;
    nccl_output = output < 0 ? STDOUT_FILENO : output;
    stderr_level = config->level;
    nccl_level = config->nccl_level;
    log_threshold = config->level > config->nccl_level ? config->level : config->nccl_level;
    write_banner(config);
    pthread_mutex_unlock(&configure_lock);

    if (output < 0) {
        errno = cause;
        log_once(LOG_WARN, "cannot write to NCCL_DEBUG_FILE=%s: %m; using stdout",
                 config->nccl_file);
    }
}

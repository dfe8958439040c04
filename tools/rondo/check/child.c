#include "rondo/check/child.h"

#include "rondo/arguments.h"
#include "rondo/check/tester.h"
#include "rondo/run/launch.h"
#include "util/timeouts.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Its parent gets these signals too, and then stops it in good order. */
static _Noreturn void become_child(int socket, int log) {
    signal(SIGHUP, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    dup2(log, STDERR_FILENO);
    tester_serve(socket);
    _exit(EXIT_SUCCESS);
}

void child_start(struct child *child) {
    int sockets[2];
    const int log = memfd_create("rondo-check-log", MFD_CLOEXEC);
    if (log < 0 || fcntl(log, F_SETFL, O_APPEND) != 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0) {
        die(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
    }
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, the child would vanish with its status */
    fflush(NULL);
    const pid_t pid = fork_dependant(SIGKILL);
    if (pid < 0) {
        exit(EXIT_FAILURE);
    }
    if (pid == 0) {
        close(sockets[0]);
        become_child(sockets[1], log);
    }
    close(sockets[1]);
    *child = (struct child){.pid = pid, .socket = sockets[0], .log = log};
}

/* A process that is stuck in the driver can outlast SIGKILL, so even this wait has a limit. */
static bool await_end(struct child *child, int64_t deadline) {
    while (child->pid && waitpid(child->pid, &child->wait_status, WNOHANG) == 0) {
        if (clock_now() > deadline) {
            return false;
        }
        clock_sleep(POLL_PERIOD);
    }
    child->pid = 0;
    return true;
}

void child_stop(struct child *child) {
    if (!child->pid) {
        return;
    }
    shutdown(child->socket, SHUT_RDWR);
    if (!await_end(child, clock_now() + CHILD_ENDS_WITHIN)) {
        kill(child->pid, SIGKILL);
        await_end(child, clock_now() + CHILD_ENDS_WITHIN);
    }
}

static bool await_reply(const struct child *child, int64_t deadline) {
    struct pollfd socket = {.fd = child->socket, .events = POLLIN};
    for (int64_t now = clock_now(); now < deadline; now = clock_now()) {
        const struct timespec limit = clock_timespec(deadline - now);
        if (ppoll(&socket, 1, &limit, NULL) > 0) {
            return true;
        }
    }
    return false;
}

static void describe_end(struct child *child, int64_t deadline, struct reply *reply) {
    *reply = (struct reply){.outcome = OUTCOME_ENDED, .text = "its process ended"};
    if (!await_end(child, deadline)) {
        return;
    }
    const int status = child->wait_status;
    if (WIFSIGNALED(status)) {
        snprintf(reply->text, sizeof reply->text, "its process was ended by signal %d (%s)",
                 WTERMSIG(status), strsignal(WTERMSIG(status)));
    } else {
        snprintf(reply->text, sizeof reply->text, "its process exited with status %d",
                 WEXITSTATUS(status));
    }
}

void child_run(struct child *child, const struct test *test, int64_t deadline,
               struct reply *reply) {
    const int64_t began = clock_now();
    send(child->socket, test, sizeof *test, MSG_NOSIGNAL);
    if (!await_reply(child, deadline)) {
        *reply = (struct reply){.outcome = OUTCOME_NO_REPLY};
        snprintf(reply->text, sizeof reply->text, "it had not finished after %.1f s",
                 (double)(clock_now() - began) / (double)SECOND);
    } else if (recv(child->socket, reply, sizeof *reply, 0) != sizeof *reply) {
        describe_end(child, deadline, reply);
    }
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* The log writes "Rondo LEVEL [host:pid]: ", and before an error also "on rank N: ". */
static const char *skip_prefix(const char *line, const char *start, const char *end) {
    const char *found = starts_with(line, start) ? strstr(line, end) : NULL;
    return found ? found + strlen(end) : line;
}

static void take_line(const char *line, char messages[MESSAGES_BYTES]) {
    if (starts_with(line, "Rondo info [") || starts_with(line, "Rondo trace [")) {
        fprintf(stderr, "%s\n", line);
        return;
    }
    const char *text = skip_prefix(skip_prefix(line, "Rondo ", "]: "), "on rank ", ": ");
    const size_t used = strlen(messages);
    if (used + strlen(text) + 1 < MESSAGES_BYTES) {
        snprintf(messages + used, MESSAGES_BYTES - used, "%s\n", text);
    }
}

void child_read_messages(struct child *child, char messages[MESSAGES_BYTES]) {
    struct stat file;
    if (fstat(child->log, &file) != 0 || file.st_size <= child->log_read) {
        return;
    }
    const size_t bytes = (size_t)(file.st_size - child->log_read);
    char *text = allocate_or_die(bytes + 1, 1);
    if (pread(child->log, text, bytes, child->log_read) > 0) {
        char *rest = NULL;
        for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
            take_line(line, messages);
        }
    }
    child->log_read = file.st_size;
    free(text);
}

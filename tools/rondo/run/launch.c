/*
 * The launcher forks a supervisor, which forks the job. The job stays in the launcher's process
 * group, so that a terminal treats it as any other command. The supervisor adopts the job's orphans
 * and has no other descendants, so it knows just what to end, even after the launcher was killed.
 */
#include "rondo/run/launch.h"

#include "rondo/arguments.h"
#include "util/clock.h"
#include "util/process.h"
#include "util/system.h"
#include "util/util.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LAUNCHER_DIED SIGRTMIN
/* How often a job that is ending is looked at, since only a child's exit sends a signal. */
#define POLL_PERIOD (50 * MILLISECOND)

enum {
    STATUS_OF_SIGNAL = 128,
    FROM_TERMINAL = 1 /* the value with which the launcher passes on Ctrl-C and Ctrl-\ */
};

static const int forwarded_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

struct supervisor {
    const struct job *job;
    sigset_t awaited;
    sigset_t original_mask;
    pid_t launcher;
    pid_t job_group;
    pid_t *pids; /* 0 once reaped */
    int running;
    int status;
    bool was_asked_to_stop;
};

/* 0 if the process is gone. */
static pid_t parent_of(pid_t pid) {
    char path[32];
    char text[256];
    snprintf(path, sizeof path, "/proc/%ld/stat", (long)pid);
    file_read_start(path, text, sizeof text);
    /* The fields are: pid (name) state parent. A name may hold any character. */
    const char *name_end = strrchr(text, ')');
    const size_t to_parent = strlen(") S ");
    if (!name_end || strlen(name_end) <= to_parent) {
        return 0;
    }
    return (pid_t)strtol(name_end + to_parent, NULL, 10);
}

bool descends_from(pid_t pid, pid_t ancestor) {
    while (pid > 1) {
        pid = parent_of(pid);
        if (pid == ancestor) {
            return true;
        }
    }
    return false;
}

/* Signals this process's children, their children and so on. Gives how many were signalled. */
static int signal_descendants(int signal_number) {
    DIR *processes = process_owns_proc() ? opendir("/proc") : NULL;
    if (!processes) {
        return 0;
    }
    const pid_t self = getpid();
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (descends_from(pid, self) && kill(pid, signal_number) == 0) {
            count++;
        }
    }
    closedir(processes);
    return count;
}

static int exit_status(int wait_status) {
    return WIFSIGNALED(wait_status) ? STATUS_OF_SIGNAL + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

pid_t fork_dependant(int death_signal) {
    const pid_t parent = getpid();
    const pid_t pid = fork();
    if (pid < 0) {
        complain("cannot start a process: %s", strerror(errno));
    } else if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, death_signal);
        if (getppid() != parent) {
            _exit(EXIT_FAILURE);
        }
    }
    return pid;
}

static void start_job(struct supervisor *supervisor) {
    const struct job *job = supervisor->job;
    for (int index = 0; index < job->process_count; index++) {
        const pid_t pid = fork_dependant(SIGKILL);
        if (pid < 0) {
            supervisor->status = EXIT_FAILURE;
            return;
        }
        if (pid == 0) {
            sigprocmask(SIG_SETMASK, &supervisor->original_mask, NULL);
            exit(job->main(index, job->context));
        }
        supervisor->pids[index] = pid;
        supervisor->running++;
    }
}

static void record_exit(struct supervisor *supervisor, int index, int wait_status) {
    const long pid = supervisor->pids[index];
    const char *noun = supervisor->job->noun;
    supervisor->pids[index] = 0;
    supervisor->running--;
    if (supervisor->status != 0 || exit_status(wait_status) == 0) {
        return;
    }
    supervisor->status = exit_status(wait_status);
    /* Ctrl-C can end a process before the launcher has passed it on. */
    supervisor->was_asked_to_stop |= supervisor->status == STATUS_OF_SIGNAL + SIGINT;
    if (WIFSIGNALED(wait_status)) {
        complain("%s %d (pid %ld) was ended by signal %d (%s)", noun, index, pid,
                 WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    } else {
        complain("%s %d (pid %ld) exited with status %d", noun, index, pid, supervisor->status);
    }
}

/* Gives whether any descendant is left. */
static bool reap(struct supervisor *supervisor) {
    for (;;) {
        int wait_status = 0;
        const pid_t pid = waitpid(-1, &wait_status, WNOHANG);
        if (pid <= 0) {
            return pid == 0;
        }
        for (int index = 0; index < supervisor->job->process_count; index++) {
            if (supervisor->pids[index] == pid) {
                record_exit(supervisor, index, wait_status);
            }
        }
    }
}

static void forward(struct supervisor *supervisor, const siginfo_t *info) {
    const bool from_terminal =
        info->si_code == SI_QUEUE && info->si_value.sival_int == FROM_TERMINAL;
    supervisor->was_asked_to_stop |= info->si_signo != SIGUSR1 && info->si_signo != SIGUSR2;
    for (int index = 0; index < supervisor->job->process_count; index++) {
        const pid_t pid = supervisor->pids[index];
        /* The terminal has already signalled the whole of the job's group. */
        if (pid && !(from_terminal && getpgid(pid) == supervisor->job_group)) {
            kill(pid, info->si_signo);
        }
    }
}

/* Waits for one signal and acts on it. A NULL timeout is none. */
static void await_signal(struct supervisor *supervisor, const struct timespec *timeout) {
    siginfo_t info;
    const int signal_number = sigtimedwait(&supervisor->awaited, &info, timeout);
    if (signal_number > 0 && signal_number != SIGCHLD && signal_number != LAUNCHER_DIED) {
        forward(supervisor, &info);
    }
}

static bool launcher_lives(const struct supervisor *supervisor) {
    return getppid() == supervisor->launcher;
}

static void wait_out_grace(struct supervisor *supervisor, bool for_descendants) {
    const struct timespec period = clock_timespec(POLL_PERIOD);
    const int64_t deadline = clock_now() + supervisor->job->grace_seconds * SECOND;
    while (reap(supervisor) && (for_descendants || supervisor->running) &&
           launcher_lives(supervisor) && clock_now() < deadline) {
        await_signal(supervisor, &period);
    }
}

static void end_job(struct supervisor *supervisor) {
    if (supervisor->was_asked_to_stop) {
        /* They all have the user's signal: a second one would cut their clean-up short. */
        wait_out_grace(supervisor, false);
    }
    signal_descendants(SIGTERM);
    wait_out_grace(supervisor, true);
    /* Over and over, since a process may fork between our look and its death. */
    while (reap(supervisor) && signal_descendants(SIGKILL) > 0) {
        clock_sleep(POLL_PERIOD);
    }
}

static int supervise(struct supervisor *supervisor) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    supervisor->pids = allocate_or_die((size_t)supervisor->job->process_count, sizeof(pid_t));
    start_job(supervisor);
    /* Outside the job's group, it gets each signal once. Nothing about stderr may stop it. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);

    while (supervisor->running && supervisor->status == 0 && launcher_lives(supervisor)) {
        await_signal(supervisor, NULL);
        reap(supervisor);
    }
    if (supervisor->running || supervisor->status != 0) {
        end_job(supervisor);
    }
    free(supervisor->pids);
    return supervisor->status;
}

static int relay_signals(pid_t supervisor, const sigset_t *awaited) {
    int wait_status = 0;
    while (waitpid(supervisor, &wait_status, WNOHANG) == 0) {
        siginfo_t info;
        const int signal_number = sigwaitinfo(awaited, &info);
        if (signal_number < 0 || signal_number == SIGCHLD) {
            continue;
        }
        if (info.si_code == SI_KERNEL && (signal_number == SIGINT || signal_number == SIGQUIT)) {
            sigqueue(supervisor, signal_number, (union sigval){.sival_int = FROM_TERMINAL});
        } else {
            kill(supervisor, signal_number);
        }
    }
    return exit_status(wait_status);
}

int launch(const struct job *job) {
    struct supervisor supervisor = {.job = job, .launcher = getpid(), .job_group = getpgrp()};
    sigemptyset(&supervisor.awaited);
    for (size_t i = 0; i < COUNT_OF(forwarded_signals); i++) {
        sigaddset(&supervisor.awaited, forwarded_signals[i]);
    }
    sigaddset(&supervisor.awaited, SIGCHLD);
    sigaddset(&supervisor.awaited, LAUNCHER_DIED);
    /* If our parent left SIGCHLD ignored, children would vanish with their statuses. */
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &supervisor.awaited, &supervisor.original_mask);
    fflush(NULL);

    const pid_t pid = fork_dependant(LAUNCHER_DIED);
    if (pid == 0) {
        _exit(supervise(&supervisor));
    }
    return pid < 0 ? EXIT_FAILURE : relay_signals(pid, &supervisor.awaited);
}

/* The process that moves the test clock. It learns from the kernel when all threads wait. */
#include "support/clock.h"

#include "support/harness.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SECOND INT64_C(1000000000)

enum {
    MOST_THREADS = 4096,
    /* In nanoseconds. A wait ends this late at most, so that threads can share a jump. */
    RESOLUTION = 250000,
    FAST_FORWARD_JUMPS = 200,
    /* Nanoseconds of real time between two looks at threads that are busy. */
    SHORTEST_PAUSE = 20000,
    LONGEST_PAUSE = 1000000
};

struct thread {
    int id;
    int status_file;
    char state;
    long switches;
    long switches_when_blocked;
};

static struct thread threads[MOST_THREADS];
static int thread_count;
static int last_id_seen; /* every thread of the case with an id up to this one is in `threads` */
static int id_limit;     /* at which ids wrap round */
static int load_file;

static int open_thread_file(int id, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", id, id, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool read_text(int file, char *text, size_t capacity) {
    const ssize_t length = pread(file, text, capacity - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static const char *field(const char *status, const char *name) {
    const char *found = strstr(status, name);
    if (!found) {
        test_skip("the test clock needs the context switches in /proc/PID/status");
    }
    return found + strlen(name);
}

/* Returns false if the thread has ended. */
static bool read_status(struct thread *thread) {
    char status[8192];
    if (!read_text(thread->status_file, status, sizeof status)) {
        return false;
    }
    thread->state = *field(status, "\nState:\t");
    thread->switches = strtol(field(status, "\nvoluntary_ctxt_switches:"), NULL, 10) +
                       strtol(field(status, "\nnonvoluntary_ctxt_switches:"), NULL, 10);
    return thread->state != 'Z';
}

/*
 * A thread that is preempted on its way into a wait already reads as asleep, though it may find
 * that it need not wait. The kernel shows its system call only once it has left the run queue.
 */
static bool is_blocked(struct thread *thread) {
    if (thread->switches_when_blocked == thread->switches) {
        return true;
    }
    char call[256] = "";
    const int file = open_thread_file(thread->id, "syscall");
    if (file >= 0) {
        read_text(file, call, sizeof call);
        close(file);
    }
    if (strstr(call, "running")) {
        return false;
    }
    thread->switches_when_blocked = thread->switches;
    return true;
}

static void forget(struct thread *thread) {
    close(thread->status_file);
    test_clock->deadlines[thread->id] = 0;
    *thread = threads[--thread_count];
}

/* Whether every known thread is asleep or stopped, and, if `again`, has not run since last time. */
static bool known_threads_wait(bool again) {
    for (int i = 0; i < thread_count; i++) {
        struct thread *thread = &threads[i];
        const long switches = thread->switches;
        if (!read_status(thread)) {
            forget(thread);
            return false;
        }
        if (!strchr("ST", thread->state) ||
            (again ? thread->switches != switches : !is_blocked(thread))) {
            /* It is likely to be busy at the next look too, which can then end at once. */
            const struct thread busy = *thread;
            *thread = threads[0];
            threads[0] = busy;
            return false;
        }
    }
    return true;
}

/* Returns true if `id` is a live thread of the case that was not known. */
static bool adopt(int id) {
    if (id == 0 || id == getpid() || getpgid(id) != getpgrp()) {
        return false;
    }
    for (int i = 0; i < thread_count; i++) {
        if (threads[i].id == id) {
            return false;
        }
    }
    CHECK(thread_count < MOST_THREADS);
    struct thread thread = {
        .id = id, .status_file = open_thread_file(id, "status"), .switches_when_blocked = -1};
    if (!read_status(&thread)) {
        close(thread.status_file);
        return false;
    }
    threads[thread_count++] = thread;
    return true;
}

static int newest_id(void) {
    char load[128];
    CHECK(read_text(load_file, load, sizeof load));
    return (int)strtol(strrchr(load, ' '), NULL, 10);
}

static int read_id_limit(void) {
    char text[32];
    const int file = open("/proc/sys/kernel/pid_max", O_RDONLY | O_CLOEXEC);
    CHECK(read_text(file, text, sizeof text));
    close(file);
    return (int)strtol(text, NULL, 10);
}

/*
 * TCP delays acknowledgements by real time, and a busy kernel may put off a delivery. So we hurry
 * the first and wait for both, unless packets are really being lost.
 */
static bool is_at_rest(_Atomic int64_t *entry) {
    const int process = (int)syscall(SYS_pidfd_open, (int)(*entry >> 32), 0);
    const int socket = (int)syscall(SYS_pidfd_getfd, process, (int)*entry, 0);
    struct tcp_info info = {0};
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0) {
        setsockopt(socket, IPPROTO_TCP, TCP_QUICKACK, &(int){1}, sizeof(int));
    } else {
        *entry = 0;
    }
    close(socket);
    close(process);
    return info.tcpi_unacked == 0 || info.tcpi_retransmits > 0 || info.tcpi_state == TCP_CLOSE;
}

static bool connections_are_at_rest(void) {
    bool all_are = true;
    for (int i = 0; i < MOST_CONNECTIONS; i++) {
        all_are &= test_clock->connections[i] == 0 || is_at_rest(&test_clock->connections[i]);
    }
    return all_are;
}

/*
 * Threads cannot be read all at one instant. But if two passes find that none has run in between,
 * then all were waiting at once, and none was starting another while we looked for new ones.
 */
static bool all_threads_wait(void) {
    if (!known_threads_wait(false)) {
        return false;
    }
    int id = last_id_seen;
    bool found_new = false;
    /* An unknown thread may start another and end before we come to its id, so we ask again. */
    for (int newest = newest_id(); id != newest; newest = newest_id()) {
        while (id != newest) {
            id = (id + 1) % id_limit;
            found_new |= adopt(id);
        }
    }
    if (found_new || !connections_are_at_rest() || !known_threads_wait(true)) {
        return false;
    }
    last_id_seen = id;
    return true;
}

/* A stopped thread misses its deadline, and is woken once it has been continued. */
static int64_t deadline_of(const struct thread *thread) {
    const int64_t deadline = test_clock->deadlines[thread->id];
    return deadline != 0 && thread->state == 'S' ? deadline : INT64_MAX;
}

/* Returns false if no thread has a time limit. */
static bool jump(void) {
    int64_t earliest = INT64_MAX;
    for (int i = 0; i < thread_count; i++) {
        const int64_t deadline = deadline_of(&threads[i]);
        earliest = deadline < earliest ? deadline : earliest;
    }
    if (earliest == INT64_MAX) {
        return false;
    }
    if (earliest >= test_clock->now) {
        const int64_t soonest = test_clock->now + test_clock->shortest_jump;
        test_clock->now = earliest < soonest ? soonest : (earliest / RESOLUTION + 1) * RESOLUTION;
    }
    for (int i = 0; i < thread_count; i++) {
        if (deadline_of(&threads[i]) < test_clock->now) {
            syscall(SYS_tkill, threads[i].id, TEST_CLOCK_SIGNAL);
        }
    }
    return true;
}

static _Noreturn void move_clock_until_end_of(pid_t child) {
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    prctl(PR_SET_TIMERSLACK, 1);
    load_file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (newest_id() == 0) {
        test_skip("the test clock needs the last process id in /proc/loadavg");
    }
    id_limit = read_id_limit();
    last_id_seen = child;
    adopt(child);

    int status;
    long pause = SHORTEST_PAUSE;
    while (waitpid(child, &status, WNOHANG) != child) {
        if (all_threads_wait() && jump()) {
            pause = SHORTEST_PAUSE;
        } else if (pause < LONGEST_PAUSE) {
            pause += pause / 4;
        }
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = pause}, NULL);
    }
    if (WIFSIGNALED(status)) {
        raise(WTERMSIG(status));
    }
    CHECK(WIFEXITED(status));
    _exit(WEXITSTATUS(status));
}

static int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void interrupt_wait(int signal_number) {
    (void)signal_number;
}

void test_clock_start(void) {
    struct test_clock *clock = mmap(NULL, sizeof *clock, PROT_READ | PROT_WRITE,
                                    MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(clock != MAP_FAILED);
    clock->now = read_clock(CLOCK_MONOTONIC) / RESOLUTION * RESOLUTION;
    clock->wall_offset = read_clock(CLOCK_REALTIME) - clock->now;
    test_clock = clock;
    CHECK(sigaction(TEST_CLOCK_SIGNAL, &(struct sigaction){.sa_handler = interrupt_wait}, NULL) ==
          0);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child != 0) {
        move_clock_until_end_of(child);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

double test_clock_milliseconds(void) {
    CHECK_THAT(test_clock, "only a CASE_ON_CLOCK may measure time");
    return (double)test_clock->now / 1e6;
}

void check_elapsed(const char *file, int line, double since, double least, double most) {
    const double elapsed = test_clock_milliseconds() - since;
    if (elapsed < least || elapsed > most) {
        test_fail(file, line, "it took %.2f ms on the test clock, not %g to %g", elapsed, least,
                  most);
    }
}

void test_clock_fast_forward(int seconds) {
    CHECK_THAT(test_clock, "only a CASE_ON_CLOCK may fast-forward");
    test_clock->shortest_jump = seconds * SECOND / FAST_FORWARD_JUMPS;
    nanosleep(&(struct timespec){.tv_sec = seconds}, NULL);
    test_clock->shortest_jump = 0;
}

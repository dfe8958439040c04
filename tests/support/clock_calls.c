/*
 * These stand in front of libc's functions that read the clock or wait with a time limit, so the
 * library needs no hook. On real time they pass each call on, to a sanitizer if there is one.
 *
 * On the test clock, a thread posts its deadline and waits in the real function for as long as it
 * takes. Real events wake it as usual, and clock.c interrupts it when the deadline has passed.
 *
 * TEST_WALL_CLOCK_AHEAD=SECONDS sets a process's real wall clock ahead, which no namespace can do.
 */
#undef _FORTIFY_SOURCE
#include "support/clock.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define EXPORTED __attribute__((visibility("default")))

enum {
    /* A thread that reads the same time so often is spinning until it changes. */
    MOST_EQUAL_READINGS = 1000
};

/* clang-format off */
#define FUNCTIONS(X)                                                                               \
    X(clock_gettime) X(nanosleep) X(clock_nanosleep) X(usleep) X(sched_yield) X(poll) X(ppoll)     \
    X(epoll_wait) X(syscall) X(sem_clockwait) X(pthread_cond_clockwait) X(setsockopt)
/* clang-format on */
#define DECLARE(name) __typeof__(name) *(name);
#define LOOK_UP(name) *(void **)&real.name = dlsym(RTLD_NEXT, #name);

static struct { FUNCTIONS(DECLARE) } real;
static long wall_seconds_ahead;

struct test_clock *test_clock;

__attribute__((constructor)) static void find_real_functions(void) {
    FUNCTIONS(LOOK_UP)
    const char *ahead = getenv("TEST_WALL_CLOCK_AHEAD");
    wall_seconds_ahead = ahead ? strtol(ahead, NULL, 10) : 0;
}

/* A shared library's constructor may call one of them before ours has run. */
#define REAL(name) (real.name ? real.name : (find_real_functions(), real.name))

static int64_t nanoseconds(const struct timespec *time) {
    return time->tv_sec * SECOND + time->tv_nsec;
}

static struct timespec timespec_of(int64_t time) {
    return (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
}

static int64_t after(int64_t duration) {
    return test_clock->now + duration;
}

static int64_t at(clockid_t clock, const struct timespec *time) {
    return nanoseconds(time) - (clock == CLOCK_REALTIME ? test_clock->wall_offset : 0);
}

static void mask_signal(int how, const uint64_t *mask, uint64_t *before) {
    REAL(syscall)(SYS_rt_sigprocmask, how, mask, before, sizeof *mask);
}

/* Returns the signal mask to restore. The library's threads block every signal. */
static uint64_t begin_wait(int64_t deadline) {
    uint64_t mask;
    mask_signal(SIG_UNBLOCK, &(uint64_t){UINT64_C(1) << (TEST_CLOCK_SIGNAL - 1)}, &mask);
    test_clock->deadlines[gettid()] = deadline;
    return mask;
}

static void end_wait(uint64_t mask) {
    test_clock->deadlines[gettid()] = 0;
    mask |= UINT64_C(1) << (TEST_CLOCK_SIGNAL - 1); /* one that comes late must interrupt nothing */
    mask_signal(SIG_SETMASK, &mask, NULL);
}

/*
 * Repeats `call`, which has no time limit, while it is interrupted before the deadline. If `result`
 * is then TIMED_OUT, the deadline has passed. A signal that comes too early is sent again.
 */
#define TIMED_OUT (-2)
#define WAIT_UNTIL(deadline, result, call)                                                         \
    do {                                                                                           \
        const int64_t until = (deadline);                                                          \
        const uint64_t mask = begin_wait(until);                                                   \
        while (((result) = (call)) == -1 && errno == EINTR) {                                      \
            if (test_clock->now > until) {                                                         \
                (result) = TIMED_OUT;                                                              \
                break;                                                                             \
            }                                                                                      \
        }                                                                                          \
        end_wait(mask);                                                                            \
    } while (0)

static int sleep_until(int64_t deadline) {
    const int error = errno;
    long result;
    WAIT_UNTIL(deadline, result, REAL(syscall)(SYS_ppoll, NULL, 0, NULL, NULL, 0));
    errno = error;
    return 0;
}

static long fail_if_timed_out(long result) {
    if (result == TIMED_OUT) {
        errno = ETIMEDOUT;
        return -1;
    }
    return result;
}

static void post_connection(int64_t entry) {
    for (int i = 0; i < MOST_CONNECTIONS; i++) {
        int64_t found = 0;
        if (atomic_compare_exchange_strong(&test_clock->connections[i], &found, entry) ||
            found == entry) {
            return;
        }
    }
    abort();
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */

EXPORTED int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!test_clock || (clock != CLOCK_MONOTONIC && clock != CLOCK_REALTIME)) {
        const int result = REAL(clock_gettime)(clock, time);
        time->tv_sec += clock == CLOCK_REALTIME ? wall_seconds_ahead : 0;
        return result;
    }
    static _Thread_local int64_t last_reading;
    static _Thread_local int equal_readings;
    equal_readings = last_reading == test_clock->now ? equal_readings + 1 : 0;
    if (equal_readings == MOST_EQUAL_READINGS) {
        sleep_until(last_reading);
    }
    last_reading = test_clock->now;
    equal_readings %= MOST_EQUAL_READINGS;
    *time = timespec_of(last_reading + (clock == CLOCK_REALTIME ? test_clock->wall_offset : 0));
    return 0;
}

/* A thread that yields is waiting, and the clock would never move if it stayed ready to run. */
EXPORTED int sched_yield(void) {
    return test_clock ? sleep_until(after(0)) : REAL(sched_yield)();
}

EXPORTED int nanosleep(const struct timespec *duration, struct timespec *left) {
    return test_clock ? sleep_until(after(nanoseconds(duration))) : REAL(nanosleep)(duration, left);
}

EXPORTED int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
                             struct timespec *left) {
    if (!test_clock) {
        return REAL(clock_nanosleep)(clock, flags, time, left);
    }
    return sleep_until(flags & TIMER_ABSTIME ? at(clock, time) : after(nanoseconds(time)));
}

EXPORTED int usleep(useconds_t microseconds) {
    return test_clock ? sleep_until(after(microseconds * INT64_C(1000)))
                      : REAL(usleep)(microseconds);
}

static int poll_for(struct pollfd *files, nfds_t count, int64_t limit) {
    int ready;
    WAIT_UNTIL(after(limit), ready, REAL(poll)(files, count, -1));
    return ready == TIMED_OUT ? REAL(poll)(files, count, 0) : ready;
}

EXPORTED int poll(struct pollfd *files, nfds_t count, int milliseconds) {
    return test_clock && milliseconds > 0 ? poll_for(files, count, milliseconds * MILLISECOND)
                                          : REAL(poll)(files, count, milliseconds);
}

/* This is what _FORTIFY_SOURCE makes of poll. */
int fortified_poll(struct pollfd *files, nfds_t count, int milliseconds) __asm__("__poll_chk");
EXPORTED int fortified_poll(struct pollfd *files, nfds_t count, int milliseconds) {
    return poll(files, count, milliseconds);
}

EXPORTED int ppoll(struct pollfd *files, nfds_t count, const struct timespec *limit,
                   const sigset_t *signals) {
    return test_clock && limit && nanoseconds(limit) > 0
               ? poll_for(files, count, nanoseconds(limit))
               : REAL(ppoll)(files, count, limit, signals);
}

EXPORTED int epoll_wait(int poller, struct epoll_event *events, int capacity, int milliseconds) {
    if (!test_clock || milliseconds <= 0) {
        return REAL(epoll_wait)(poller, events, capacity, milliseconds);
    }
    int ready;
    WAIT_UNTIL(after(milliseconds * MILLISECOND), ready,
               REAL(epoll_wait)(poller, events, capacity, -1));
    return ready == TIMED_OUT ? 0 : ready;
}

/* Returns false unless the system call is a futex wait with a time limit. */
static bool find_futex_deadline(long number, const long *arguments, int64_t *deadline) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): that is how a system call takes a pointer */
    const struct timespec *time = (const struct timespec *)arguments[3];
    const int operation = (int)arguments[1];
    if (number == SYS_futex && (operation & FUTEX_CMD_MASK) == FUTEX_WAIT && time) {
        *deadline = after(nanoseconds(time));
    } else if (number == SYS_futex && (operation & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET && time) {
        *deadline = at(operation & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC, time);
#ifdef SYS_futex_waitv
    } else if (number == SYS_futex_waitv && time) {
        *deadline = at((clockid_t)arguments[4], time);
#endif
    } else {
        return false;
    }
    return true;
}

EXPORTED long syscall(long number, ...) {
    long given[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) {
        given[i] = va_arg(list, long);
    }
    va_end(list);
    int64_t deadline;
    if (!test_clock || !find_futex_deadline(number, given, &deadline)) {
        return REAL(syscall)(number, given[0], given[1], given[2], given[3], given[4], given[5]);
    }
    long result;
    WAIT_UNTIL(deadline, result,
               REAL(syscall)(number, given[0], given[1], given[2], NULL, given[4], given[5]));
    return fail_if_timed_out(result);
}

EXPORTED int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *time) {
    if (!test_clock) {
        return REAL(sem_clockwait)(semaphore, clock, time);
    }
    int result;
    WAIT_UNTIL(at(clock, time), result, sem_wait(semaphore));
    return (int)fail_if_timed_out(result);
}

/* No signal ends this wait. It wakes each millisecond of real time, as a spurious wake-up may. */
EXPORTED int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                                    clockid_t clock, const struct timespec *time) {
    if (!test_clock) {
        return REAL(pthread_cond_clockwait)(condition, mutex, clock, time);
    }
    const int64_t deadline = at(clock, time);
    const uint64_t mask = begin_wait(deadline);
    struct timespec now;
    REAL(clock_gettime)(CLOCK_MONOTONIC, &now);
    const struct timespec soon = timespec_of(nanoseconds(&now) + MILLISECOND);
    const int error = REAL(pthread_cond_clockwait)(condition, mutex, CLOCK_MONOTONIC, &soon);
    end_wait(mask);
    return error == ETIMEDOUT && test_clock->now <= deadline ? 0 : error;
}

/* Whoever makes a TCP connection sets an option on it. The clock then waits for its packets. */
EXPORTED int setsockopt(int socket, int level, int option, const void *value, socklen_t length) {
    if (test_clock && level == IPPROTO_TCP && option == TCP_NODELAY) {
        post_connection((int64_t)getpid() << 32 | socket);
    }
    return REAL(setsockopt)(socket, level, option, value, length);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

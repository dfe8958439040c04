/*
 * The test clock. A case that is listed as CASE_ON_CLOCK runs on it, with every process that it
 * forks. It stands still while any of their threads can run, and when all of them wait, it jumps
 * to the earliest time limit. So work takes no time on it, however loaded the machine is, and
 * waiting takes almost none in reality. A sleep ends only when all other threads have done what
 * they can.
 *
 * It does not reach the kernel's own timers (TCP's retries, timerfd, timer_create), a GPU, or
 * programs that the case executes. It races ahead while a case waits for one of those.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* The same in every process of the case. It fails the case unless that runs on the test clock. */
double test_clock_milliseconds(void);

/* Fails unless the test clock has moved by `least` to `most` milliseconds from `since`. */
#define CHECK_ELAPSED(since, least, most) check_elapsed(__FILE__, __LINE__, since, least, most)
void check_elapsed(const char *file, int line, double since, double least, double most);

/*
 * Sleeps for minutes or hours in 200 jumps. Each thread's time limits are met only at the next
 * jump, as on a machine that is suspended in between.
 */
void test_clock_fast_forward(int seconds);

/* ---- For the harness, and between clock.c and clock_calls.c ---- */

/*
 * The caller must have one thread, and a process group to itself. The call returns in a new child
 * process. The caller stays behind to move the clock, and ends as that child does.
 */
void test_clock_start(void);

#define TEST_CLOCK_SIGNAL SIGURG

enum {
    MOST_CONNECTIONS = 1024,
    MOST_THREAD_IDS = 1 << 22 /* the kernel's PID_MAX_LIMIT */
};

/* In shared memory. Times are nanoseconds, and only the process that moves the clock writes `now`.
 */
struct test_clock {
    _Atomic int64_t now;
    _Atomic int64_t shortest_jump;
    int64_t wall_offset;
    _Atomic int64_t connections[MOST_CONNECTIONS]; /* process id << 32 | descriptor, or 0 */
    _Atomic int64_t deadlines[MOST_THREAD_IDS];    /* by thread id; 0 outside a timed wait */
};

/* NULL while this process runs on real time. */
extern struct test_clock *test_clock;

/* Every other test relies on the harness and on the test clock. */
#include "support/capture.h"
#include "support/expect.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* ---- The harness ---- */

static void passes(void) {
}

static void passes_not(void) {
    _exit(1);
}

static void hangs(void) {
    test_report_progress();
    pause();
}

static int run_inner(char *first, char *second) {
    static const struct test_case cases[] = {CASE(passes), CASE(passes_not), CASE(hangs)};
    char *argv[] = {"inner", first, second};
    const struct capture capture = capture_begin(STDOUT_FILENO);
    const int status = RUN_CASES(cases, second ? 3 : 2, argv);
    fflush(stdout);
    capture_end(capture);
    return status;
}

static void a_selector_is_the_whole_name_of_a_case(void) {
    CHECK_EQUAL(run_inner("passes", NULL), 0);
    CHECK_EQUAL(run_inner("passes_not", NULL), 1);
    CHECK_EQUAL(run_inner("pass", NULL), 1);
    CHECK_EQUAL(run_inner("passes", "was_renamed"), 1);
}

static void a_hang_fails(void) {
    setenv("TEST_CASE_SECONDS", "1", 1);
    CHECK_EQUAL(run_inner("hangs", NULL), 1);
}

/* ---- The test clock ---- */

enum {
    DAY = 86400,
    DAY_MS = DAY * 1000
};

static struct timespec tomorrow(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    time.tv_sec += DAY;
    return time;
}

#define CHECK_TAKES_A_DAY(condition)                                                               \
    do {                                                                                           \
        const double began = test_clock_milliseconds();                                            \
        const struct timespec end __attribute__((unused)) = tomorrow();                            \
        CHECK(condition);                                                                          \
        CHECK_ELAPSED(began, DAY_MS, DAY_MS + 1);                                                  \
    } while (0)

static void every_kind_of_wait_ends_on_time(void) {
    const struct timespec day = {.tv_sec = DAY};
    CHECK_TAKES_A_DAY(nanosleep(&day, NULL) == 0);
    CHECK_TAKES_A_DAY(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == 0);
    CHECK_TAKES_A_DAY(poll(NULL, 0, DAY_MS) == 0);
    CHECK_TAKES_A_DAY(ppoll(NULL, 0, &day, NULL) == 0);
    CHECK_TAKES_A_DAY(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, DAY_MS) == 0);
    int word = 0;
    CHECK_TAKES_A_DAY(syscall(SYS_futex, &word, FUTEX_WAIT, 0, &day, NULL, 0) &&
                      errno == ETIMEDOUT);
    CHECK_TAKES_A_DAY(
        syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, 0, &end, NULL, FUTEX_BITSET_MATCH_ANY) &&
        errno == ETIMEDOUT);
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    CHECK_TAKES_A_DAY(sem_clockwait(&semaphore, CLOCK_MONOTONIC, &end) && errno == ETIMEDOUT);
}

static void a_condition_variable_times_out(void) {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    const double began = test_clock_milliseconds();
    const struct timespec end = tomorrow();
    pthread_mutex_lock(&mutex);
    while (pthread_cond_clockwait(&condition, &mutex, CLOCK_MONOTONIC, &end) != ETIMEDOUT) {
    }
    pthread_mutex_unlock(&mutex);
    CHECK_ELAPSED(began, DAY_MS, DAY_MS + 1);
}

/* Each process works a little and starts the next, so the clock has to find every one in time. */
static void work_in_a_chain_of_processes(int count, int done) {
    for (; count > 0; count--) {
        for (const clock_t began = clock(); clock() - began < CLOCKS_PER_SEC / 1000;) {
        }
        if (fork() != 0) {
            _exit(0);
        }
    }
    CHECK(write(done, "", 1) == 1);
    _exit(0);
}

static void work_takes_no_time(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    const double began = test_clock_milliseconds();
    if (fork() == 0) {
        work_in_a_chain_of_processes(50, ends[1]);
    }
    CHECK_EQUAL(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, 1), 1);
    CHECK_ELAPSED(began, 0, 0);
}

static void spinning_counts_as_waiting(void) {
    const double began = test_clock_milliseconds();
    while (test_clock_milliseconds() < began + 5) {
        sched_yield();
    }
    for (const struct timespec first = tomorrow(); tomorrow().tv_nsec == first.tv_nsec;) {
    }
    CHECK_ELAPSED(began, 5, 6);
}

static void a_stopped_process_wakes_once_it_is_continued(void) {
    const double began = test_clock_milliseconds();
    const pid_t child = fork();
    if (child == 0) {
        sleep_milliseconds(20);
        CHECK_ELAPSED(began, 110, 111);
        _exit(0);
    }
    sleep_milliseconds(10);
    kill(child, SIGSTOP);
    sleep_milliseconds(100);
    kill(child, SIGCONT);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_selector_is_the_whole_name_of_a_case),
        CASE(a_hang_fails),
        CASE_ON_CLOCK(every_kind_of_wait_ends_on_time),
        CASE_ON_CLOCK(a_condition_variable_times_out),
        CASE_ON_CLOCK(work_takes_no_time),
        CASE_ON_CLOCK(spinning_counts_as_waiting),
        CASE_ON_CLOCK(a_stopped_process_wakes_once_it_is_continued),
    };
    return RUN_CASES(cases, argc, argv);
}

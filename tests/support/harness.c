#include "support/harness.h"

#include "support/clock.h"

#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CASE_SECONDS = 120
};

void test_fail(const char *file, int line, const char *format, ...) {
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, text);
    _exit(1);
}

void test_skip(const char *reason) {
    fprintf(stderr, "skipped: %s\n", reason);
    _exit(TEST_SKIPPED);
}

void check_equal(const char *file, int line, const char *what, long long actual,
                 long long expected) {
    if (actual != expected) {
        test_fail(file, line, "%s is %lld, not %lld", what, actual, expected);
    }
}

void check_contains(const char *file, int line, const char *text, const char *part) {
    if (!text || !strstr(text, part)) {
        test_fail(file, line, "\"%s\" is not in \"%s\"", part, text ? text : "(null)");
    }
}

static atomic_bool *has_progressed; /* shared with every process of the case */

void test_report_progress(void) {
    atomic_store_explicit(has_progressed, true, memory_order_relaxed);
}

static void interrupt_wait(int signal_number) {
    (void)signal_number;
}

/* Returns false if the case hangs. Otherwise it stays a zombie, so its id cannot be reused. */
static bool await_end(pid_t child, siginfo_t *end) {
    const char *seconds = getenv("TEST_CASE_SECONDS");
    struct sigaction before;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt_wait}, &before) == 0);
    bool has_ended;
    do {
        alarm(seconds ? (unsigned)strtoul(seconds, NULL, 10) : CASE_SECONDS);
        has_ended = waitid(P_PID, (id_t)child, end, WEXITED | WNOWAIT) == 0;
    } while (atomic_exchange(has_progressed, false) && !has_ended);
    alarm(0);
    sigaction(SIGALRM, &before, NULL);
    return has_ended;
}

static int run_case(const struct test_case *test) {
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (test->is_on_test_clock) {
            test_clock_start();
        }
        test->run();
        exit(0);
    }
    siginfo_t end;
    const bool has_ended = await_end(child, &end);
    kill(-child, SIGKILL);
    waitpid(child, NULL, 0);
    if (has_ended && end.si_code == CLD_EXITED) {
        return end.si_status;
    }
    fprintf(stderr, "%s\n", has_ended ? strsignal(end.si_status) : "timed out");
    return 1;
}

static bool names_are_left_out(int argc, char **argv) {
    return argc == 1 || strcmp(argv[1], "--except") == 0;
}

static bool is_selected(const char *name, int argc, char **argv) {
    bool is_named = false;
    for (int i = 1; i < argc; i++) {
        is_named |= strcmp(name, argv[i]) == 0;
    }
    return is_named != names_are_left_out(argc, argv);
}

static bool has_case(const struct test_case *cases, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(cases[i].name, name) == 0) {
            return true;
        }
    }
    fprintf(stderr, "There is no case %s. The cases are:\n", name);
    for (size_t i = 0; i < count; i++) {
        fprintf(stderr, "  %s\n", cases[i].name);
    }
    return false;
}

int run_cases(const struct test_case *cases, size_t count, int argc, char **argv) {
    for (int i = 1 + names_are_left_out(argc, argv); i < argc; i++) {
        if (!has_case(cases, count, argv[i])) {
            return 1;
        }
    }
    has_progressed = mmap(NULL, sizeof *has_progressed, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(has_progressed != MAP_FAILED);
    /* Ports open only where a test asks, and only on loopback or in a namespace of its own. */
    setenv("RONDO_NETWORK", "0", 0);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    int passed = 0;
    int failed = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_selected(cases[i].name, argc, argv)) {
            continue;
        }
        const int status = run_case(&cases[i]);
        const char *verdict = "skip";
        if (status == 0) {
            verdict = "ok";
            passed++;
        } else if (status != TEST_SKIPPED) {
            verdict = "FAIL";
            failed++;
        }
        printf("%-4s %s\n", verdict, cases[i].name);
    }
    if (failed) {
        return 1;
    }
    return passed ? 0 : TEST_SKIPPED;
}

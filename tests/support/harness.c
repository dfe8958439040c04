#include "support/harness.h"

#include "support/clock.h"

#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static int run_case(const struct test_case *test) {
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const char *seconds = getenv("TEST_CASE_SECONDS");
        alarm(seconds ? (unsigned)strtoul(seconds, NULL, 10) : CASE_SECONDS);
        if (test->is_on_test_clock) {
            test_clock_start();
        }
        test->run();
        exit(0);
    }
    /* The child stays a zombie until its group is killed, so that the id cannot be reused. */
    siginfo_t info;
    CHECK(waitid(P_PID, (id_t)child, &info, WEXITED | WNOWAIT) == 0);
    kill(-child, SIGKILL);
    waitpid(child, NULL, 0);
    if (info.si_code == CLD_EXITED) {
        return info.si_status;
    }
    fprintf(stderr, "%s\n", info.si_status == SIGALRM ? "timed out" : strsignal(info.si_status));
    return 1;
}

static bool is_selected(const char *name, int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (strcmp(name, argv[i]) == 0) {
            return true;
        }
    }
    return argc == 1;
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
    for (int i = 1; i < argc; i++) {
        if (!has_case(cases, count, argv[i])) {
            return 1;
        }
    }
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

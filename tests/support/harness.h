/*
 * A test program lists its cases and calls RUN_CASES. Each case runs in a process group of its own
 * under a guard against hangs, and whatever it started is ended with it. Arguments select cases by
 * their whole names, or leave them out if the first is --except. One that names no case fails the
 * program.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct test_case {
    const char *name;
    void (*run)(void);
    bool is_on_test_clock;
};

#define CASE(function) CASE_ON_CLOCK_IF(false, function)
/* It runs on the test clock: see clock.h. */
#define CASE_ON_CLOCK(function) CASE_ON_CLOCK_IF(true, function)
#define CASE_ON_CLOCK_IF(condition, function)                                                      \
    { #function, function, condition }

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define RUN_CASES(cases, argc, argv) run_cases(cases, LENGTH(cases), argc, argv)

/* The exit status for main: 0, 1 if a case failed, or 77 if every case was skipped. */
int run_cases(const struct test_case *cases, size_t count, int argc, char **argv);

_Noreturn void test_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
_Noreturn void test_skip(const char *reason);

/* A long case calls it now and then, so that a slow machine is not taken for a hang. */
void test_report_progress(void);

enum {
    TEST_SKIPPED = 77
};

#define CHECK_THAT(condition, ...)                                                                 \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)
#define CHECK_EQUAL(actual, expected)                                                              \
    check_equal(__FILE__, __LINE__, #actual, (long long)(actual), (long long)(expected))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, (text), (part))

void check_equal(const char *file, int line, const char *what, long long actual,
                 long long expected);
void check_contains(const char *file, int line, const char *text, const char *part);

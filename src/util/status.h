/* Errors. Whoever first sees a failure words it with fail(); callers only pass the status up. */
#pragma once

#include "rondo.h"

enum {
    STATUS_TEXT_BYTES = 2048
};

/* Logs the message as a warning and makes it the last error. */
void status_report(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

/* Makes `text` the last error without logging it: for an error that was reported before. */
void status_remember(const char *text);

/* Macros, so that compilers and analysers see which status comes back. */
#define fail(status, ...) (status_report(__VA_ARGS__), (status))
#define fail_errno(format, ...) fail(RONDO_ERROR_SYSTEM, format ": %m", ##__VA_ARGS__)
#define fail_no_memory(what) fail(RONDO_ERROR_SYSTEM, "out of memory for %s", (what))

#define RETURN_IF_FAILED(call)                                                                     \
    do {                                                                                           \
        const rondo_status status_of_call = (call);                                                \
        if (status_of_call != RONDO_OK) {                                                          \
            return status_of_call;                                                                 \
        }                                                                                          \
    } while (0)

static inline rondo_status check_not_null(const void *argument, const char *name) {
    return argument ? RONDO_OK : fail(RONDO_ERROR_ARGUMENT, "%s is NULL", name);
}

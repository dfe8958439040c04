/*
 * Each rank of `rondo check` leaves the driver and the communicator under test to a child process.
 * So it can report whatever happens to that child, and a launcher sees no death.
 */
#pragma once

#include "rondo/check/test.h"
#include "util/clock.h"

#include <sys/types.h>

/* How long a child has to end by itself, and then to end after SIGKILL. */
#define CHILD_ENDS_WITHIN SECOND

enum {
    MESSAGES_BYTES = 8192
};

struct child {
    pid_t pid; /* 0 once it has ended */
    int wait_status;
    int socket;
    int log; /* a file that is its stderr */
    off_t log_read;
};

/* The caller has no other threads. */
void child_start(struct child *child);

/* The reply says so too if the child has ended, or has not replied by `deadline`. */
void child_run(struct child *child, const struct test *test, int64_t deadline, struct reply *reply);

/*
 * Appends the lines that it has written to stderr since the last call, without the log's prefix and
 * as far as they fit. What is logged below the level of warnings goes on to this process's stderr.
 */
void child_read_messages(struct child *child, char messages[MESSAGES_BYTES]);

/* A signal handler may call this. */
void child_stop(struct child *child);

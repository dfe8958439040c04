/*
 * One rank of `rondo check`. The ranks have their children run each test at the same time, and then
 * share the results over a host communicator. So they all take the same decisions.
 */
#pragma once

#include "rondo/check/child.h"
#include "util/text.h"

/* Parts of the time limit, in percent. */
enum {
    TEST_PERCENT = 16, /* for one test, but for those that start the driver or the communicator */
    SHARING_PERCENT = 3
};

/* What every rank learns of each rank's latest test. */
struct result {
    enum outcome outcome;
    enum path path;
    enum host_cause cause;
    int64_t time;
    int64_t elapsed; /* since the check began */
};

struct check {
    int64_t time_limit;
    size_t max_bytes; /* if the user gave none, 0 until the devices are known */
    int64_t began;

    int rank;
    int rank_count;
    struct child child;
    rondo_comm *comm;             /* NULL until it is made, and after it has failed */
    struct location own_location; /* only its host is known */
    struct location *locations;

    const char *stage;
    int64_t stage_ends; /* as an elapsed time */
    struct reply reply; /* to the latest test */
    struct result *results;
    int64_t elapsed; /* the most of any rank, after the latest test */

    char messages[MESSAGES_BYTES];
    struct text failure; /* on rank 0, what has been printed of it. Its first line is the cause */
};

static inline int64_t check_percent(const struct check *check, int percent) {
    return check->time_limit / 100 * percent;
}

static inline bool check_is_on_gpus(const struct check *check) {
    return check->locations[0].device != RONDO_DEVICE_HOST;
}

/* Those that give a bool give false once the check has failed, which rank 0 has then reported. */

/* Runs a test on this rank alone. */
bool check_run_alone(struct check *check, enum test_kind kind);

/* Makes the host communicator, out of the launcher's variables. */
bool check_connect(struct check *check);

/* All ranks call these. */
bool check_run(struct check *check, const struct test *test);
bool check_all_gather(struct check *check, const void *own, void *all, size_t bytes);
bool check_broadcast(struct check *check, void *data, size_t bytes);
void check_report_warnings(struct check *check);

/* The longest time of the latest test. */
int64_t check_slowest(const struct check *check);

/* "rank 3 (host gpu7, GPU 3)" */
struct text check_name_rank(const struct check *check, int rank);

/* Reports a failure, or adds a line to that report. */
void check_fail(struct check *check, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Adds to this rank's warnings. */
void check_warn(struct check *check, const char *format, ...) __attribute__((format(printf, 2, 3)));

#include "rondo/check/check.h"

#include "rondo/arguments.h"
#include "rondo/check/report.h"
#include "rondo/run/variables.h"
#include "util/util.h"

#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/wait.h>

enum {
    MOST_FAILURES_SHOWN = 4
};

/* ---- Failures and warnings ---- */

void check_fail(struct check *check, const char *format, ...) {
    char line[STATUS_TEXT_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (check->rank == 0 && check->failure.length == 0) {
        report_stage(check->stage, false, "%s", line);
    } else if (check->rank == 0) {
        report_detail("%s", line);
    }
    text_add(&check->failure, "%s\n", line);
}

void check_warn(struct check *check, const char *format, ...) {
    char line[REPLY_TEXT_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    const size_t used = strlen(check->messages);
    snprintf(check->messages + used, MESSAGES_BYTES - used, "%s\n", line);
}

struct text check_name_rank(const struct check *check, int rank) {
    struct text text = {0};
    text_add(&text, "rank %d", rank);
    const struct location *location = check->locations ? &check->locations[rank] : NULL;
    if (location && location->device != RONDO_DEVICE_HOST) {
        text_add(&text, " (host %s, GPU %d)", location->host, location->device);
    } else if (location) {
        text_add(&text, " (host %s)", location->host);
    }
    return text;
}

static void describe_test(const struct check *check, const struct test *test, struct text *text) {
    static const char *const activities[] = {
        [TEST_READ_LAUNCHER] = "reading the settings and the launcher's variables",
        [TEST_PRINT_MACHINE] = "describing the machine",
        [TEST_OPEN_DEVICE] = "opening its device",
        [TEST_JOIN] = "making the communicator",
        [TEST_OUTRUN_VICTIM] = "starting the last all-reduces",
        [TEST_DIE] = "as the one to be killed",
        [TEST_SURVIVE] = "after the kill"};
    if (test->kind == TEST_EXCHANGE) {
        text_add(text, "exchanging %s with %s", size_text(test->bytes).string,
                 check_name_rank(check, test->peer).string);
    } else if (test->kind == TEST_REDUCE) {
        text_add(text, "in %s of %s of %s (%s)%s", kind_table[test->collective].name,
                 size_text(test->bytes).string, type_table[test->type].name, op_names[test->op],
                 test->uses_rondo_memory ? " from ncclMemAlloc" : "");
    } else {
        text_add(text, "%s", activities[test->kind]);
    }
}

/* Empty if the test passed. */
static struct text describe_failure(const struct check *check, const struct test *test) {
    struct text text = {0};
    if (check->reply.outcome != OUTCOME_PASSED) {
        text_add(&text, "%s, ", check_name_rank(check, check->rank).string);
        describe_test(check, test, &text);
        text_add(&text, ": %s", check->reply.text);
    }
    return text;
}

/* ---- The host communicator ---- */

static bool succeeded(struct check *check, rondo_status status) {
    if (status == RONDO_OK) {
        return true;
    }
    check_fail(check, "the ranks cannot reach each other: %s", rondo_last_error());
    if (check->comm) {
        rondo_comm_abort(check->comm);
        check->comm = NULL;
    }
    return false;
}

/* The other ranks may wait for their children until `deadline`. */
static double seconds_to_wait(const struct check *check, int64_t deadline) {
    const int64_t left = max_time(0, deadline - clock_now());
    return (double)(left + check_percent(check, SHARING_PERCENT)) / (double)SECOND;
}

/* The child has the user's settings. This one only carries results, so it is plain and quiet. */
bool check_connect(struct check *check) {
    variable_set("RONDO_INIT_TIMEOUT", "%.1f",
                 seconds_to_wait(check, check->began + check->stage_ends));
    variable_set("RONDO_LOG", "error");
    variable_set("NCCL_DEBUG", "NONE");
    variable_set("NCCL_COMM_BLOCKING", "1");
    variable_set("NCCL_NET", "Socket");
    unsetenv("RONDO_TRACE");
    unsetenv("NCCL_PROXY_PROFILE");
    check->results = allocate_or_die((size_t)check->rank_count, sizeof *check->results);
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = "rondo check";
    return succeeded(check,
                     rondo_comm_create_from_environment(&check->comm, RONDO_DEVICE_HOST, &config));
}

bool check_all_gather(struct check *check, const void *own, void *all, size_t bytes) {
    return succeeded(check, rondo_all_gather(check->comm, own, all, bytes, RONDO_UINT8, NULL));
}

bool check_broadcast(struct check *check, void *data, size_t bytes) {
    return succeeded(check, rondo_broadcast(check->comm, data, data, bytes, RONDO_UINT8, 0, NULL));
}

/* Gives what all ranks have to rank 0, which frees it. Otherwise it gives NULL. */
static void *gather(struct check *check, const void *own, size_t bytes) {
    void *all = check->rank == 0 ? allocate_or_die((size_t)check->rank_count, bytes) : NULL;
    if (!succeeded(check, rondo_gather(check->comm, own, all, bytes, RONDO_UINT8, 0, NULL))) {
        free(all);
        return NULL;
    }
    return all;
}

void check_report_warnings(struct check *check) {
    child_read_messages(&check->child, check->messages);
    char(*all)[MESSAGES_BYTES] =
        check->comm ? gather(check, check->messages, MESSAGES_BYTES) : NULL;
    if (check->rank == 0) {
        report_warnings(all ? all : &check->messages, all ? check->rank_count : 1,
                        check->failure.string);
    }
    free(all);
}

/* ---- Tests ---- */

static void run_in_child(struct check *check, const struct test *test, int64_t deadline) {
    if (test->kind == TEST_NOTHING) {
        check->reply = (struct reply){0};
        return;
    }
    child_run(&check->child, test, deadline, &check->reply);
    if (check->reply.outcome == OUTCOME_NO_REPLY && deadline == check->began + check->stage_ends) {
        const size_t used = strlen(check->reply.text);
        snprintf(check->reply.text + used, REPLY_TEXT_BYTES - used,
                 ", when the stage's part of --time-limit ran out");
    }
    const int status = check->child.wait_status;
    const bool was_killed = !check->child.pid && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (test->kind == TEST_DIE && was_killed) {
        check->reply.outcome = OUTCOME_PASSED;
    }
}

bool check_run_alone(struct check *check, enum test_kind kind) {
    const struct test test = {.kind = kind};
    run_in_child(check, &test, check->began + check->stage_ends);
    if (check->reply.outcome != OUTCOME_PASSED) {
        struct text text = {0};
        describe_test(check, &test, &text);
        check_fail(check, "%s: %s", text.string, check->reply.text);
    }
    return check->reply.outcome == OUTCOME_PASSED;
}

/* Most ranks only pass an error on, so those that point at the cause come first. */
static void report_failures(struct check *check, const struct text *own) {
    struct text *all = gather(check, own, sizeof *own);
    int count = 0;
    for (int outcome = OUTCOME_ENDED; all && outcome > OUTCOME_PASSED; outcome--) {
        for (int rank = 0; rank < check->rank_count; rank++) {
            if ((int)check->results[rank].outcome == outcome && count++ < MOST_FAILURES_SHOWN) {
                check_fail(check, "%s", all[rank].string);
            }
        }
    }
    if (count > MOST_FAILURES_SHOWN) {
        check_fail(check, "and %d more ranks", count - MOST_FAILURES_SHOWN);
    }
    free(all);
}

bool check_run(struct check *check, const struct test *test) {
    int64_t deadline = check->began + check->stage_ends;
    if (test->kind > TEST_JOIN) {
        deadline = min_time(deadline, clock_now() + check_percent(check, TEST_PERCENT));
    }
    run_in_child(check, test, deadline);
    const struct text failure = describe_failure(check, test);
    const struct reply *reply = &check->reply;
    const struct result own = {reply->outcome, reply->path, reply->cause, reply->time,
                               clock_now() - check->began};
    rondo_comm_set_timeout(check->comm, seconds_to_wait(check, deadline));
    if (!check_all_gather(check, &own, check->results, sizeof own)) {
        if (failure.length) {
            check_fail(check, "%s", failure.string);
        }
        return false;
    }
    bool has_passed = true;
    for (int rank = 0; rank < check->rank_count; rank++) {
        has_passed &= check->results[rank].outcome == OUTCOME_PASSED;
        check->elapsed = max_time(check->elapsed, check->results[rank].elapsed);
    }
    /* A rank that was started late takes on the deadlines of the first. */
    check->began = min_time(check->began, clock_now() - check->elapsed);
    if (!has_passed) {
        report_failures(check, &failure);
    }
    return has_passed;
}

int64_t check_slowest(const struct check *check) {
    int64_t slowest = 0;
    for (int rank = 0; rank < check->rank_count; rank++) {
        slowest = max_time(slowest, check->results[rank].time);
    }
    return slowest;
}

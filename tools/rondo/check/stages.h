/* The stages of `rondo check`. All ranks run each, and rank 0 reports it. False if it failed. */
#pragma once

#include "rondo/check/check.h"
#include "util/util.h"

bool stage_start(struct check *check);
bool stage_pairs(struct check *check);
bool stage_hashes(struct check *check);
bool stage_speed(struct check *check);

/* It ends the communicator under test, so it comes last. */
bool stage_kill(struct check *check);

/* ---- Timed sizes grow for as long as calls are quick, so a slow path takes no longer ---- */

#define FIRST_TIMED_BYTES (64 * KIB)
#define QUICK_CALL (20 * MILLISECOND)
#define TIMED_SERIES (10 * MILLISECOND)

enum {
    SIZE_FACTOR = 8,
    MOST_TIMED_CALLS = 200
};

static inline int calls_in_series(int64_t call_time) {
    return (int)max_time(1, min_time(MOST_TIMED_CALLS, TIMED_SERIES / call_time));
}

/* Makes the test the next of its series, given how long its calls took. False at the end. */
static inline bool next_timed_size(const struct check *check, struct test *test, int64_t time) {
    if (test->bytes >= check->max_bytes ||
        (test->bytes >= FIRST_TIMED_BYTES && time > QUICK_CALL)) {
        return false;
    }
    const size_t larger = max_size(FIRST_TIMED_BYTES, test->bytes * SIZE_FACTOR);
    test->bytes = min_size(check->max_bytes, larger);
    test->timed_calls = calls_in_series(time * SIZE_FACTOR);
    return true;
}

/* A byte in a nanosecond is a gigabyte in a second. */
static inline double gigabytes_per_second(size_t bytes, int64_t time) {
    return (double)bytes / (double)time;
}

/* The report of `rondo check`. Only rank 0 calls these. */
#pragma once

#include "rondo/check/child.h"
#include "util/text.h"

/* "8 B", "64 KiB" and so on. */
struct text size_text(size_t bytes);

/* "0.004", "3.14", "31.4" or "314". */
struct text speed_text(double speed);

/* A stage's first line. */
void report_stage(const char *stage, bool has_passed, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A further line of the same stage. */
void report_detail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* `messages` has the lines of each rank. It leaves out repeats, and those that `shown` holds. */
void report_warnings(char (*messages)[MESSAGES_BYTES], int rank_count, const char *shown);

/* The benchmark's output: nccl-tests' table, and JSON. Only the first worker writes. */
#pragma once

#include "rondo/bench/library.h"

#include <stdio.h>

struct result {
    bool is_measured;
    double microseconds;
    size_t wrong;
};

struct row {
    struct workload workload;
    int iterations;
    struct result results[MAX_LIBRARIES][PLACEMENT_COUNT];
};

/* Bytes a rank. */
struct footprint {
    double proportional;
    double resident;
    double device;
};

/* What a communicator costs. */
struct setup_row {
    int library;
    double first_milliseconds;
    double median_milliseconds;
    struct footprint memory;
    double further_device_bytes; /* of a second communicator */ /* on the rank that takes most */
    size_t wrong;
};

struct report {
    const struct options *options;
    int library_count;
    FILE *table; /* either may be NULL */
    FILE *json;
    int json_results;
    size_t wrong;
    int timed_results; /* the first library's, over which the next two are summed */
    double bus_bandwidth_sum;
    double log_speedup_sum;
};

void report_begin(struct report *report, struct library *const *libraries, int library_count);
void report_end(struct report *report);

void report_headings(const struct report *report);
void report_row(struct report *report, const struct row *row);
void report_totals(const struct report *report);

void report_setup_headings(const struct report *report);
void report_setup_row(struct report *report, const struct setup_row *row);

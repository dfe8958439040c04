/* The forms in which an analysis is written. */
#pragma once

#include "rondo/analyze/comparison.h"

#include <stdio.h>

/* Columns: member of struct figures, key in JSON and CSV. */
#define FOR_EACH_FIGURE(X)                                                                         \
    X(step, "step_ns")                                                                             \
    X(communication, "communication_ns")                                                           \
    X(computation, "computation_ns")                                                               \
    X(overlap, "overlap_ns")                                                                       \
    X(others, "others_ns")                                                                         \
    X(host_calls, "cpu_communication_calls")                                                       \
    X(device_calls, "gpu_communication_calls")                                                     \
    X(copies, "copies_ns")                                                                         \
    X(host_wait, "host_wait_ns")                                                                   \
    X(idle, "idle_ns")

typedef void report_writer(FILE *file, struct analysis *analysis);

/* With more ranks, or steps of all ranks, the table is a summary unless the user asks for all of
 * it. */
enum {
    MOST_RANKS_IN_FULL = 8,
    MOST_STEPS_IN_FULL = 1000
};

void write_table(FILE *file, struct analysis *analysis);
void write_summary(FILE *file, struct analysis *analysis);
void write_csv(FILE *file, struct analysis *analysis);
void write_json(FILE *file, struct analysis *analysis);

typedef void comparison_writer(FILE *file, const struct comparison *comparison);

void write_comparison_table(FILE *file, const struct comparison *comparison);
void write_comparison_csv(FILE *file, const struct comparison *comparison);
void write_comparison_json(FILE *file, const struct comparison *comparison);

/* Needs the ranks' spans. */
void write_html(FILE *file, struct analysis *analysis);

/* Reads the inputs again. A failure goes to the analysis's errors. */
void write_merged(FILE *file, struct analysis *analysis);

/* Gzips if the path ends in .gz, and never overwrites a trace. A failure goes to the errors. */
void write_to_path(const char *path, report_writer *write, struct analysis *analysis);

/* The forms in which an analysis is written. */
#pragma once

#include "rondo/analyze/analysis.h"

#include <stdio.h>

/* Columns: member of struct figures, key in JSON and CSV. */
#define FOR_EACH_FIGURE(X)                                                                         \
    X(step, "step_ns")                                                                             \
    X(communication, "communication_ns")                                                           \
    X(computation, "computation_ns")                                                               \
    X(overlap, "overlap_ns")                                                                       \
    X(others, "others_ns")                                                                         \
    X(host_calls, "cpu_communication_calls")                                                       \
    X(device_calls, "gpu_communication_calls")

typedef void report_writer(FILE *file, struct analysis *analysis);

void write_table(FILE *file, struct analysis *analysis);
void write_csv(FILE *file, struct analysis *analysis);
void write_json(FILE *file, struct analysis *analysis);

/* Needs the ranks' spans. */
void write_html(FILE *file, struct analysis *analysis);

/* Reads the inputs again. A failure goes to the analysis's errors. */
void write_merged(FILE *file, struct analysis *analysis);

/* Gzips if the path ends in .gz, and never overwrites a trace. A failure goes to the errors. */
void write_to_path(const char *path, report_writer *write, struct analysis *analysis);

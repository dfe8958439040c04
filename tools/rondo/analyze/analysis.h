/* From paths to everything that a report shows. */
#ifndef RONDO_ANALYZE_ANALYSIS_H
#define RONDO_ANALYZE_ANALYSIS_H

#include "rondo/analyze/kinds.h"

/* Adds a file, or the files under a folder. The analysis starts as zeros. */
void analysis_add_path(struct analysis *analysis, const char *path);

uint64_t analysis_bytes(const struct analysis *analysis);

/* Returns false if there are errors. Only a timeline needs the spans. */
bool analysis_run(struct analysis *analysis, const struct patterns *patterns, bool keeps_spans);

void analysis_free(struct analysis *analysis);

/* The stages of analysis_run, once the files are read. */
void number_ranks(struct analysis *analysis);
void compare_ranks(struct analysis *analysis);
void add_bandwidths(struct analysis *analysis);
void add_findings(struct analysis *analysis);

#endif

/* The passes that turn the ranks of the files into the ranks of one job. */
#pragma once

#include "rondo/analyze/formats/format.h"

/* ---- names.c: what a file's path tells ---- */

const char *base_name(const char *path);

/* From rank3.json, rank_3/trace.json and the like; or UNKNOWN. */
int rank_in_path(const char *path);

/* As above, or else the last number in the name, which is how PyTorch names its dumps. */
int rank_of_dump(const char *path);

/* What is the same in the paths of one process's recordings, to be freed; or NULL. */
char *recorder_of_path(const char *path);

/* What kind of file it is, and how to make a trace of it; or NULL for no known other kind. */
const char *advice_for_path(const char *path);

/* ---- join.c ---- */

/* The ranks are sorted by number. Leaves one of each, with all of its recordings. */
void join_recordings(struct analysis *analysis);

/* ---- members.c ---- */

/* Finds the transfers' peers and XLA's replica groups, which needs every rank's number. */
void find_members(struct analysis *analysis);

static inline struct interval wall_time(const struct trace *trace) {
    return (struct interval){add_times(trace->first_time, trace->base_time),
                             add_times(trace->last_time, trace->base_time)};
}

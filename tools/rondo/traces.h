/* Turns rings into traces, on behalf of ranks that are hung or were killed. */
#ifndef RONDO_TRACES_H
#define RONDO_TRACES_H

#include <stdbool.h>

struct trace_tally {
    int written; /* rings */
    int failed;
};

/* Both say on stderr what they wrote, and what they could not. */

/* For each ring in `folder` whose process is gone. Those rings are then removed. */
struct trace_tally traces_recover(const char *folder);

/* `path` is any file that a live process has open. Only a ring is looked at. */
void traces_dump(const char *path, struct trace_tally *tally);

#endif

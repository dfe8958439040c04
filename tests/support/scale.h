/* Jobs of 64 ranks on 16 hosts. TEST_LONG=1 adds the cases and placements that take too long for
 * CI. */
#pragma once

#include "support/ranks.h"

enum {
    SCALE_RANKS = 64,
    SCALE_HOSTS = 16
};

bool scale_is_long(void);

/* Skips the case unless it is. */
void scale_require_long(void);

/*
 * Gives the job its size and its hosts, which are network namespaces, and runs it. Ranks lie in
 * blocks of four. A long run then deals them out in turn, and runs the job again.
 */
void scale_run(struct job job);

/* For a body: the process id of any rank. */
int scale_pid_of(int rank);

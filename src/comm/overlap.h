/* A group's queues run side by side, so this looks for memory that one writes and another uses. */
#ifndef RONDO_COMM_OVERLAP_H
#define RONDO_COMM_OVERLAP_H

#include "exec/task.h"

/* What it takes for a group whose buffers overlap to come out right. */
struct remedy {
    char *saved_inputs;    /* which sends now read; free it once they are done */
    bool runs_local_first; /* the queues that need no peer must end before the others start */
};

/*
 * Refuses an overlap that has no remedy. Transfers with oneself must be paired. With a NULL
 * `remedy` it only checks, and touches no buffer.
 */
rondo_status overlap_resolve(const struct task_queue *queues, size_t queue_count,
                             struct remedy *remedy);

#endif

/* A sweep advances lanes of host tasks side by side. */
#ifndef RONDO_COMM_SWEEP_H
#define RONDO_COMM_SWEEP_H

#include "comm/task.h"
#include "util/backoff.h"

struct sweep {
    struct task **lanes; /* the running task of each; the owner provides the room */
    size_t lane_count;

    /* After an error, its text is the thread's last error. The sweep is done with the task. */
    void (*end_task)(struct sweep *sweep, struct task *task, rondo_status status);
    /* Whether no more lanes can be added until one of these advances. */
    bool (*is_settled)(const struct sweep *sweep);

    struct backoff backoff;
    bool is_waiting; /* so `backoff` is valid */
};

/* Starts the tasks from `first` on as a new lane. */
void sweep_add_lane(struct sweep *sweep, struct task *first);

/* Likewise, unless their lane is running: then they go at its end. */
void sweep_append(struct sweep *sweep, struct task *first);

/* Gives every lane one look. A lane that fails is dropped. False if none got further. */
bool sweep_advance(struct sweep *sweep);

/* After a look that found nothing. It sleeps for no longer than `limit`. */
void sweep_pause(struct sweep *sweep, int64_t limit);

#endif

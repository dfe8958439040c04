/* Progress advances queues of host tasks side by side, on whichever thread calls it. */
#ifndef RONDO_PROGRESS_PROGRESS_H
#define RONDO_PROGRESS_PROGRESS_H

#include "exec/executor.h"
#include "util/backoff.h"

struct progress {
    struct queue_list queues; /* the first task of each is running */

    /* The task has left its queue. After an error, its text is the thread's last error. */
    void (*end_task)(struct progress *progress, struct task_queue *queue, struct task *task,
                     rondo_status status);
    /* Whether no more tasks can come until one of these advances. */
    bool (*is_settled)(const struct progress *progress);

    struct backoff backoff;
    bool is_waiting; /* so `backoff` is valid */
};

static inline bool progress_is_done(const struct progress *progress) {
    return TAILQ_EMPTY(&progress->queues);
}

/* Starts a queue that is in no list. It leaves `queues` again once it is empty. */
void progress_start_queue(struct progress *progress, struct task_queue *queue);

/* Adds the task to a queue that is running, or else empty. An empty queue may be all zeros. */
void progress_append(struct progress *progress, struct task_queue *queue, struct task *task);

/* Gives every queue one look. If a task fails, so do those behind it. False if none got further. */
bool progress_advance(struct progress *progress);

/* After a look that found nothing. It sleeps for no longer than `limit`. */
void progress_pause(struct progress *progress, int64_t limit);

#endif

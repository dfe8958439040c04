/*
 * A task is an operation in a group or a request. A queue holds one rank's collectives, its sends
 * to one rank, its receives from one, or its one-sided calls. The tasks of a queue run in order,
 * and queues run side by side. In a group, a tagged transfer has a queue to itself.
 */
#pragma once

#include "exec/host/executor.h"

#include <sys/queue.h>

struct task {
    struct executor *executor;
    struct operation operation;
    TAILQ_ENTRY(task) link;

    /* In a group. The sends and receives of an uneven collective all have that call's. */
    enum kind called_as;
    size_t call; /* it grows from each call to the next */

    rondo_request *request; /* or NULL */
    double timeout;         /* in a request: the communicator's when that was made */
    int64_t waited_since;   /* when it was first part of a long wait, or 0 */

    /* For a tagged transfer. */
    TAILQ_ENTRY(task) in_matcher;
    bool is_matched;
    struct traced_operation *traced; /* its span, which is open; or NULL */
};

TAILQ_HEAD(task_list, task);

struct task_queue {
    struct task_list tasks;
    TAILQ_ENTRY(task_queue) link;

    /* Of the first task, while it runs on the host. */
    struct host_schedule schedule;
    struct host_run run;
};

TAILQ_HEAD(queue_list, task_queue);

/* A queue that is in a list is never empty. */
static inline struct task *queue_first(const struct task_queue *queue) {
    return TAILQ_FIRST(&queue->tasks);
}

static inline struct executor *queue_executor(const struct task_queue *queue) {
    return queue_first(queue)->executor;
}

/* For collectives, for sends to each rank, for receives, and last for one-sided calls. */
static inline size_t queue_count_for(int rank_count) {
    return 2 + 2 * (size_t)rank_count;
}

static inline size_t queue_number(enum kind kind, int peer, int rank_count) {
    if (!kind_is_transfer(kind)) {
        return 0;
    }
    return 1 + (size_t)peer + (kind == KIND_RECV ? (size_t)rank_count : 0);
}

static inline size_t queue_number_of(const struct operation *operation, int rank_count) {
    return UNLIKELY(operation->is_one_sided)
               ? queue_count_for(rank_count) - 1
               : queue_number(operation->kind, operation->root, rank_count);
}

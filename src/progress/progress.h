/* What the files of this folder share. */
#pragma once

#include "exec/executor.h"
#include "monitor/stall.h"
#include "progress/matcher.h"
#include "util/backoff.h"
#include "util/timeouts.h"

/* ---- progress.c: advances queues of host tasks side by side, on the calling thread ---- */

struct progress {
    struct queue_list queues; /* the first task of each is running */
    struct matcher *matcher;  /* NULL where there can be no tagged transfers */
    const struct progress_client *client;
    struct backoff backoff;
    bool is_waiting; /* so `backoff` is valid */
};

struct progress_client {
    /* The task has left its queue. After an error, its text is the thread's last error. */
    void (*end_task)(struct progress *progress, struct task_queue *queue, struct task *task,
                     rondo_status status);
    /* Whether no more tasks can come until one of these advances. NULL if none ever can. */
    bool (*is_settled)(const struct progress *progress);
};

static inline void progress_init(struct progress *progress, const struct progress_client *client) {
    *progress =
        (struct progress){.queues = TAILQ_HEAD_INITIALIZER(progress->queues), .client = client};
}

static inline bool progress_has_tagged_tasks(const struct progress *progress) {
    return progress->matcher && !matcher_is_idle(progress->matcher);
}

static inline bool progress_is_done(const struct progress *progress) {
    return TAILQ_EMPTY(&progress->queues) && !progress_has_tagged_tasks(progress);
}

/* Starts a queue that is in no list. It leaves `queues` again once it is empty. */
void progress_start_queue(struct progress *progress, struct task_queue *queue);

/* Adds the task to a queue that is running, or else empty. An empty queue may be all zeros. */
void progress_append(struct progress *progress, struct task_queue *queue, struct task *task);

void progress_add_tagged(struct progress *progress, struct task *task);

/* Gives every queue one look. If a task fails, so do those behind it. False if none got further. */
bool progress_advance(struct progress *progress);

/* After a look that found nothing. It sleeps for no longer than `limit`. */
void progress_pause(struct progress *progress, int64_t limit);

/* ---- wait.c: a host run that waits for a peer ---- */

/* Ringing the entry's `caller_doorbell` ends a pause. */
static inline struct backoff wait_start(const struct executor *executor) {
    return backoff_start(&executor->entry->caller_doorbell, SLEEP_WITH_DOORBELL,
                         executor->shares_its_core);
}

/* Advances a blocked run, with the checks that are too dear to make while spinning. */
enum run_outcome wait_advance_warily(struct executor *executor, struct host_run *run, bool is_long);

/* A put needs no call of its target's, so a rank that waits in one is part of no deadlock. */
static inline bool wait_needs_a_call(const struct host_run *run) {
    return !run->operation->is_one_sided || run->operation->kind == KIND_RECV;
}

/* Fills in the record's call, its blocker and its suspect. */
void wait_describe(const struct executor *executor, const struct host_run *run,
                   struct wait_record *record);

/* Fails the communicator, after RUN_MISMATCH or RUN_FAILED. */
rondo_status wait_fail(struct executor *executor, const struct host_run *run,
                       enum run_outcome outcome);

/* ---- async.c: host groups as requests ---- */

rondo_status async_open(struct executor *executor);
void async_close(struct executor *executor);

/* For a blocking group that must take its place behind requests. */
rondo_status async_run(const struct queue_list *queues);

/* Returns when the executor has no unfinished request. No more may come. */
void async_finish(struct executor *executor);

/* ---- host.c and device.c: the executors ---- */

extern const struct executor_ops host_executor_ops;
extern const struct executor_ops device_executor_ops;

rondo_status device_open_proxy(struct executor *executor, const struct executor_setup *setup);

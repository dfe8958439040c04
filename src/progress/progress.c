#include "progress/progress.h"

#include "util/util.h"

#include <math.h>
#include <string.h>

/* ---- Starting and ending tasks ---- */

static void stop_waiting(struct progress *progress) {
    if (progress->is_waiting) {
        backoff_end(&progress->backoff);
        progress->is_waiting = false;
    }
}

static void end_first_task(struct progress *progress, struct task_queue *queue,
                           rondo_status status) {
    struct task *task = queue_first(queue);
    TAILQ_REMOVE(&queue->tasks, task, link);
    if (TAILQ_EMPTY(&queue->tasks)) {
        TAILQ_REMOVE(&progress->queues, queue, link);
    }
    if (!kind_is_transfer(task->operation.kind)) {
        host_executor_end_collective(&task->executor->host);
    }
    stop_waiting(progress); /* while the communicator, with its doorbell, is sure to be there */
    progress->client->end_task(progress, queue, task, status);
}

static void fail_queue(struct progress *progress, struct task_queue *queue, rondo_status status) {
    links_recall(&queue_executor(queue)->host.links);
    stall_reset(queue_executor(queue)->stall);
    while (!TAILQ_EMPTY(&queue->tasks)) {
        end_first_task(progress, queue, status);
    }
}

static rondo_status start_first_task(struct task_queue *queue) {
    struct task *task = queue_first(queue);
    struct executor *executor = task->executor;
    struct operation *operation = &task->operation;
    RETURN_IF_FAILED(health_status(executor->health));
    if (task_is_with_self(task)) {
        if (operation->input_bytes > 0 && operation->output != operation->input) {
            memmove(operation->output, operation->input, operation->input_bytes);
        }
        return RONDO_OK;
    }
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(executor_prepare_on_host(executor, operation, &schedule));
    if (!task->is_signed) {
        executor_sign(executor, operation);
    }
    queue->schedule = *schedule;
    host_run_start(&queue->run, &executor->host, &queue->schedule, operation);
    queue->run.peer = executor->rank;
    return RONDO_OK;
}

/* Goes on to the first task that needs a peer. */
static void start_next_task(struct progress *progress, struct task_queue *queue) {
    while (!TAILQ_EMPTY(&queue->tasks)) {
        const rondo_status status = start_first_task(queue);
        if (status != RONDO_OK) {
            fail_queue(progress, queue, status);
        } else if (task_is_with_self(queue_first(queue))) {
            end_first_task(progress, queue, RONDO_OK);
        } else {
            return;
        }
    }
}

void progress_start_queue(struct progress *progress, struct task_queue *queue) {
    stop_waiting(progress);
    stall_reset(queue_executor(queue)->stall);
    TAILQ_INSERT_TAIL(&progress->queues, queue, link);
    start_next_task(progress, queue);
}

static double timeout_of(const struct task *task) {
    const double seconds = task->request ? task->timeout : task->executor->settings->timeout;
    return seconds > 0 ? seconds : INFINITY;
}

/* Only a running task can time out, so those ahead of a more urgent one take on its timeout. */
static void pass_timeout_ahead(struct task_queue *queue, const struct task *urgent) {
    struct task *ahead = TAILQ_LAST(&queue->tasks, task_list);
    if (timeout_of(urgent) < timeout_of(ahead)) {
        stall_reset(urgent->executor->stall); /* its wait starts now */
    }
    for (; ahead && timeout_of(urgent) < timeout_of(ahead);
         ahead = TAILQ_PREV(ahead, task_list, link)) {
        ahead->timeout = urgent->timeout;
    }
}

void progress_append(struct progress *progress, struct task_queue *queue, struct task *task) {
    if (TAILQ_EMPTY(&queue->tasks)) {
        TAILQ_INIT(&queue->tasks);
        TAILQ_INSERT_TAIL(&queue->tasks, task, link);
        progress_start_queue(progress, queue);
    } else {
        pass_timeout_ahead(queue, task);
        TAILQ_INSERT_TAIL(&queue->tasks, task, link);
    }
}

/* ---- Advancing ---- */

static void follow_up(struct progress *progress, struct task_queue *queue,
                      enum run_outcome outcome) {
    struct executor *executor = queue_executor(queue);
    stall_reset(executor->stall);
    stop_waiting(progress);
    if (outcome == RUN_DONE) {
        end_first_task(progress, queue, RONDO_OK);
        start_next_task(progress, queue);
        return;
    }
    const rondo_status status = outcome == RUN_ADVANCED ? health_status(executor->health)
                                                        : wait_fail(executor, &queue->run, outcome);
    if (status != RONDO_OK) {
        fail_queue(progress, queue, status);
    }
}

bool progress_advance(struct progress *progress) {
    const bool is_wary = progress->is_waiting && progress->backoff.spins_left == 0;
    const bool is_long = is_wary && progress->backoff.waited > LONG_WAIT;
    bool advanced = false;
    FOR_EACH_REMOVABLE(struct task_queue, queue, &progress->queues, link) {
        const enum run_outcome outcome =
            is_wary ? wait_advance_warily(queue_executor(queue), &queue->run, is_long)
                    : host_run_advance(&queue->run);
        if (outcome != RUN_BLOCKED) {
            advanced = true;
            follow_up(progress, queue, outcome);
        }
    }
    return advanced;
}

/* ---- Waiting ---- */

/* Does nothing unless the queue is its communicator's first. An error shows at the next look. */
static void check_long_wait(const struct progress *progress, const struct task_queue *first,
                            bool is_settled) {
    struct executor *executor = queue_executor(first);
    struct rank_set blockers = {0};
    const struct task_queue *urgent = NULL;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        if (queue_executor(queue) != executor) {
            continue;
        }
        if (!urgent && queue != first) {
            return;
        }
        rank_set_add(&blockers, queue->run.peer);
        if (!urgent || timeout_of(queue_first(queue)) < timeout_of(queue_first(urgent))) {
            urgent = queue;
        }
    }
    if (urgent) {
        wait_check_long(executor, &urgent->run, &blockers, is_settled,
                        timeout_of(queue_first(urgent)));
    }
}

static void start_waiting(struct progress *progress) {
    const struct executor *executor = queue_executor(TAILQ_FIRST(&progress->queues));
    progress->is_waiting = true;
    progress->backoff = wait_start(executor);
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        if (queue_executor(queue) != executor) {
            progress->backoff.doorbell = NULL;
            progress->backoff.longest_sleep = SLEEP_WITHOUT_DOORBELL;
        }
    }
}

void progress_pause(struct progress *progress, int64_t limit) {
    struct backoff *backoff = &progress->backoff;
    if (!progress->is_waiting) {
        start_waiting(progress);
    }
    if (backoff->waited > LONG_WAIT) {
        const bool is_settled =
            !progress->client->is_settled || progress->client->is_settled(progress);
        const struct task_queue *queue;
        TAILQ_FOREACH(queue, &progress->queues, link) {
            check_long_wait(progress, queue, is_settled);
        }
    }
    const int64_t usual_limit = backoff->longest_sleep;
    backoff->longest_sleep = limit < usual_limit ? limit : usual_limit;
    backoff_pause(backoff);
    backoff->longest_sleep = usual_limit;
}

#include "progress/progress.h"

#include "exec/one_sided/on_host.h"
#include "progress/request.h"
#include "util/util.h"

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
    if (UNLIKELY(operation->is_one_sided)) {
        host_one_sided_start(&queue->run, executor, operation);
        return RONDO_OK;
    }
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(executor_prepare_on_host(executor, operation, &schedule));
    executor_sign(executor, operation);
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

void progress_append(struct progress *progress, struct task_queue *queue, struct task *task) {
    if (TAILQ_EMPTY(&queue->tasks)) {
        TAILQ_INIT(&queue->tasks);
        TAILQ_INSERT_TAIL(&queue->tasks, task, link);
        progress_start_queue(progress, queue);
    } else {
        TAILQ_INSERT_TAIL(&queue->tasks, task, link);
    }
}

static void note_tagged_progress(struct progress *progress) {
    stall_reset(progress->matcher->executor->stall);
    stop_waiting(progress);
}

void progress_add_tagged(struct progress *progress, struct task *task) {
    note_tagged_progress(progress);
    matcher_add(progress->matcher, task);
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
    if (progress_has_tagged_tasks(progress) && matcher_advance(progress->matcher)) {
        advanced = true;
        note_tagged_progress(progress);
    }
    return advanced;
}

/* ---- Waiting ---- */

/* Of one rank's tasks, the one whose time runs out first. */
struct urgency {
    const struct task *task;
    const struct host_run *run; /* that holds it up; NULL if it is tagged */
    double timeout;
    int64_t since;
};

/*
 * A task's clock starts anew whenever its rank moves data. But that is no sign that the other half
 * of a tagged transfer will come.
 */
static void weigh_task(struct urgency *most, struct task *task, const struct host_run *run,
                       int64_t now) {
    task->waited_since = task->waited_since ? task->waited_since : now;
    struct urgency own = {task, run, task->timeout, task->waited_since};
    if (task->request) {
        request_apply_timeout(task->request, &own.timeout, &own.since);
    } else {
        own.timeout = task->executor->settings->timeout;
    }
    if (run || task->is_matched) {
        const int64_t stalled_since = task->executor->stall->since;
        own.since = max_time(own.since, stalled_since ? stalled_since : now);
    }
    if (!most->task ||
        time_after(own.since, own.timeout) < time_after(most->since, most->timeout)) {
        *most = own;
    }
}

/* Those that nobody waits for cannot stall, but they can still get the rank going again. */
static void weigh_tagged_tasks(struct urgency *most, const struct matcher *matcher, int64_t now) {
    const bool is_closing = atomic_load(&matcher->is_closing);
    struct task *task;
    TAILQ_FOREACH(task, &matcher->tasks, in_matcher) {
        if (is_closing || request_is_awaited(task->request)) {
            weigh_task(most, task, NULL, now);
        }
    }
}

/* An error shows at the next look. */
static void check_long_wait(const struct progress *progress, struct executor *executor,
                            bool is_settled) {
    const int64_t now = clock_now();
    struct wait_record record = {.is_settled = is_settled};
    struct urgency most = {0};
    const struct task_queue *queue;
    struct task *task;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        if (queue_executor(queue) == executor) {
            rank_set_add(&record.blockers, queue->run.peer);
            record.is_settled &= wait_needs_a_call(&queue->run);
            TAILQ_FOREACH(task, &queue->tasks, link) {
                weigh_task(&most, task, &queue->run, now);
                if (task->operation.is_one_sided && task->operation.kind == KIND_RECV) {
                    host_one_sided_check_wait(executor, &task->operation);
                }
            }
        }
    }
    if (progress_has_tagged_tasks(progress)) {
        matcher_add_blockers(progress->matcher, &record.blockers);
        weigh_tagged_tasks(&most, progress->matcher, now);
    }
    if (!most.task) {
        return;
    }
    if (most.run) {
        wait_describe(executor, most.run, &record);
    } else {
        matcher_describe_wait(progress->matcher, most.task, &record);
    }
    record.since = most.since;
    stall_update(executor->stall, &record, most.timeout);
}

static bool is_first_of_its_rank(const struct progress *progress, const struct task_queue *queue) {
    const struct task_queue *first = TAILQ_FIRST(&progress->queues);
    while (queue_executor(first) != queue_executor(queue)) {
        first = TAILQ_NEXT(first, link);
    }
    return first == queue;
}

/* Where there is a matcher, all the tasks are of its rank. */
static void check_long_waits(const struct progress *progress) {
    const bool is_settled = !progress->client->is_settled || progress->client->is_settled(progress);
    if (progress->matcher) {
        check_long_wait(progress, progress->matcher->executor, is_settled);
        return;
    }
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        if (is_first_of_its_rank(progress, queue)) {
            check_long_wait(progress, queue_executor(queue), is_settled);
        }
    }
}

static void start_waiting(struct progress *progress) {
    const struct executor *executor = progress->matcher
                                          ? progress->matcher->executor
                                          : queue_executor(TAILQ_FIRST(&progress->queues));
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
        check_long_waits(progress);
    }
    const int64_t usual_limit = backoff->longest_sleep;
    backoff->longest_sleep = limit < usual_limit ? limit : usual_limit;
    backoff_pause(backoff);
    backoff->longest_sleep = usual_limit;
}

/* The host executor's operations. A blocking call or group runs on the caller's thread. */
#include "exec/one_sided/on_host.h"
#include "progress/proxy.h"
#include "progress/request.h"
#include "trace/recorder.h"
#include "util/timeouts.h"

#include <stdio.h>

/* ---- A lone call ---- */

static enum run_outcome wait_to_advance(struct executor *executor, struct host_run *run) {
    struct backoff backoff = wait_start(executor);
    enum run_outcome outcome = RUN_BLOCKED;
    while (outcome == RUN_BLOCKED && backoff_spin(&backoff)) {
        outcome = host_run_advance(run);
    }
    if (outcome != RUN_BLOCKED) {
        return outcome;
    }
    while (outcome == RUN_BLOCKED) {
        backoff_pause(&backoff);
        const bool is_long = backoff.waited > LONG_WAIT;
        outcome = wait_advance_warily(executor, run, is_long);
        if (outcome == RUN_BLOCKED && is_long) {
            struct wait_record record = {.is_settled = wait_needs_a_call(run)};
            rank_set_add(&record.blockers, run->peer);
            wait_describe(executor, run, &record);
            run->status = stall_update(executor->stall, &record, executor->settings->timeout);
            outcome = run->status == RONDO_OK ? RUN_BLOCKED : RUN_FAILED;
        }
    }
    stall_reset(executor->stall);
    backoff_end(&backoff);
    return outcome;
}

/* `outcome` is that of the run's first look. */
static FORCED_INLINE rondo_status finish_run(struct executor *executor, struct host_run *run,
                                             enum run_outcome outcome) {
    while (outcome == RUN_ADVANCED || outcome == RUN_BLOCKED) {
        run->status = health_status(executor->health);
        outcome = run->status == RONDO_OK ? wait_to_advance(executor, run) : RUN_FAILED;
    }
    if (LIKELY(outcome == RUN_DONE)) {
        return RONDO_OK;
    }
    const rondo_status status = wait_fail(executor, run, outcome);
    links_recall(&executor->host.links);
    return status;
}

static rondo_status run_alone(struct executor *executor, struct operation *operation) {
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(executor_prepare_on_host(executor, operation, &schedule));
    executor_sign(executor, operation);
    struct host_run run;
    host_run_start(&run, &executor->host, schedule, operation);
    const rondo_status status = finish_run(executor, &run, host_run_advance(&run));
    host_executor_end_collective(&executor->host);
    return status;
}

static rondo_status run_call(struct executor *executor, struct operation *operation) {
    if (UNLIKELY(proxy_is_busy(executor->context))) {
        return RONDO_IN_PROGRESS;
    }
    atomic_store_explicit(&executor->entry->calls.in_call, true, memory_order_relaxed);
    const rondo_status status = run_alone(executor, operation);
    atomic_store_explicit(&executor->entry->calls.in_call, false, memory_order_relaxed);
    return status;
}

static rondo_status run_one_sided(struct executor *executor, struct operation *operation) {
    if (UNLIKELY(proxy_is_busy(executor->context))) {
        return RONDO_IN_PROGRESS;
    }
    struct host_run run;
    host_one_sided_start(&run, executor, operation);
    return finish_run(executor, &run, run.schedule->shortcut(&run));
}

static rondo_status listen_for_puts(struct executor *executor, bool is_mapped) {
    return host_one_sided_listen(executor, !is_mapped);
}

/* ---- A group ---- */

struct blocking_group {
    struct progress progress;
    struct failure first_failure;
};

/* The other queues go on after a failure: they may be other communicators'. */
static void end_task(struct progress *progress, struct task_queue *queue, struct task *task,
                     rondo_status status) {
    struct failure *first = &((struct blocking_group *)progress)->first_failure;
    if (status != RONDO_OK && first->status == RONDO_OK) {
        first->status = status;
        snprintf(first->text, sizeof first->text, "%s", rondo_last_error());
    }
    if (TAILQ_EMPTY(&queue->tasks)) {
        atomic_fetch_sub(&task->executor->running_queues, 1);
    }
}

static const struct progress_client client = {.end_task = end_task};

static int64_t begin_traced_group(void) {
    profiler_begin_group();
    return trace_now();
}

static rondo_status run_group(struct queue_list *queues) {
    struct task_queue *queue;
    TAILQ_FOREACH(queue, queues, link) {
        if (proxy_is_busy(queue_executor(queue)->context) ||
            queue_first(queue)->operation.is_tagged) {
            return async_run(queues);
        }
    }
    const int64_t start = trace_is_on() ? begin_traced_group() : 0;
    struct blocking_group group;
    struct progress *progress = &group.progress;
    progress_init(progress, &client);
    group.first_failure.status = RONDO_OK;
    while ((queue = TAILQ_FIRST(queues))) {
        TAILQ_REMOVE(queues, queue, link);
        atomic_fetch_add(&queue_executor(queue)->running_queues, 1);
        progress_start_queue(progress, queue);
    }
    while (!progress_is_done(progress)) {
        if (!progress_advance(progress)) {
            progress_pause(progress, INT64_MAX);
        }
    }
    if (UNLIKELY(start != 0)) {
        trace_since(start, EVENT_WAIT, 0);
        profiler_end_group();
    }
    if (group.first_failure.status != RONDO_OK) {
        status_remember(group.first_failure.text);
    }
    return group.first_failure.status;
}

/* ---- The life cycle ---- */

/*
 * A group counts a queue before it looks for an error, and this looks at the count after the error.
 * So a queue either does nothing or is waited for.
 */
static void finish(struct executor *executor) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    while (health_has_failed(executor->health) && atomic_load(&executor->running_queues) > 0) {
        backoff_pause(&backoff);
    }
    async_finish(executor);
}

/* A callback must not wait for the thread: it may be this one, or in a callback that waits. */
static void shut_down(struct executor *executor) {
    proxy_stop(executor->context, callback_depth == 0);
    async_finish(executor); /* any request that raced with an abort from a callback */
}

const struct executor_ops host_executor_ops = {.run_call = run_call,
                                               .run_group = run_group,
                                               .prepare_one_sided = host_one_sided_prepare,
                                               .run_one_sided = run_one_sided,
                                               .listen_for_puts = listen_for_puts,
                                               .finish = finish,
                                               .shut_down = shut_down,
                                               .close = async_close};

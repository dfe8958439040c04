/* Host groups as requests. Their tasks run in their communicators' proxies. */
#include "progress/proxy.h"
#include "progress/request.h"
#include "trace/recorder.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <string.h>

/* Up to this, doing the work costs a caller about as much as waking the proxy. */
#define SMALL_REQUEST_BYTES (64 * KIB)

/*
 * A request's context. The first task to fail writes `text`, and then counts itself off. The last
 * to do that reads it.
 */
struct async_group {
    rondo_request *request;
    struct proxy *only_proxy; /* NULL unless there is exactly one communicator */
    bool is_small;
    atomic_size_t unfinished;
    _Atomic rondo_status status;
    char *text;
    char *memory; /* which its tasks use */
    TAILQ_ENTRY(async_group) link;
    struct task tasks[];
};

TAILQ_HEAD(async_group_list, async_group);

/* One rank's share of all requests. It belongs to the holder of the proxy's turn. */
struct async {
    struct proxy proxy;
    struct task_queue *queues; /* by their numbers; NULL until the first request */
    struct matcher matcher;
    size_t ended_tasks; /* in this turn */
    struct async_group_list ended_groups;
};

static const struct request_worker worker;

/* ---- Running tasks ---- */

/* Returns whether that was the group's last task. */
static bool count_off(struct async_group *group, rondo_status status) {
    rondo_status none = RONDO_OK;
    if (status != RONDO_OK && atomic_compare_exchange_strong(&group->status, &none, status)) {
        group->text = strdup(rondo_last_error());
    }
    if (atomic_fetch_sub(&group->unfinished, 1) > 1) {
        return false;
    }
    request_set_result(group->request, atomic_load(&group->status), group->text);
    return true;
}

static void let_go(struct async_group *group) {
    free(group->text);
    free(group->memory);
    request_let_go(group->request);
}

static void end_task(void *owner, struct task *task, rondo_status status) {
    struct async *async = owner;
    struct async_group *group = request_context(task->request, &worker);
    async->ended_tasks++;
    if (count_off(group, status)) {
        TAILQ_INSERT_TAIL(&async->ended_groups, group, link);
    }
}

static void end_queued_task(struct progress *progress, struct task_queue *queue, struct task *task,
                            rondo_status status) {
    (void)queue;
    end_task((struct async *)progress, task, status);
}

static bool blocks_a_maker(const struct progress *progress) {
    const struct task_queue *queue;
    const struct task *task;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        TAILQ_FOREACH(task, &queue->tasks, link) {
            if (request_blocks_its_maker(task->request)) {
                return true;
            }
        }
    }
    TAILQ_FOREACH(task, &progress->matcher->tasks, in_matcher) {
        if (request_blocks_its_maker(task->request)) {
            return true;
        }
    }
    return false;
}

/* The user's thread may have submitted more work just before it blocked. */
static bool is_settled(const struct progress *progress) {
    const struct async *async = (const struct async *)progress;
    return (atomic_load(&async->matcher.is_closing) || blocks_a_maker(progress)) &&
           !proxy_has_submitted_tasks(&async->proxy);
}

static void append_submitted_tasks(struct async *async) {
    const int64_t start = trace_time();
    struct task_list tasks = TAILQ_HEAD_INITIALIZER(tasks);
    const size_t queue_count = proxy_take_tasks(&async->proxy, &tasks);
    FOR_EACH_REMOVABLE(struct task, task, &tasks, link) {
        if (task->operation.is_tagged) {
            progress_add_tagged(&async->proxy.progress, task);
            continue;
        }
        const size_t number = queue_number_of(&task->operation, task->executor->rank_count);
        progress_append(&async->proxy.progress, &async->queues[number], task);
    }
    trace_since(start, EVENT_APPEND, queue_count);
}

/*
 * Works until a task ends or the deadline passes, but looks at least once. Then it ends the turn,
 * so that callbacks may do anything, even destroy the communicator.
 */
static void use_turn(struct proxy *proxy, int64_t deadline) {
    struct async *async = (struct async *)proxy;
    struct progress *progress = &async->proxy.progress;
    for (;;) {
        if (proxy_has_submitted_tasks(proxy)) {
            append_submitted_tasks(async);
        }
        const bool advanced = progress_advance(progress);
        if (async->ended_tasks > 0 || progress_is_done(progress) || deadline == 0) {
            break;
        }
        const int64_t time_left = deadline == INT64_MAX ? INT64_MAX : deadline - clock_now();
        if (time_left <= 0) {
            break;
        }
        if (!advanced) {
            progress_pause(progress, time_left);
        }
    }
    struct async_group_list ended = TAILQ_HEAD_INITIALIZER(ended);
    TAILQ_CONCAT(&ended, &async->ended_groups, link);
    const size_t ended_tasks = async->ended_tasks;
    async->ended_tasks = 0;
    proxy_end_turn(proxy, ended_tasks);
    FOR_EACH_REMOVABLE(struct async_group, group, &ended, link) {
        let_go(group);
    }
}

static void serve(struct proxy *proxy) {
    use_turn(proxy, INT64_MAX);
}

static bool try_to_work(struct proxy *proxy, int64_t deadline) {
    const bool has_turn = proxy_take_turn(proxy);
    if (has_turn) {
        use_turn(proxy, deadline);
    }
    return has_turn;
}

/* ---- What the user's threads do for a request of one communicator ---- */

static void help(void *context, rondo_request *request, int64_t deadline) {
    const struct async_group *group = context;
    struct proxy *proxy = group->only_proxy;
    /* One look at a large request can take long, and a test must not. */
    if (!proxy || (deadline == 0 && !group->is_small)) {
        return;
    }
    if (group_depth > 0) {
        proxy_hurry(proxy);
        return;
    }
    while (try_to_work(proxy, deadline)) {
        if (request_is_done(request) || (deadline != INT64_MAX && clock_now() >= deadline)) {
            return;
        }
    }
    if (deadline != 0) {
        proxy_ask_for_turn(proxy);
    }
}

static void hurry(void *context) {
    const struct async_group *group = context;
    if (group->only_proxy) {
        proxy_hurry(group->only_proxy);
    }
}

/* The executor is there until the proxy has been stopped. */
static void notify(void *context) {
    const struct async_group *group = context;
    struct proxy *proxy = group->only_proxy;
    if (!proxy) {
        return; /* the proxies will see it at their next look */
    }
    pthread_mutex_lock(&proxy->lock);
    if (!atomic_load(&proxy->is_stopped)) {
        doorbell_wake(&((struct async *)proxy)->matcher.executor->entry->caller_doorbell);
    }
    pthread_mutex_unlock(&proxy->lock);
}

static void release(void *context) {
    const struct async_group *group = context;
    if (group->only_proxy) {
        proxy_release(group->only_proxy);
    }
}

static const struct request_worker worker = {
    .help = help, .hurry = hurry, .notify = notify, .release = release};

/* ---- Making a request ---- */

static rondo_status prepare_proxy(const struct executor *executor) {
    struct async *async = executor->context;
    if (!async->queues) {
        async->queues = calloc(queue_count_for(executor->rank_count), sizeof *async->queues);
    }
    return async->queues ? proxy_start(&async->proxy) : fail_no_memory("a request");
}

static rondo_status new_group(const struct queue_list *queues, struct async_group **group) {
    struct proxy *only_proxy =
        TAILQ_EMPTY(queues) ? NULL : queue_executor(TAILQ_FIRST(queues))->context;
    size_t task_count = 0;
    size_t bytes = 0;
    const struct task_queue *queue;
    const struct task *task;
    TAILQ_FOREACH(queue, queues, link) {
        RETURN_IF_FAILED(prepare_proxy(queue_executor(queue)));
        only_proxy = queue_executor(queue)->context == only_proxy ? only_proxy : NULL;
        TAILQ_FOREACH(task, &queue->tasks, link) {
            bytes += max_size(task->operation.input_bytes, task->operation.output_bytes);
            task_count++;
        }
    }
    rondo_request *request;
    RETURN_IF_FAILED(
        request_new_with_room(&request, &worker, sizeof **group + task_count * sizeof *task));
    *group = request_context(request, &worker);
    **group = (struct async_group){.request = request,
                                   .only_proxy = only_proxy,
                                   .is_small = bytes <= SMALL_REQUEST_BYTES,
                                   .unfinished = task_count + 1}; /* until all are submitted */
    if (only_proxy) {
        proxy_retain(only_proxy);
    }
    return RONDO_OK;
}

/* Returns how many copies it has made. */
static size_t submit_queue(struct async_group *group, const struct task_queue *queue,
                           struct task *copies) {
    struct executor *executor = queue_executor(queue);
    struct task_list tasks = TAILQ_HEAD_INITIALIZER(tasks);
    size_t count = 0;
    const struct task *task;
    TAILQ_FOREACH(task, &queue->tasks, link) {
        struct task *copy = &copies[count++];
        *copy = *task;
        copy->request = group->request;
        copy->timeout = executor->settings->timeout;
        TAILQ_INSERT_TAIL(&tasks, copy, link);
    }
    const rondo_status refusal = proxy_submit(executor, &tasks, count);
    doorbell_wake(&executor->entry->caller_doorbell); /* on which the turn's holder may sleep */
    for (size_t i = 0; refusal != RONDO_OK && i < count; i++) {
        count_off(group, refusal);
    }
    return count;
}

static void submit(struct async_group *group, const struct queue_list *queues, bool is_awaited) {
    struct proxy *only_proxy = group->only_proxy;
    const bool caller_starts = only_proxy && group->is_small && !proxy_is_busy(only_proxy);
    const bool needs_thread = !only_proxy || (!group->is_small && !is_awaited);
    struct task *copies = group->tasks;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, queues, link) {
        copies += submit_queue(group, queue, copies);
        if (needs_thread) {
            proxy_hurry(queue_executor(queue)->context);
        }
    }
    if (count_off(group, RONDO_OK)) {
        let_go(group);
    } else if (caller_starts) {
        try_to_work(only_proxy, 0);
    }
}

rondo_status async_start(const struct queue_list *queues, char **memory, rondo_request **request) {
    struct async_group *group;
    RETURN_IF_FAILED(new_group(queues, &group));
    *request = group->request;
    group->memory = *memory;
    *memory = NULL;
    submit(group, queues, false);
    return RONDO_OK;
}

/* While the proxy's thread does the work, only this one can see that it is interrupted. */
static void watch_for_interrupts(rondo_request *request, const struct queue_list *queues) {
    const double seconds = (double)INTERRUPT_CHECK_PERIOD / SECOND;
    while (rondo_request_wait(request, seconds, RONDO_WAIT_AGAIN) == RONDO_IN_PROGRESS) {
        if (stall_is_interrupted()) {
            const struct task_queue *queue;
            TAILQ_FOREACH(queue, queues, link) {
                stall_interrupt(queue_executor(queue)->stall, "a call behind a request");
            }
            return;
        }
    }
}

rondo_status async_run(const struct queue_list *queues) {
    struct async_group *group;
    RETURN_IF_FAILED(new_group(queues, &group));
    rondo_request *request = group->request;
    submit(group, queues, true);
    if (stall_may_be_interrupted()) {
        watch_for_interrupts(request, queues);
    }
    const rondo_status status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(request);
    return status;
}

/* ---- The life cycle ---- */

rondo_status async_open(struct executor *executor) {
    static const struct progress_client client = {.end_task = end_queued_task,
                                                  .is_settled = is_settled};
    RETURN_IF_FAILED(proxy_open(executor, sizeof(struct async), serve, &client));
    struct async *async = executor->context;
    TAILQ_INIT(&async->ended_groups);
    matcher_init(&async->matcher, executor, end_task, async);
    async->proxy.progress.matcher = &async->matcher;
    return RONDO_OK;
}

/* This may be the proxy's thread, in a callback, so it cannot leave the work to that thread. */
void async_finish(struct executor *executor) {
    struct async *async = executor->context;
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    atomic_store(&async->matcher.is_closing, true);
    doorbell_wake(&executor->entry->caller_doorbell);
    while (proxy_is_busy(&async->proxy)) {
        if (!try_to_work(&async->proxy, INT64_MAX)) {
            backoff_pause(&backoff);
        }
    }
}

void async_close(struct executor *executor) {
    struct async *async = executor->context;
    free(async->queues);
    matcher_free(&async->matcher);
    proxy_release(&async->proxy);
}

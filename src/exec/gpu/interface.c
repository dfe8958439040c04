/* The GPU executor behind the interface of exec/executor.h. */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"

/* ---- Calls and groups ---- */

static rondo_status enqueue(struct gpu_queue *queues, size_t queue_count) {
    cu_context context = queues->executor->peers.context;
    cu_context previous = context_switch(context);
    const bool is_traced = trace_is_on();
    if (is_traced) {
        stamps_enter(queues, queue_count);
    }
    deferred_free_pause();
    const rondo_status status = enqueue_queues(queues, queue_count);
    deferred_free_resume();
    if (is_traced) {
        stamps_leave(queues, queue_count);
    }
    context_switch_back(context, previous);
    return status;
}

static rondo_status prepare(struct executor *executor, struct operation *operation,
                            struct gpu_task *task) {
    *task = (struct gpu_task){.operation = operation};
    const bool is_transfer = kind_is_transfer(operation->kind);
    task->plan = &executor->gpu->copy_to_self;
    task->may_be_inline = is_transfer || executor->plans.policy->inline_payload[operation->kind];
    if (!is_transfer || operation->root != executor->rank) {
        const struct host_schedule *schedule;
        RETURN_IF_FAILED(plan_cache_find(&executor->plans, operation, &schedule));
        task->plan = schedule->plan;
        if (executor->gpu->may_use_offers) {
            RETURN_IF_FAILED(
                plan_cache_find_mapped(&executor->plans, operation, &task->mapped_plan));
        }
    }
    executor_sign(executor, operation);
    return RONDO_OK;
}

rondo_status gpu_run_call(struct executor *executor, struct operation *operation) {
    struct gpu_task task;
    struct gpu_queue queue = {.executor = executor->gpu, .tasks = &task, .task_count = 1};
    rondo_status status = prepare(executor, operation, &task);
    if (status == RONDO_OK) {
        status = enqueue(&queue, 1);
    }
    return status == RONDO_OK ? RONDO_OK : health_fail_with_last_error(executor->health, status);
}

/* A communicator's operations run in order, which those in a graph and on a stream could not. */
static rondo_status check_queue(const struct queue_list *queues, const struct task_queue *queue,
                                size_t *task_count) {
    const struct executor *executor = queue_executor(queue);
    RETURN_IF_FAILED(health_status(executor->health));
    if (atomic_load(&executor->gpu->is_suspended)) {
        return fail(RONDO_ERROR_USAGE, "a group cannot both suspend a communicator and use it");
    }
    const struct task_queue *first = TAILQ_FIRST(queues);
    while (queue_executor(first) != executor) {
        first = TAILQ_NEXT(first, link);
    }
    const struct task *task;
    TAILQ_FOREACH(task, &queue->tasks, link) {
        RETURN_IF_FAILED(gpu_check_same_capture(executor->gpu, queue_first(first)->operation.stream,
                                                task->operation.stream));
        ++*task_count;
    }
    return RONDO_OK;
}

/* `described` has room for the queues, and `tasks` for all their tasks. */
static rondo_status enqueue_list(const struct queue_list *queues, struct gpu_queue *described,
                                 struct gpu_task *tasks) {
    struct gpu_queue *next = described;
    const struct task_queue *queue;
    struct task *task;
    TAILQ_FOREACH(queue, queues, link) {
        *next = (struct gpu_queue){.executor = queue_executor(queue)->gpu, .tasks = tasks};
        TAILQ_FOREACH(task, &queue->tasks, link) {
            RETURN_IF_FAILED(prepare(task->executor, &task->operation, tasks++));
            next->task_count++;
        }
        next++;
    }
    return enqueue(described, (size_t)(next - described));
}

static rondo_status run_plans(const struct queue_list *queues, size_t queue_count,
                              size_t task_count) {
    struct gpu_queue *described = calloc(queue_count, sizeof *described);
    struct gpu_task *tasks = calloc(task_count, sizeof *tasks);
    const rondo_status status =
        described && tasks ? enqueue_list(queues, described, tasks) : fail_no_memory("a group");
    free(described);
    free(tasks);
    return status;
}

rondo_status gpu_run_group(struct queue_list *queues) {
    size_t queue_count = 0;
    size_t task_count = 0;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, queues, link) {
        RETURN_IF_FAILED(check_queue(queues, queue, &task_count));
        queue_count++;
    }
    if (task_count == 0) {
        return RONDO_OK;
    }
    const rondo_status status = queue_first(TAILQ_FIRST(queues))->operation.is_one_sided
                                    ? gpu_one_sided_run(queues, queue_count)
                                    : run_plans(queues, queue_count, task_count);
    /* Some of the group may be enqueued and some not, so none of its communicators can go on. */
    if (status != RONDO_OK) {
        TAILQ_FOREACH(queue, queues, link) {
            health_fail_with_last_error(queue_executor(queue)->health, status);
        }
    }
    return status;
}

static rondo_status order_streams(struct gpu_executor *gpu, rondo_stream later,
                                  rondo_stream earlier) {
    RETURN_IF_FAILED(gpu_check_same_capture(gpu, later, earlier));
    RETURN_IF_FAILED(order_enter(gpu, &(struct operation){.stream = later}));
    RETURN_IF_FAILED(order_wait_for_earlier(gpu));
    RETURN_IF_FAILED(order_after(gpu, later, earlier));
    return order_leave(gpu);
}

static void share_buffer(struct gpu_executor *gpu, const void *buffer, size_t bytes, bool waits) {
    if (gpu->mappings) {
        gpu_mappings_share(gpu->mappings, cuda_address(buffer), bytes, waits);
    }
}

/* ---- For the proxy ---- */

void gpu_bind_proxy(const struct gpu_executor *executor) {
    locality_bind_thread(&executor->proxy_links.locality);
}

rondo_status gpu_forward(struct executor *executor, bool watches, bool *has_moved) {
    struct proxy_links *links = &executor->gpu->proxy_links;
    const uint64_t moves = links->moves;
    if (watches) {
        forward_note_ends(links);
    }
    RETURN_IF_FAILED(forward_all(links, executor->gpu->stamps.comm));
    *has_moved = links->moves != moves;
    if (watches) {
        watch_streams(executor);
    }
    return RONDO_OK;
}

bool gpu_needs_proxy(const struct gpu_executor *executor) {
    return atomic_load(&executor->remains.users) > 0 ||
           __atomic_load_n(&own_signals(executor)->finished_serial, __ATOMIC_ACQUIRE) !=
               atomic_load(&executor->latest_serial);
}

void gpu_trace_last_takes(struct gpu_executor *executor) {
    forward_free_slots(&executor->proxy_links, executor->stamps.comm);
}

void gpu_recall_slots(const struct gpu_executor *executor) {
    links_recall(&executor->proxy_links.ends);
}

const struct stream_ops gpu_stream_ops = {.check_operation = gpu_check_operation,
                                          .check_scalar = gpu_check_scalar,
                                          .order_streams = order_streams,
                                          .is_idle = gpu_executor_is_idle,
                                          .release = gpu_executor_release_streams,
                                          .suspend = gpu_suspend,
                                          .resume = gpu_resume,
                                          .memory_use = gpu_memory_use,
                                          .watch = gpu_watch,
                                          .share_buffer = share_buffer,
                                          .keep_in_step = gpu_executor_keep_in_step,
                                          .stamp_range = gpu_stamp_range,
                                          .read_stamps = gpu_read_stamps};

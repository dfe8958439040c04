/*
 * The executor of a device communicator whose plans run on the host. Streams copy each operation to
 * pinned memory and post it, a load at a time, and the proxy runs the loads as host tasks.
 */
#include "exec/gpu/ferry/ferry.h"
#include "progress/proxy.h"
#include "trace/recorder.h"
#include "util/timeouts.h"

struct staging_queue {
    struct task_queue queue;
    struct task task; /* the latest load */
    bool is_running;
    bool is_last_load;
};

struct staging {
    struct proxy proxy;
    struct executor *executor;

    /*
     * Polling is the proxy's one piece of work. A caller submits it unless it is under way, and it
     * ends only if no caller is enqueueing and nothing that was enqueued can post any more.
     */
    pthread_mutex_t lock;
    bool is_polling;
    atomic_int enqueuers; /* it rises under the lock, and falls once the call is enqueued */

    /* The rest is the proxy's. */
    struct backoff idleness; /* while no load is running */
    size_t group_queues;     /* of the group under way */
    size_t ended_queues;
    struct span state;
    struct staging_queue *queues; /* NULL until the first call */
};

/* ---- On the proxy's thread ---- */

/* After a failure the gate stays closed, which holds the stream. */
static void end_load(struct progress *progress, struct task_queue *queue, struct task *task,
                     rondo_status status) {
    struct staging *staging = (struct staging *)progress;
    struct staging_queue *own = (struct staging_queue *)queue;
    if (status != RONDO_OK) {
        return;
    }
    own->is_running = false;
    if (own->is_last_load && ++staging->ended_queues == staging->group_queues) {
        staging->ended_queues = 0;
    }
    const int64_t arrived =
        queue->run.tracing == TRACING_BEGUN ? queue->run.traced.span.event.arrived : 0;
    ferry_give_back(staging->executor->gpu, (size_t)(own - staging->queues),
                    task->operation.signature.call, arrived);
}

/* Later groups stand behind this one, so only its own queues can post more. */
static bool needs_no_post(const struct progress *progress) {
    const struct staging *staging = (const struct staging *)progress;
    size_t running = 0;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, &progress->queues, link) {
        running++;
    }
    return running + staging->ended_queues == staging->group_queues;
}

/* Every load of an operation bears the signature, and uses the scalar, of the whole. */
static void start_load(struct staging *staging, struct staging_queue *own,
                       const struct ferry_load *load) {
    struct operation operation = load->operation;
    if (load->starts_operation) {
        operation.count = load->whole_count;
        executor_sign(staging->executor, &operation);
        operation.count = load->operation.count;
    } else {
        operation.signature = own->task.operation.signature;
        operation.scalar = own->task.operation.scalar;
    }
    own->task =
        (struct task){.executor = staging->executor, .operation = operation, .is_signed = true};
    own->is_running = true;
    own->is_last_load = load->ends_queue;
    staging->group_queues = load->queue_count;
    progress_append(&staging->proxy.progress, &own->queue, &own->task);
}

static bool start_posted_loads(struct staging *staging) {
    struct gpu_executor *gpu = staging->executor->gpu;
    const size_t queue_count = ferry_queues_in_use(gpu);
    bool started = false;
    for (size_t number = 0; number < queue_count; number++) {
        struct ferry_load load;
        if (!staging->queues[number].is_running && ferry_take(gpu, number, &load)) {
            trace_state(&staging->state, EVENT_NONE);
            const int64_t start = trace_time();
            start_load(staging, &staging->queues[number], &load);
            trace_since(start, EVENT_APPEND, 1);
            started = true;
        }
    }
    return started;
}

static bool expects_posts(const struct staging *staging) {
    return atomic_load(&staging->enqueuers) > 0 || ferry_may_post(staging->executor->gpu);
}

/* Returns false, and ends the polling, if no post can come before the next call. */
static bool await_post(struct staging *staging) {
    if (!expects_posts(staging)) {
        pthread_mutex_lock(&staging->lock);
        const bool goes_on = expects_posts(staging);
        staging->is_polling = goes_on;
        pthread_mutex_unlock(&staging->lock);
        return goes_on;
    }
    const bool is_slow = staging->idleness.waited >= STAGING_SLOW_AFTER;
    staging->idleness.longest_sleep = is_slow ? STAGING_SLOW_POLL : STAGING_POLL;
    trace_state(&staging->state, is_slow ? EVENT_SLEEP : EVENT_IDLE);
    backoff_pause(&staging->idleness);
    return true;
}

/* After an error or a stop `is_polling` stays set, so nobody submits the work again. */
static void serve(struct proxy *proxy) {
    struct staging *staging = (struct staging *)proxy;
    struct executor *executor = staging->executor;
    struct progress *progress = &staging->proxy.progress;
    const struct backoff fresh = backoff_start(NULL, STAGING_POLL, executor->shares_its_core);
    staging->idleness = fresh;
    while (health_is_ok(executor->health) && !atomic_load(&proxy->is_stopped)) {
        const bool started = start_posted_loads(staging);
        if (progress_advance(progress) || started) {
            staging->idleness = fresh;
        } else if (!progress_is_done(progress)) {
            progress_pause(progress, needs_no_post(progress) ? INT64_MAX : STAGING_POLL);
        } else if (!await_post(staging)) {
            break;
        }
    }
    trace_state(&staging->state, EVENT_NONE);
    links_recall(&executor->host.links);
    stall_reset(executor->stall);
    proxy_end_turn(proxy, 1);
}

/* ---- On the caller's thread ---- */

/* Under the lock. */
static rondo_status start_polling(struct staging *staging) {
    if (!staging->queues) {
        staging->queues =
            calloc(queue_count_for(staging->executor->rank_count), sizeof *staging->queues);
    }
    if (!staging->queues) {
        return health_fail_with_last_error(staging->executor->health, fail_no_memory("the proxy"));
    }
    RETURN_IF_FAILED(proxy_submit(staging->executor, NULL, 1));
    staging->is_polling = true;
    proxy_hurry(&staging->proxy);
    return RONDO_OK;
}

/* The proxy must poll from now on, since enqueueing blocks once the driver's queue is full. */
static rondo_status begin_enqueueing(struct executor *executor) {
    struct staging *staging = executor->context;
    pthread_mutex_lock(&staging->lock);
    atomic_fetch_add(&staging->enqueuers, 1);
    const rondo_status status = staging->is_polling ? RONDO_OK : start_polling(staging);
    pthread_mutex_unlock(&staging->lock);
    return status;
}

static void end_enqueueing(struct executor *executor) {
    atomic_fetch_sub(&((struct staging *)executor->context)->enqueuers, 1);
}

static rondo_status run_call(struct executor *executor, struct operation *operation) {
    rondo_status status = begin_enqueueing(executor);
    if (status == RONDO_OK) {
        status = gpu_executor_ops.run_call(executor, operation);
    }
    end_enqueueing(executor);
    return status;
}

static rondo_status run_group(struct queue_list *queues) {
    rondo_status status = RONDO_OK;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, queues, link) {
        const rondo_status begun = begin_enqueueing(queue_executor(queue));
        status = status == RONDO_OK ? begun : status;
    }
    if (status == RONDO_OK) {
        status = gpu_executor_ops.run_group(queues);
    }
    TAILQ_FOREACH(queue, queues, link) {
        end_enqueueing(queue_executor(queue));
    }
    return status;
}

/* ---- The life cycle ---- */

rondo_status staging_open(struct executor *executor) {
    static const struct progress_client client = {.end_task = end_load,
                                                  .is_settled = needs_no_post};
    RETURN_IF_FAILED(proxy_open(executor, sizeof(struct staging), serve, &client));
    struct staging *staging = executor->context;
    staging->executor = executor;
    pthread_mutex_init(&staging->lock, NULL);
    return RONDO_OK;
}

static void shut_down(struct executor *executor) {
    proxy_stop(executor->context, true);
}

static void close_staging(struct executor *executor) {
    gpu_executor_ops.close(executor);
    free(((struct staging *)executor->context)->queues);
    proxy_release(executor->context);
}

const struct executor_ops staging_executor_ops = {.kind = EXECUTOR_STAGING,
                                                  .run_call = run_call,
                                                  .run_group = run_group,
                                                  .shut_down = shut_down,
                                                  .close = close_staging,
                                                  .streams = &gpu_stream_ops};

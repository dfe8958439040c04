/*
 * The executor of a device communicator whose plans run on the host. Streams copy each operation to
 * pinned memory and post it, a load at a time, and the proxy runs the loads as host tasks.
 */
#include "exec/gpu/ferry.h"
#include "monitor/stall.h"
#include "progress/open.h"
#include "progress/progress.h"
#include "progress/proxy.h"
#include "trace/states.h"

/* A stream cannot wake a thread, so the proxy looks for its posts this often. */
#define STAGING_POLL (50 * MICROSECOND)
/* It looks more seldom once nothing has come for a while, as when a graph is never replayed. */
#define STAGING_SLOW_POLL (1 * MILLISECOND)
#define STAGING_SLOW_AFTER (1 * SECOND)

struct staging_queue {
    struct task_queue queue;
    struct task task; /* the latest load */
    bool is_running;
    bool is_last_load;
};

struct staging {
    struct progress progress;
    struct executor *executor;
    struct proxy *proxy;

    /*
     * Polling is the proxy's one piece of work. A caller submits it unless it is under way, and it
     * ends only if no caller is enqueueing and nothing that was enqueued can post any more.
     */
    pthread_mutex_t lock;
    bool is_polling;
    atomic_int enqueuers; /* it rises under the lock, and falls once the outlook shows the call */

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
    own->is_last_load = load->ends_lane;
    staging->group_queues = load->lane_count;
    progress_append(&staging->progress, &own->queue, &own->task);
}

static bool start_posted_loads(struct staging *staging) {
    struct gpu_executor *gpu = staging->executor->gpu;
    const size_t queue_count = ferry_lanes_in_use(gpu);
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

static enum ferry_outlook outlook_of(const struct staging *staging) {
    return atomic_load(&staging->enqueuers) > 0 ? FERRY_HAS_CALLS
                                                : ferry_outlook(staging->executor->gpu);
}

static bool stop_polling_if_idle(struct staging *staging) {
    pthread_mutex_lock(&staging->lock);
    const bool is_idle = outlook_of(staging) == FERRY_IDLE;
    staging->is_polling = !is_idle;
    pthread_mutex_unlock(&staging->lock);
    return is_idle;
}

/* Returns false if no post can come before the next call. */
static bool await_post(struct staging *staging) {
    const enum ferry_outlook outlook = outlook_of(staging);
    if (outlook == FERRY_IDLE) {
        return !stop_polling_if_idle(staging);
    }
    const bool is_slow = staging->idleness.waited >= STAGING_SLOW_AFTER;
    if (outlook == FERRY_HAS_CALLS || !is_slow) {
        staging->idleness.longest_sleep = is_slow ? STAGING_SLOW_POLL : STAGING_POLL;
        trace_state(&staging->state, EVENT_IDLE);
        backoff_pause(&staging->idleness);
        return true;
    }
    struct proxy *proxy = staging->proxy;
    doorbell_arm(&proxy->doorbell);
    if (outlook_of(staging) == outlook && !atomic_load(&proxy->is_stopped)) {
        trace_state(&staging->state, EVENT_SLEEP);
        doorbell_sleep(&proxy->doorbell, STAGING_SLOW_POLL);
    }
    doorbell_disarm(&proxy->doorbell);
    return true;
}

/* After an error or a stop `is_polling` stays set, so nobody submits the work again. */
static void serve(struct proxy *proxy) {
    struct staging *staging = proxy->owner;
    struct executor *executor = staging->executor;
    struct progress *progress = &staging->progress;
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
        return fail_no_memory("the proxy");
    }
    const rondo_status status = proxy_submit(staging->proxy, NULL, 1);
    staging->is_polling = status == RONDO_OK;
    proxy_hurry(staging->proxy);
    return status == RONDO_ERROR_USAGE ? fail(status, "comm was destroyed while a group used it")
                                       : status;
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

/* The proxy plans and signs each operation when its stream gets there. */
static const struct gpu_hooks hooks = {.begin = begin_enqueueing, .end = end_enqueueing};

static rondo_status run_call(struct executor *executor, struct operation *operation) {
    return gpu_enqueue_call(executor, operation, &hooks);
}

static rondo_status run_group(struct queue_list *queues) {
    return gpu_enqueue_group(queues, &hooks);
}

/* ---- The life cycle ---- */

rondo_status staging_open(struct executor *executor, struct doorbell **doorbell) {
    struct staging *staging = calloc(1, sizeof *staging);
    if (!staging) {
        return fail_no_memory("a communicator");
    }
    const rondo_status status = proxy_new(&staging->proxy, serve, staging);
    if (status != RONDO_OK) {
        free(staging);
        return status;
    }
    staging->progress = (struct progress){.end_task = end_load, .is_settled = needs_no_post};
    TAILQ_INIT(&staging->progress.queues);
    pthread_mutex_init(&staging->lock, NULL);
    staging->executor = executor;
    executor->context = staging;
    *doorbell = &staging->proxy->doorbell;
    return RONDO_OK;
}

static void shut_down(struct executor *executor) {
    proxy_stop(((struct staging *)executor->context)->proxy);
}

static void close_staging(struct executor *executor) {
    struct staging *staging = executor->context;
    gpu_executor_ops.close(executor);
    proxy_release(staging->proxy);
    pthread_mutex_destroy(&staging->lock);
    free(staging->queues);
    free(staging);
}

const struct executor_ops staging_executor_ops = {.kind = EXECUTOR_STAGING,
                                                  .run_call = run_call,
                                                  .run_group = run_group,
                                                  .shut_down = shut_down,
                                                  .close = close_staging,
                                                  .streams = &gpu_stream_ops};

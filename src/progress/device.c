/*
 * The executor of a device communicator. Kernels run its plans. If some of its links go through the
 * proxy, that thread forwards their slots for as long as a kernel may need it.
 */
#include "exec/gpu/executor.h"
#include "exec/gpu/one_sided/one_sided.h"
#include "progress/proxy.h"
#include "trace/recorder.h"
#include "util/timeouts.h"

/*
 * Polling is the proxy's one piece of work. A caller submits it unless it is under way, and it ends
 * only if no caller is enqueueing and no kernel can need it any more.
 */
struct device_proxy {
    struct proxy proxy;
    struct executor *executor;
    const struct traced_comm *traced;
    int64_t poll_period;
    pthread_mutex_t lock;
    bool is_polling;
    atomic_bool is_shut_down; /* it is set under the lock */
    atomic_int enqueuers;     /* it rises under the lock, and falls once the call is enqueued */
};

/* ---- On the proxy's thread ---- */

static bool is_needed(const struct device_proxy *own) {
    return atomic_load(&own->enqueuers) > 0 || gpu_needs_proxy(own->executor->gpu);
}

static bool end_polling_if_unneeded(struct device_proxy *own) {
    if (is_needed(own)) {
        return false;
    }
    pthread_mutex_lock(&own->lock);
    const bool ends = !is_needed(own);
    own->is_polling = !ends;
    pthread_mutex_unlock(&own->lock);
    return ends;
}

/* A kernel cannot wake a thread, though a socket can. */
static void pause_polling(const struct device_proxy *own, struct backoff *idleness,
                          struct span *state) {
    const bool is_slow = idleness->waited >= PROXY_POLLS_SLOWLY_AFTER;
    idleness->longest_sleep =
        is_slow ? max_time(PROXY_SLOW_POLL, own->poll_period) : own->poll_period;
    if (idleness->waited >= YIELD_FOR) {
        trace_state(state, is_slow ? EVENT_SLEEP : EVENT_IDLE);
    }
    backoff_pause(idleness);
}

/* After an error `is_polling` stays set, so nobody submits the work again. */
static void serve(struct proxy *proxy) {
    struct device_proxy *own = (struct device_proxy *)proxy;
    struct executor *executor = own->executor;
    gpu_bind_proxy(executor->gpu);
    struct backoff idleness = wait_start(executor);
    struct span state = {0};
    int64_t watch_at = clock_now() + MONITOR_PERIOD;
    while (health_is_ok(executor->health) && !atomic_load(&own->is_shut_down)) {
        const int64_t now = clock_now();
        const bool watches = now >= watch_at;
        watch_at = watches ? now + MONITOR_PERIOD : watch_at;
        bool has_moved;
        const rondo_status status = gpu_forward(executor, watches, &has_moved);
        if (own->traced->profiled) {
            profiler_proxy_has_looked(own->traced->profiled);
        }
        if (status != RONDO_OK) {
            health_fail_with_last_error(executor->health, status);
        } else if (has_moved) {
            trace_state(&state, EVENT_NONE);
            backoff_end(&idleness);
            idleness = wait_start(executor);
        } else if (idleness.waited >= YIELD_FOR && end_polling_if_unneeded(own)) {
            break;
        } else {
            pause_polling(own, &idleness, &state);
        }
    }
    backoff_end(&idleness);
    trace_state(&state, EVENT_NONE);
    if (own->traced->profiled) {
        gpu_trace_last_takes(executor->gpu);
        profiler_proxy_has_polled(own->traced->profiled);
    }
    gpu_recall_slots(executor->gpu);
    stall_reset(executor->stall);
    proxy_end_turn(proxy, 1);
}

/* ---- On the caller's thread ---- */

static int64_t trace_submission(const struct device_proxy *own) {
    if (own->traced->profiled) {
        profiler_proxy_will_poll(own->traced->profiled);
    }
    return trace_now();
}

/* The proxy must poll from now on, since enqueueing blocks once the driver's queue is full. */
static rondo_status begin_enqueueing(struct executor *executor) {
    struct device_proxy *own = executor->context;
    if (!own) {
        return RONDO_OK;
    }
    rondo_status status = RONDO_OK;
    pthread_mutex_lock(&own->lock);
    atomic_fetch_add(&own->enqueuers, 1);
    if (atomic_load(&own->is_shut_down)) {
        status = proxy_refuse(executor);
    } else if (!own->is_polling) {
        const int64_t start = trace_is_on() ? trace_submission(own) : 0;
        status = proxy_submit(executor, NULL, 1);
        own->is_polling = status == RONDO_OK;
        proxy_hurry(&own->proxy);
        trace_since(start, EVENT_APPEND, 1);
    }
    pthread_mutex_unlock(&own->lock);
    return status;
}

static void end_enqueueing(struct executor *executor) {
    struct device_proxy *own = executor->context;
    if (own) {
        atomic_fetch_sub(&own->enqueuers, 1);
    }
}

static rondo_status run_call(struct executor *executor, struct operation *operation) {
    rondo_status status = begin_enqueueing(executor);
    if (status == RONDO_OK) {
        status = gpu_run_call(executor, operation);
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
        status = gpu_run_group(queues);
    }
    TAILQ_FOREACH(queue, queues, link) {
        end_enqueueing(queue_executor(queue));
    }
    return status;
}

/* Pinning memory may wait for the GPU, so it is best done before any kernel waits for a put. */
static rondo_status listen_for_puts(struct executor *executor, bool is_mapped) {
    (void)is_mapped;
    return gpu_one_sided_open(executor);
}

/* ---- The life cycle. A set-up that failed may have left no `gpu`. ---- */

rondo_status device_open_proxy(struct executor *executor, const struct executor_setup *setup) {
    RETURN_IF_FAILED(proxy_open(executor, sizeof(struct device_proxy), serve, NULL));
    struct device_proxy *own = executor->context;
    own->executor = executor;
    own->traced = setup->traced;
    own->poll_period = PROXY_POLL * setup->ranks_per_core; /* or a crowded core would only poll */
    own->proxy.keeps_its_thread = setup->network->ops && setup->network->ops->needs_lasting_threads;
    pthread_mutex_init(&own->lock, NULL);
    return RONDO_OK;
}

/* The thread stays until the close, since a plugin may use what it has left there until then. */
static void shut_down(struct executor *executor) {
    struct device_proxy *own = executor->context;
    if (!own) {
        return;
    }
    pthread_mutex_lock(&own->lock);
    atomic_store(&own->is_shut_down, true);
    pthread_mutex_unlock(&own->lock);
    struct backoff backoff = backoff_start(NULL, QUICK_POLL_PERIOD, true);
    while (proxy_is_busy(&own->proxy)) {
        backoff_pause(&backoff);
    }
}

static void close_device(struct executor *executor) {
    if (executor->gpu) {
        gpu_executor_close(executor->gpu);
    }
    if (executor->context) {
        proxy_stop(executor->context, true);
        proxy_release(executor->context);
    }
}

const struct executor_ops device_executor_ops = {.run_call = run_call,
                                                 .run_group = run_group,
                                                 .listen_for_puts = listen_for_puts,
                                                 .shut_down = shut_down,
                                                 .close = close_device,
                                                 .streams = &gpu_stream_ops};

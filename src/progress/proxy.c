#include "progress/proxy.h"

#include "trace/recorder.h"
#include "util/system.h"
#include "util/timeouts.h"

enum {
    DOZES_BEFORE_SLEEP = 20
};

rondo_status proxy_open(struct executor *executor, size_t bytes, void (*serve)(struct proxy *proxy),
                        const struct progress_client *client) {
    struct proxy *proxy = calloc(1, bytes);
    if (!proxy) {
        return fail_no_memory("a communicator");
    }
    *proxy = (struct proxy){.references = 1, .serve = serve, .lock = PTHREAD_MUTEX_INITIALIZER};
    progress_init(&proxy->progress, client);
    TAILQ_INIT(&proxy->submitted);
    executor->context = proxy;
    return RONDO_OK;
}

void proxy_retain(struct proxy *proxy) {
    atomic_fetch_add(&proxy->references, 1);
}

void proxy_release(struct proxy *proxy) {
    if (atomic_fetch_sub(&proxy->references, 1) == 1) {
        free(proxy);
    }
}

void proxy_hurry(struct proxy *proxy) {
    doorbell_wake(&proxy->doorbell);
}

static void wake_unless_dozing(struct proxy *proxy) {
    if (!atomic_load(&proxy->is_dozing)) {
        proxy_hurry(proxy);
    }
}

bool proxy_take_turn(struct proxy *proxy) {
    if (atomic_load(&proxy->unfinished) == 0 || atomic_exchange(&proxy->turn_is_taken, true)) {
        return false;
    }
    if (atomic_load(&proxy->unfinished) == 0) {
        proxy_end_turn(proxy, 0);
        return false;
    }
    return true;
}

void proxy_ask_for_turn(struct proxy *proxy) {
    atomic_store(&proxy->turn_is_wanted, true);
}

void proxy_end_turn(struct proxy *proxy, size_t finished) {
    atomic_fetch_sub(&proxy->unfinished, finished);
    atomic_store(&proxy->turn_is_taken, false);
    if (atomic_load(&proxy->unfinished) > 0) {
        wake_unless_dozing(proxy);
    }
}

size_t proxy_take_tasks(struct proxy *proxy, struct task_list *tasks) {
    pthread_mutex_lock(&proxy->lock);
    TAILQ_CONCAT(tasks, &proxy->submitted, link);
    const unsigned submissions = atomic_load(&proxy->submissions);
    const unsigned taken = atomic_exchange(&proxy->submissions_taken, submissions);
    pthread_mutex_unlock(&proxy->lock);
    return submissions - taken;
}

/* ---- The thread ---- */

/* Returns whether the thread may end. Once the proxy is stopped, proxy_stop sees to it instead. */
static bool detach_if_idle(struct proxy *proxy) {
    pthread_mutex_lock(&proxy->lock);
    const bool is_idle = !proxy_is_busy(proxy) && !atomic_load(&proxy->is_stopped);
    if (is_idle) {
        pthread_detach(pthread_self());
        atomic_store(&proxy->has_thread, false);
    }
    pthread_mutex_unlock(&proxy->lock);
    return is_idle;
}

static void *proxy_main(void *argument) {
    struct proxy *proxy = argument;
    struct span state = {0};
    unsigned submissions = 0;
    int idle_looks = 0; /* each ends in a doze, and the last in a sleep */
    for (;;) {
        doorbell_arm(&proxy->doorbell);
        const bool is_stopped = atomic_load(&proxy->is_stopped);
        if (is_stopped && !proxy_is_busy(proxy)) {
            break;
        }
        const unsigned submissions_before = submissions;
        submissions = atomic_load(&proxy->submissions);
        if (is_stopped || submissions != submissions_before) {
            idle_looks = 0;
        }
        atomic_store(&proxy->is_dozing, idle_looks < DOZES_BEFORE_SLEEP);
        if (!atomic_exchange(&proxy->turn_is_wanted, false) && proxy_take_turn(proxy)) {
            doorbell_disarm(&proxy->doorbell);
            trace_state(&state, EVENT_NONE);
            proxy->serve(proxy);
            idle_looks = 0;
        } else if (idle_looks < DOZES_BEFORE_SLEEP) {
            trace_state(&state, EVENT_IDLE);
            doorbell_sleep(&proxy->doorbell, PROXY_DOZE);
            idle_looks++;
        } else if (idle_looks > DOZES_BEFORE_SLEEP && !proxy->keeps_its_thread &&
                   detach_if_idle(proxy)) {
            break;
        } else if (!proxy_is_busy(proxy) || atomic_load(&proxy->turn_is_taken)) {
            trace_state(&state, EVENT_SLEEP);
            doorbell_sleep(&proxy->doorbell,
                           trace_is_on() ? IDLE_LIMIT_WHILE_TRACING : PROXY_IDLE_LIMIT);
            idle_looks = DOZES_BEFORE_SLEEP + 1;
        }
    }
    trace_state(&state, EVENT_NONE);
    proxy_release(proxy);
    return NULL;
}

/* Under the lock. */
static rondo_status ensure_thread(struct proxy *proxy) {
    if (atomic_load(&proxy->has_thread) || atomic_load(&proxy->is_stopped)) {
        return RONDO_OK;
    }
    proxy_retain(proxy);
    const rondo_status status = thread_start(&proxy->thread, "rondo-proxy", proxy_main, proxy);
    atomic_store(&proxy->has_thread, status == RONDO_OK);
    atomic_fetch_sub(&proxy->references, status != RONDO_OK);
    return status;
}

rondo_status proxy_start(struct proxy *proxy) {
    if (atomic_load(&proxy->has_thread)) {
        return RONDO_OK;
    }
    pthread_mutex_lock(&proxy->lock);
    const rondo_status status = ensure_thread(proxy);
    pthread_mutex_unlock(&proxy->lock);
    return status;
}

rondo_status proxy_refuse(const struct executor *executor) {
    RETURN_IF_FAILED(health_status(executor->health));
    return fail(RONDO_ERROR_USAGE, "comm was destroyed while a group used it");
}

rondo_status proxy_submit(struct executor *executor, struct task_list *tasks, size_t count) {
    struct proxy *proxy = executor->context;
    pthread_mutex_lock(&proxy->lock);
    const bool is_stopped = atomic_load(&proxy->is_stopped);
    const rondo_status status = ensure_thread(proxy);
    if (status == RONDO_OK && !is_stopped) {
        if (tasks) {
            TAILQ_CONCAT(&proxy->submitted, tasks, link);
        }
        atomic_fetch_add(&proxy->unfinished, count);
        atomic_fetch_add(&proxy->submissions, 1);
    }
    pthread_mutex_unlock(&proxy->lock);
    if (is_stopped) {
        return proxy_refuse(executor);
    }
    wake_unless_dozing(proxy);
    /* Other work of the group may be under way, so the communicator cannot go on without this. */
    return status == RONDO_OK ? RONDO_OK : health_fail_with_last_error(executor->health, status);
}

void proxy_stop(struct proxy *proxy, bool waits) {
    pthread_mutex_lock(&proxy->lock);
    const bool was_stopped = atomic_exchange(&proxy->is_stopped, true);
    pthread_mutex_unlock(&proxy->lock);
    if (was_stopped || !atomic_load(&proxy->has_thread)) {
        return;
    }
    proxy_hurry(proxy);
    if (waits) {
        pthread_join(proxy->thread, NULL);
    } else {
        pthread_detach(proxy->thread);
    }
}

#include "progress/proxy.h"

#include "trace/states.h"
#include "util/clock.h"
#include "util/status.h"
#include "util/system.h"

#include <stdlib.h>

#define DOZE (500 * MICROSECOND)
#define LONGEST_SLEEP (3600 * SECOND)

enum {
    DOZES_BEFORE_SLEEP = 20
};

rondo_status proxy_new(struct proxy **proxy, void *owner) {
    struct proxy *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    made->owner = owner;
    atomic_init(&made->references, 1);
    pthread_mutex_init(&made->lock, NULL);
    *proxy = made;
    return RONDO_OK;
}

void proxy_retain(struct proxy *proxy) {
    atomic_fetch_add(&proxy->references, 1);
}

void proxy_release(struct proxy *proxy) {
    if (atomic_fetch_sub(&proxy->references, 1) == 1) {
        pthread_mutex_destroy(&proxy->lock);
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

void proxy_end_turn(struct proxy *proxy, size_t finished_tasks) {
    atomic_fetch_sub(&proxy->unfinished, finished_tasks);
    atomic_store(&proxy->turn_is_taken, false);
    if (atomic_load(&proxy->unfinished) > 0) {
        wake_unless_dozing(proxy);
    }
}

enum proxy_answer proxy_enqueue(struct proxy *proxy, void *work, size_t task_count) {
    enum proxy_answer answer = PROXY_ACCEPTED;
    pthread_mutex_lock(&proxy->lock);
    const unsigned enqueued = atomic_load(&proxy->enqueued);
    if (atomic_load(&proxy->is_stopped)) {
        answer = PROXY_STOPPED;
    } else if (enqueued - atomic_load(&proxy->dequeued) == PROXY_QUEUE_LENGTH) {
        answer = PROXY_FULL;
    } else {
        atomic_fetch_add(&proxy->unfinished, task_count);
        proxy->queue[enqueued % PROXY_QUEUE_LENGTH] = work;
        atomic_store(&proxy->enqueued, enqueued + 1);
    }
    pthread_mutex_unlock(&proxy->lock);
    wake_unless_dozing(proxy);
    return answer;
}

void *proxy_dequeue(struct proxy *proxy) {
    const unsigned dequeued = atomic_load(&proxy->dequeued);
    if (dequeued == atomic_load(&proxy->enqueued)) {
        return NULL;
    }
    void *work = proxy->queue[dequeued % PROXY_QUEUE_LENGTH];
    atomic_store(&proxy->dequeued, dequeued + 1);
    return work;
}

static void *proxy_main(void *argument) {
    struct proxy *proxy = argument;
    struct span state = {0};
    unsigned enqueued = 0;
    int dozes_left = DOZES_BEFORE_SLEEP;
    for (;;) {
        doorbell_arm(&proxy->doorbell);
        const bool is_stopped = atomic_load(&proxy->is_stopped);
        if (is_stopped && !proxy_is_busy(proxy)) {
            break;
        }
        const unsigned enqueued_before = enqueued;
        enqueued = atomic_load(&proxy->enqueued);
        if (is_stopped || enqueued != enqueued_before) {
            dozes_left = DOZES_BEFORE_SLEEP;
        }
        atomic_store(&proxy->is_dozing, dozes_left > 0);
        if (!atomic_exchange(&proxy->turn_is_wanted, false) && proxy_take_turn(proxy)) {
            doorbell_disarm(&proxy->doorbell);
            trace_state(&state, EVENT_NONE);
            proxy->serve(proxy);
            dozes_left = DOZES_BEFORE_SLEEP;
        } else if (dozes_left > 0) {
            trace_state(&state, EVENT_IDLE);
            doorbell_sleep(&proxy->doorbell, DOZE);
            dozes_left--;
        } else if (!proxy_is_busy(proxy) || atomic_load(&proxy->turn_is_taken)) {
            trace_state(&state, EVENT_SLEEP);
            doorbell_sleep(&proxy->doorbell, LONGEST_SLEEP);
        }
    }
    trace_state(&state, EVENT_NONE);
    proxy_release(proxy);
    return NULL;
}

rondo_status proxy_start(struct proxy *proxy, void (*serve)(struct proxy *proxy)) {
    if (atomic_load(&proxy->has_thread)) {
        return RONDO_OK;
    }
    rondo_status status = RONDO_OK;
    pthread_mutex_lock(&proxy->lock);
    if (!atomic_load(&proxy->has_thread) && !atomic_load(&proxy->is_stopped)) {
        proxy->serve = serve;
        proxy_retain(proxy);
        status = thread_start(&proxy->thread, "rondo-proxy", proxy_main, proxy);
        atomic_store(&proxy->has_thread, status == RONDO_OK);
        atomic_fetch_sub(&proxy->references, status != RONDO_OK);
    }
    pthread_mutex_unlock(&proxy->lock);
    return status;
}

void proxy_stop(struct proxy *proxy) {
    pthread_mutex_lock(&proxy->lock);
    const bool was_stopped = atomic_exchange(&proxy->is_stopped, true);
    pthread_mutex_unlock(&proxy->lock);
    if (was_stopped || !atomic_load(&proxy->has_thread)) {
        return;
    }
    proxy_hurry(proxy);
    if (pthread_equal(proxy->thread, pthread_self())) {
        pthread_detach(proxy->thread);
    } else {
        pthread_join(proxy->thread, NULL);
    }
}

/*
 * Each connect or accept of a plugin runs on a thread of its own. In some plugins they block until
 * the peer has done its part, and for ever if the peer has gone.
 */
#include "transport/plugin/connection.h"
#include "util/backoff.h"
#include "util/clock.h"
#include "util/status.h"
#include "util/system.h"

#include <stdlib.h>

#define CONNECT_RETRY_EVERY (10 * MILLISECOND)
/* The peer's call may have failed at once, and it waits only so long to hear why. */
#define CHECK_DESCRIPTORS_EVERY (200 * MILLISECOND)

/* Whoever finds that the other has let go frees it. */
struct connect_thread {
    struct connect_order order;
    struct connect_result result; /* the thread's own until it is finished */
    pthread_mutex_t lock;
    bool is_finished;
    atomic_bool is_abandoned;
};

static void discard(struct connect_thread *thread) {
    const struct net_table_v5 *calls = &thread->order.plugin->calls;
    void *listener = thread->order.listener;
    if (thread->result.net_comm && !thread->result.may_be_unfinished) {
        (listener ? calls->close_receiver : calls->close_sender)(thread->result.net_comm);
    }
    if (listener) {
        calls->close_listener(listener);
    }
    free(thread);
}

/* A plugin keeps the state of an unfinished connect in the handle. */
static bool call_settles_it(struct connect_thread *thread) {
    struct connect_order *order = &thread->order;
    const struct net_table_v5 *calls = &order->plugin->calls;
    void *net_comm = NULL;
    const int outcome = order->listener ? calls->accept(order->listener, &net_comm)
                                        : calls->connect(order->device, order->handle, &net_comm);
    if (outcome != NET_SUCCESS) {
        plugin_explain(order->listener ? "accept" : "connect", outcome, &thread->result.trouble);
        return true;
    }
    thread->result.net_comm = net_comm;
    return net_comm != NULL;
}

/* A plugin that gets no descriptor may only ever say that it is not ready. */
static bool lacks_descriptors(struct connect_thread *thread, int64_t *had_some_at) {
    const int64_t now = clock_now();
    if (now - *had_some_at < CHECK_DESCRIPTORS_EVERY) {
        return false;
    }
    if (!plugin_lacks_descriptors()) {
        *had_some_at = now;
        return false;
    }
    text_add(&thread->result.trouble, "its %s did not finish",
             thread->order.listener ? "accept" : "connect");
    return true;
}

static void *run(void *argument) {
    struct connect_thread *thread = argument;
    struct backoff backoff = backoff_start(NULL, CONNECT_RETRY_EVERY, true);
    thread->result.may_be_unfinished = !thread->order.listener;
    int64_t had_some_at = clock_now();
    while (!call_settles_it(thread) && !atomic_load(&thread->is_abandoned) &&
           !lacks_descriptors(thread, &had_some_at)) {
        thread->result.may_be_unfinished = false;
        backoff_pause(&backoff);
    }
    pthread_mutex_lock(&thread->lock);
    thread->is_finished = true;
    const bool is_abandoned = atomic_load(&thread->is_abandoned);
    if (!is_abandoned) {
        doorbell_wake(thread->order.doorbell);
    }
    pthread_mutex_unlock(&thread->lock);
    if (is_abandoned) {
        discard(thread);
    }
    return NULL;
}

rondo_status connect_thread_start(const struct connect_order *order,
                                  struct connect_thread **thread) {
    struct connect_thread *made = malloc(sizeof *made);
    if (!made) {
        return fail_no_memory("a connection");
    }
    *made = (struct connect_thread){.order = *order, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_t id;
    const rondo_status status = thread_start(&id, "rondo-connect", run, made);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    pthread_detach(id);
    *thread = made;
    return RONDO_OK;
}

bool connect_thread_collect(struct connect_thread **thread, struct connect_result *result) {
    pthread_mutex_lock(&(*thread)->lock);
    const bool is_finished = (*thread)->is_finished;
    pthread_mutex_unlock(&(*thread)->lock);
    if (is_finished) {
        *result = (*thread)->result;
        free(*thread);
        *thread = NULL;
    }
    return is_finished;
}

void connect_thread_abandon(struct connect_thread *thread) {
    pthread_mutex_lock(&thread->lock);
    atomic_store(&thread->is_abandoned, true);
    const bool is_finished = thread->is_finished;
    pthread_mutex_unlock(&thread->lock);
    if (is_finished) {
        discard(thread);
    }
}

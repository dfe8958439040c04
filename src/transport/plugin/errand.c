#include "transport/plugin/errand.h"

#include "util/backoff.h"
#include "util/clock.h"
#include "util/status.h"
#include "util/system.h"

#include <stdlib.h>

#define LONGEST_SLEEP (10 * MILLISECOND)
/* The peer's call may have failed at once, and it waits only so long to hear why. */
#define CHECK_DESCRIPTORS_EVERY (200 * MILLISECOND)

/* Whoever finds that the other has let go frees it. */
struct errand {
    struct errand_order order;
    struct errand_result result; /* the thread's own until it is finished */
    pthread_mutex_t lock;
    bool is_finished;
    atomic_bool is_abandoned;
};

static void discard(struct errand *errand) {
    const struct net_table_v5 *calls = &errand->order.plugin->calls;
    void *listener = errand->order.listener;
    if (errand->result.connection && !errand->result.may_be_unfinished) {
        (listener ? calls->close_receiver : calls->close_sender)(errand->result.connection);
    }
    if (listener) {
        calls->close_listener(listener);
    }
    free(errand);
}

/* A plugin keeps the state of an unfinished connect in the handle. */
static bool call_settles_it(struct errand *errand) {
    struct errand_order *order = &errand->order;
    const struct net_table_v5 *calls = &order->plugin->calls;
    void *connection = NULL;
    const int outcome = order->listener ? calls->accept(order->listener, &connection)
                                        : calls->connect(order->device, order->handle, &connection);
    if (outcome != NET_SUCCESS) {
        plugin_explain(order->listener ? "accept" : "connect", outcome, &errand->result.trouble);
        return true;
    }
    errand->result.connection = connection;
    return connection != NULL;
}

/* A plugin that gets no descriptor may only ever say that it is not ready. */
static bool lacks_descriptors(struct errand *errand, int64_t *had_some_at) {
    const int64_t now = clock_now();
    if (now - *had_some_at < CHECK_DESCRIPTORS_EVERY) {
        return false;
    }
    if (!plugin_lacks_descriptors()) {
        *had_some_at = now;
        return false;
    }
    text_add(&errand->result.trouble, "its %s did not finish",
             errand->order.listener ? "accept" : "connect");
    return true;
}

static void *run(void *argument) {
    struct errand *errand = argument;
    struct backoff backoff = backoff_start(NULL, LONGEST_SLEEP, true);
    errand->result.may_be_unfinished = !errand->order.listener;
    int64_t had_some_at = clock_now();
    while (!call_settles_it(errand) && !atomic_load(&errand->is_abandoned) &&
           !lacks_descriptors(errand, &had_some_at)) {
        errand->result.may_be_unfinished = false;
        backoff_pause(&backoff);
    }
    pthread_mutex_lock(&errand->lock);
    errand->is_finished = true;
    const bool is_abandoned = atomic_load(&errand->is_abandoned);
    if (!is_abandoned) {
        doorbell_wake(errand->order.doorbell);
    }
    pthread_mutex_unlock(&errand->lock);
    if (is_abandoned) {
        discard(errand);
    }
    return NULL;
}

rondo_status errand_start(const struct errand_order *order, struct errand **errand) {
    struct errand *made = malloc(sizeof *made);
    if (!made) {
        return fail_no_memory("a connection");
    }
    *made = (struct errand){.order = *order, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_t thread;
    const rondo_status status = thread_start(&thread, "rondo-connect", run, made);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    pthread_detach(thread);
    *errand = made;
    return RONDO_OK;
}

bool errand_collect(struct errand **errand, struct errand_result *result) {
    pthread_mutex_lock(&(*errand)->lock);
    const bool is_finished = (*errand)->is_finished;
    pthread_mutex_unlock(&(*errand)->lock);
    if (is_finished) {
        *result = (*errand)->result;
        free(*errand);
        *errand = NULL;
    }
    return is_finished;
}

void errand_abandon(struct errand *errand) {
    pthread_mutex_lock(&errand->lock);
    atomic_store(&errand->is_abandoned, true);
    const bool is_finished = errand->is_finished;
    pthread_mutex_unlock(&errand->lock);
    if (is_finished) {
        discard(errand);
    }
}

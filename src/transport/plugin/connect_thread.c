/*
 * Each connect or accept of a plugin runs on a thread of its own. In some plugins they block until
 * the peer has done its part, and for ever if the peer has gone.
 */
#include "transport/plugin/connection.h"
#include "util/backoff.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>

struct connect_thread {
    const struct net_table_v5 *calls;
    int device;
    void *listener; /* to accept from, or NULL to connect to `handle` */
    char handle[NET_HANDLE_BYTES];

    /* The thread's own until it has let go. */
    void *net_comm;
    struct text trouble;
    bool may_be_unfinished; /* the first connect gave it, and the plugin may still be connecting */

    /* The thread and its connector each exchange it when they let go, and the second one frees. */
    atomic_bool one_has_let_go;
};

struct doorbell plugin_doorbell;

void connect_thread_let_go(struct connect_thread *thread) {
    if (!atomic_exchange(&thread->one_has_let_go, true)) {
        return;
    }
    const struct net_table_v5 *calls = thread->calls;
    void *listener = thread->listener;
    if (thread->net_comm && !thread->may_be_unfinished) {
        (listener ? calls->close_receiver : calls->close_sender)(thread->net_comm);
    }
    if (listener) {
        calls->close_listener(listener);
    }
    free(thread);
}

/* A plugin keeps the state of an unfinished connect in the handle. */
static bool call_settles_it(struct connect_thread *thread) {
    const struct net_table_v5 *calls = thread->calls;
    void *net_comm = NULL;
    const int outcome = thread->listener
                            ? calls->accept(thread->listener, &net_comm)
                            : calls->connect(thread->device, thread->handle, &net_comm);
    if (outcome != NET_SUCCESS) {
        plugin_explain(thread->listener ? "accept" : "connect", outcome, &thread->trouble);
        return true;
    }
    thread->net_comm = net_comm;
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
    text_add(&thread->trouble, "its %s did not finish", thread->listener ? "accept" : "connect");
    return true;
}

static void *run(void *argument) {
    struct connect_thread *thread = argument;
    struct backoff backoff = backoff_start(NULL, CONNECT_RETRY_EVERY, true);
    thread->may_be_unfinished = !thread->listener;
    int64_t had_some_at = clock_now();
    while (!call_settles_it(thread) && !atomic_load(&thread->one_has_let_go) &&
           !lacks_descriptors(thread, &had_some_at)) {
        thread->may_be_unfinished = false;
        backoff_pause(&backoff);
    }
    connect_thread_let_go(thread);
    doorbell_wake(&plugin_doorbell);
    return NULL;
}

rondo_status connect_thread_start(const struct connection *connection, struct connector *connector,
                                  const char handle[NET_HANDLE_BYTES]) {
    struct connect_thread *thread = malloc(sizeof *thread);
    if (!thread) {
        return fail_no_memory("a connection");
    }
    *thread = (struct connect_thread){.calls = &connection->plugin->calls,
                                      .device = connection->device,
                                      .listener = connector->listener};
    memcpy(thread->handle, handle, sizeof thread->handle);
    pthread_t id;
    const rondo_status status = thread_start(&id, "rondo-connect", run, thread);
    if (status != RONDO_OK) {
        free(thread);
        return status;
    }
    pthread_detach(id);
    connector->connect_thread = thread;
    return RONDO_OK;
}

bool connect_thread_collect(struct connector *connector, struct text *trouble) {
    struct connect_thread *thread = connector->connect_thread;
    if (!thread || !atomic_load(&thread->one_has_let_go)) {
        return false;
    }
    connector->net_comm = thread->net_comm;
    connector->may_be_unfinished = thread->may_be_unfinished;
    connector->connect_thread = NULL;
    *trouble = thread->trouble;
    free(thread);
    return true;
}

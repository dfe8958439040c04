/*
 * A communicator's calls of listen, connect and accept take turns on one thread, which lasts as
 * long as the communicator. AWS's plugin makes an endpoint for each thread that calls them, and
 * gives up all of an endpoint's connections when one is aborted.
 *
 * In some plugins connect and accept block until the peer has done its part, and for ever if the
 * peer has gone. Another thread is therefore added whenever a call waits and all threads are
 * blocked.
 */
#pragma once

#include "transport/plugin/abi.h"
#include "util/doorbell.h"
#include "util/text.h"

#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

struct plugin_instance;

typedef void instance_releaser(struct plugin_instance *instance);

/* The lock guards the calls and the threads too. It is not held during a call. */
struct connect_threads {
    pthread_mutex_t lock;
    pthread_cond_t has_news;
    TAILQ_HEAD(, connect_call) queue;
    int queue_length;
    TAILQ_HEAD(, connect_thread) threads;
    int user_count; /* the communicator, and the threads that it could not wait for */
    instance_releaser *release;
};

enum connect_kind {
    CONNECT_LISTEN,
    CONNECT_CONNECT,
    CONNECT_ACCEPT
};

/* One end of a plugin's connection, as far as it has been made. */
struct plugin_end {
    char handle[NET_HANDLE_BYTES]; /* listen writes it, and connect reads it */
    void *listener;                /* it stays open, as some plugins' receivers depend on it */
    void *net_comm;
    /* The first connect gave it, and the plugin may still be connecting. It must not be closed. */
    bool may_be_unfinished;
    struct connect_call *call; /* while one is under way */
};

/* Rung when a call has finished. The progress thread sleeps on it. */
extern struct doorbell plugin_doorbell;

/* Starts the call, which is repeated until it gives something or fails. */
rondo_status plugin_end_start(struct plugin_instance *instance, struct plugin_end *end,
                              enum connect_kind kind);

/*
 * False while the call is under way; keep asking. Then the end has what the call gave, or else
 * `trouble` says why not.
 */
bool plugin_end_collect(struct plugin_instance *instance, struct plugin_end *end,
                        struct text *trouble);

/* Call it after plugin_enter. If a call is blocked, its thread closes the end when it returns. */
void plugin_end_close(struct plugin_instance *instance, struct plugin_end *end);

/* ---- For instance.c ---- */

void connect_threads_open(struct connect_threads *threads);

/* It calls `release`, unless threads are still in the plugin. The last of those then does. */
void connect_threads_close(struct plugin_instance *instance, instance_releaser *release);

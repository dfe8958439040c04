/*
 * A communicator's proxy: a thread, and a bounded queue of work for it.
 *
 * Whoever holds the *turn* does the work. That is the thread by default, but one that waits for a
 * result may take the turn and save the hand-off. So that small work need not wake it either, the
 * thread dozes for a while after any activity, and only then sleeps until it is woken.
 *
 * The proxy is counted apart from its owner, which it may outlive. The owner lives for as long as
 * there is unfinished work, so the holder of the turn may always use it.
 *
 * Ordering. All atomics are sequentially consistent. The thread clears `is_dozing` and then looks
 * for work and a free turn; others add work or free the turn, and then load `is_dozing`.
 */
#ifndef RONDO_PROGRESS_PROXY_H
#define RONDO_PROGRESS_PROXY_H

#include "rondo.h"
#include "util/doorbell.h"

#include <pthread.h>
#include <stdbool.h>

enum {
    PROXY_QUEUE_LENGTH = 256
};

struct proxy {
    atomic_size_t unfinished; /* tasks, queued or under way */
    atomic_bool turn_is_taken;
    atomic_bool turn_is_wanted;
    atomic_bool is_dozing;
    atomic_bool is_stopped;
    atomic_int references;
    struct doorbell doorbell;

    /* Called on the thread with the turn, which it must end. */
    void (*serve)(struct proxy *proxy);
    void *owner;

    pthread_mutex_t lock; /* to start, to stop and to enqueue */
    pthread_t thread;
    atomic_bool has_thread;
    atomic_uint enqueued;
    atomic_uint dequeued;
    void *queue[PROXY_QUEUE_LENGTH];
};

rondo_status proxy_new(struct proxy **proxy, void *owner);
void proxy_retain(struct proxy *proxy);
void proxy_release(struct proxy *proxy);

/* Starts the thread, unless it has been started or stopped before. */
rondo_status proxy_start(struct proxy *proxy, void (*serve)(struct proxy *proxy));

/* Refuses further work, and waits for the thread to finish the rest, unless this is that thread. */
void proxy_stop(struct proxy *proxy);

enum proxy_answer {
    PROXY_ACCEPTED,
    PROXY_FULL,
    PROXY_STOPPED
};

/* The thread comes to it within a doze, or at once after proxy_hurry. */
enum proxy_answer proxy_enqueue(struct proxy *proxy, void *work, size_t task_count);
void proxy_hurry(struct proxy *proxy);

/* If not, all that was done with the turn is visible. */
static inline bool proxy_is_busy(const struct proxy *proxy) {
    return atomic_load_explicit(&proxy->unfinished, memory_order_acquire) > 0;
}

static inline bool proxy_has_queued_work(const struct proxy *proxy) {
    return atomic_load(&proxy->dequeued) != atomic_load(&proxy->enqueued);
}

/* Fails if there is no work, or if the turn is taken. */
bool proxy_take_turn(struct proxy *proxy);

/* Asks the thread to leave the turn free for a doze when it next ends one. */
void proxy_ask_for_turn(struct proxy *proxy);

/* With the turn. NULL if the queue is empty. */
void *proxy_dequeue(struct proxy *proxy);

void proxy_end_turn(struct proxy *proxy, size_t finished_tasks);

#endif

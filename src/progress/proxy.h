/*
 * A rank's proxy: a thread that works in the background, and the tasks that are submitted to it.
 *
 * Whoever holds the *turn* does the work. That is the thread by default, but one that waits for a
 * result may take the turn and save the hand-off. So that small work need not wake it either, the
 * thread dozes for a while after any activity. It then sleeps, and ends if nothing wakes it. The
 * next submission starts another.
 *
 * The proxy is an executor's context, and is counted apart, since it may outlive the executor. That
 * lives for as long as there is unfinished work, so the holder of the turn may always use it.
 *
 * Ordering. All atomics are sequentially consistent. The thread clears `is_dozing` and then looks
 * for work and a free turn; others add work or free the turn, and then load `is_dozing`. Work is
 * added under `lock`, and the thread gives up `has_thread` under it, only if there is none.
 */
#pragma once

#include "progress/progress.h"

#include <pthread.h>

struct proxy {
    struct progress progress; /* it belongs to the holder of the turn */
    atomic_size_t unfinished; /* tasks, submitted or under way */
    atomic_bool turn_is_taken;
    atomic_bool turn_is_wanted;
    atomic_bool is_dozing;
    atomic_bool is_stopped;
    bool keeps_its_thread; /* until it is stopped; set before the first submission */
    atomic_int references;
    struct doorbell doorbell;

    /* Called on the thread with the turn, which it must end. */
    void (*serve)(struct proxy *proxy);

    pthread_mutex_t lock; /* for writing the rest, and `is_stopped` */
    pthread_t thread;
    atomic_bool has_thread;
    atomic_uint submissions; /* so far */
    atomic_uint submissions_taken;
    struct task_list submitted;
};

/* The proxy is the first member of a struct of `bytes`, which starts as zeros. */
rondo_status proxy_open(struct executor *executor, size_t bytes, void (*serve)(struct proxy *proxy),
                        const struct progress_client *client);
void proxy_retain(struct proxy *proxy);
void proxy_release(struct proxy *proxy);

/* Starts the thread ahead of a submission, while a failure has no consequences yet. */
rondo_status proxy_start(struct proxy *proxy);

/* Refuses further work. The thread finishes the rest and ends, which this may wait for. */
void proxy_stop(struct proxy *proxy, bool waits);

/*
 * Adds `count` to the unfinished work, and takes over the tasks, which may be NULL. The thread
 * comes to them within a doze, or at once after proxy_hurry.
 */
rondo_status proxy_submit(struct executor *executor, struct task_list *tasks, size_t count);
void proxy_hurry(struct proxy *proxy);

/* The error for work that comes too late. */
rondo_status proxy_refuse(const struct executor *executor);

/* If not, all that was done with the turn is visible. */
static inline bool proxy_is_busy(const struct proxy *proxy) {
    return atomic_load_explicit(&proxy->unfinished, memory_order_acquire) > 0;
}

static inline bool proxy_has_submitted_tasks(const struct proxy *proxy) {
    return atomic_load(&proxy->submissions_taken) != atomic_load(&proxy->submissions);
}

/* Fails if there is no work, or if the turn is taken. */
bool proxy_take_turn(struct proxy *proxy);

/* Asks the thread to leave the turn free for a doze when it next ends one. */
void proxy_ask_for_turn(struct proxy *proxy);

/* With the turn: moves the submitted tasks to the list, and returns the number of submissions. */
size_t proxy_take_tasks(struct proxy *proxy, struct task_list *tasks);

void proxy_end_turn(struct proxy *proxy, size_t finished);

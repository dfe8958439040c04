/*
 * A rank's watcher thread. It stands for the rank's life in the peer table, watches the other
 * ranks' lives, and does its owner's periodic work. It makes no call that could block it for long.
 */
#ifndef RONDO_MONITOR_WATCHER_H
#define RONDO_MONITOR_WATCHER_H

#include "peers/peer_table.h"

#include <semaphore.h>

#define WATCHER_TICK (20 * MILLISECOND)

struct watcher {
    const struct peer_table *peers;
    const char *comm_name;
    int device;
    void (*tick)(void *owner);
    void *owner;

    /* The rest is the watcher's. */
    pthread_t thread;
    bool running;
    atomic_bool stopping;
    sem_t signed_in;
    struct failure sign_in; /* how it went; the semaphore publishes it */
};

/* Returns once the rank is in the peer table. */
rondo_status watcher_start(struct watcher *watcher);

/* Depart from the peer table first, or the rank counts as dead. Safe if it never started. */
void watcher_stop(struct watcher *watcher);

#endif

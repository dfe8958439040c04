#include "monitor/watcher.h"

#include "util/system.h"

#include <stdio.h>

static void *watcher_main(void *argument) {
    struct watcher *watcher = argument;
    const rondo_status status = peers_sign_in(watcher->peers, watcher->comm_name, watcher->device);
    watcher->sign_in.status = status;
    if (status != RONDO_OK) {
        snprintf(watcher->sign_in.text, sizeof watcher->sign_in.text, "%s", rondo_last_error());
    }
    sem_post(&watcher->signed_in);
    if (status != RONDO_OK) {
        return NULL;
    }

    struct peer *entry = peers_own_entry(watcher->peers);
    for (;;) {
        doorbell_arm(&entry->watcher_doorbell);
        if (atomic_load(&watcher->stopping)) {
            break;
        }
        doorbell_sleep(&entry->watcher_doorbell, WATCHER_TICK);
        atomic_store(&entry->heartbeat, clock_now());
        peers_check_lives(watcher->peers);
        watcher->tick(watcher->owner);
    }
    peers_sign_out(watcher->peers);
    return NULL;
}

rondo_status watcher_start(struct watcher *watcher) {
    sem_init(&watcher->signed_in, 0, 0);
    RETURN_IF_FAILED(thread_start(&watcher->thread, "rondo-watcher", watcher_main, watcher));
    while (sem_wait(&watcher->signed_in) != 0) {
        /* interrupted by a signal */
    }
    if (watcher->sign_in.status != RONDO_OK) {
        pthread_join(watcher->thread, NULL);
        status_remember(watcher->sign_in.text);
        return watcher->sign_in.status;
    }
    watcher->running = true;
    return RONDO_OK;
}

void watcher_stop(struct watcher *watcher) {
    if (!watcher->running) {
        return;
    }
    atomic_store(&watcher->stopping, true);
    doorbell_wake(&peers_own_entry(watcher->peers)->watcher_doorbell);
    pthread_join(watcher->thread, NULL);
    watcher->running = false;
}

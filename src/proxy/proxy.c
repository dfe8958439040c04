#include "proxy/proxy.h"

#include "base/system.h"

#include <stdio.h>

static void *proxy_main(void *argument) {
    struct proxy *proxy = argument;
    const rondo_status status = roster_sign_in(proxy->roster, proxy->comm_name, proxy->device);
    proxy->sign_in.status = status;
    if (status != RONDO_OK) {
        snprintf(proxy->sign_in.text, sizeof proxy->sign_in.text, "%s", rondo_last_error());
    }
    sem_post(&proxy->signed_in);
    if (status != RONDO_OK) {
        return NULL;
    }

    struct card *card = roster_own_card(proxy->roster);
    for (;;) {
        bell_arm(&card->proxy_bell);
        if (atomic_load(&proxy->stopping)) {
            break;
        }
        bell_sleep(&card->proxy_bell, PROXY_TICK);
        atomic_store(&card->heartbeat, clock_now());
        roster_check_lives(proxy->roster);
        proxy->tick(proxy->owner);
    }
    roster_sign_out(proxy->roster);
    return NULL;
}

rondo_status proxy_start(struct proxy *proxy) {
    sem_init(&proxy->signed_in, 0, 0);
    RETURN_IF_FAILED(thread_start(&proxy->thread, "rondo-proxy", proxy_main, proxy));
    while (sem_wait(&proxy->signed_in) != 0) {
        /* interrupted by a signal */
    }
    if (proxy->sign_in.status != RONDO_OK) {
        pthread_join(proxy->thread, NULL);
        status_remember(proxy->sign_in.text);
        return proxy->sign_in.status;
    }
    proxy->running = true;
    return RONDO_OK;
}

void proxy_stop(struct proxy *proxy) {
    if (!proxy->running) {
        return;
    }
    atomic_store(&proxy->stopping, true);
    bell_wake(&roster_own_card(proxy->roster)->proxy_bell);
    pthread_join(proxy->thread, NULL);
    proxy->running = false;
}

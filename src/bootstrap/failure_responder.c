#include "bootstrap/failure_responder.h"

#include "util/system.h"

#include <fcntl.h>
#include <stdlib.h>

#define STAY_IN_BACKGROUND_FOR (10 * SECOND)
#define LINGER_FOR (SECOND / 2)

struct failure_responder {
    struct hub hub;
    struct unique_id id;
    int file;
    int awaited;
    struct failure failure;
};

static void dismiss(struct failure_responder *responder) {
    hub_close(&responder->hub);
    descriptor_close(&responder->file);
    free(responder);
}

static void serve(struct hub *hub, const struct unique_id *id, int file, int awaited,
                  int64_t stay) {
    const int64_t until = clock_now() + stay;
    hub->served = 0;
    while (hub->served < awaited && clock_now() < until &&
           hub_serve(hub, id, file, NULL, DEADLINE_TICK) == RONDO_OK) {
    }
}

void failure_responder_linger(struct hub *hub, const struct unique_id *id, int file,
                              const struct peer_table *peers) {
    if (hub->listener >= 0) {
        serve(hub, id, file, peers_count_awaited(peers), LINGER_FOR);
    }
}

/*
 * A dead hub's place may be taken by a latecomer, who then needs the news, or by another failure
 * responder. Or its socket may not have closed yet.
 */
static bool take_the_place(struct failure_responder *responder, int64_t give_up_at) {
    while (responder->hub.listener < 0 && !hub_open(&responder->hub, &responder->id)) {
        if (rendezvous_tell(&responder->id, responder->failure.text, give_up_at) ||
            clock_now() > give_up_at) {
            return false;
        }
        clock_sleep(DEADLINE_TICK);
    }
    return true;
}

static void *failure_responder_main(void *argument) {
    struct failure_responder *responder = argument;
    if (take_the_place(responder, clock_now() + STAY_IN_BACKGROUND_FOR)) {
        serve(&responder->hub, &responder->id, responder->file, responder->awaited,
              STAY_IN_BACKGROUND_FOR);
    }
    dismiss(responder);
    return NULL;
}

void failure_responder_start(struct hub *hub, const struct unique_id *id, int file,
                             const struct peer_table *peers) {
    const int awaited = peers_count_awaited(peers);
    struct failure_responder *responder = awaited > 0 ? malloc(sizeof *responder) : NULL;
    if (!responder) {
        return;
    }
    *responder = (struct failure_responder){.hub = *hub,
                                            .id = *id,
                                            .file = fcntl(file, F_DUPFD_CLOEXEC, 0),
                                            .awaited = awaited,
                                            .failure = peers_own_entry(peers)->failure};
    *hub = HUB_CLOSED;

    take_the_place(responder,
                   0); /* one try now, since the process may exit before the thread runs */

    pthread_t thread;
    if (responder->file >= 0 &&
        thread_start(&thread, "rondo-herald", failure_responder_main, responder) == RONDO_OK) {
        pthread_detach(thread);
    } else {
        dismiss(responder);
    }
}

#include "bootstrap/failure_responder.h"

#include "util/system.h"

#include <fcntl.h>
#include <stdlib.h>

#define STAY_IN_BACKGROUND_FOR (10 * SECOND)
#define LINGER_FOR (SECOND / 2)

struct herald {
    struct hub hub;
    struct unique_id id;
    int file;
    int awaited;
    struct failure failure;
};

static void dismiss(struct herald *herald) {
    hub_close(&herald->hub);
    descriptor_close(&herald->file);
    free(herald);
}

static void serve(struct hub *hub, const struct unique_id *id, int file, int awaited,
                  int64_t stay) {
    const int64_t until = clock_now() + stay;
    hub->served = 0;
    while (hub->served < awaited && clock_now() < until &&
           hub_serve(hub, id, file, NULL, PATIENCE_TICK) == RONDO_OK) {
    }
}

void herald_linger(struct hub *hub, const struct unique_id *id, int file,
                   const struct roster *roster) {
    if (hub->listener >= 0) {
        serve(hub, id, file, roster_count_awaited(roster), LINGER_FOR);
    }
}

/*
 * A dead hub's place may be taken by a latecomer, who then needs the news, or by another herald.
 * Or its socket may not have closed yet.
 */
static bool take_the_place(struct herald *herald, int64_t give_up_at) {
    while (herald->hub.listener < 0 && !hub_open(&herald->hub, &herald->id)) {
        if (rendezvous_tell(&herald->id, herald->failure.text, give_up_at) ||
            clock_now() > give_up_at) {
            return false;
        }
        clock_sleep(PATIENCE_TICK);
    }
    return true;
}

static void *herald_main(void *argument) {
    struct herald *herald = argument;
    if (take_the_place(herald, clock_now() + STAY_IN_BACKGROUND_FOR)) {
        serve(&herald->hub, &herald->id, herald->file, herald->awaited, STAY_IN_BACKGROUND_FOR);
    }
    dismiss(herald);
    return NULL;
}

void herald_start(struct hub *hub, const struct unique_id *id, int file,
                  const struct roster *roster) {
    const int awaited = roster_count_awaited(roster);
    struct herald *herald = awaited > 0 ? malloc(sizeof *herald) : NULL;
    if (!herald) {
        return;
    }
    *herald = (struct herald){.hub = *hub,
                              .id = *id,
                              .file = fcntl(file, F_DUPFD_CLOEXEC, 0),
                              .awaited = awaited,
                              .failure = roster_own_card(roster)->failure};
    *hub = HUB_CLOSED;

    take_the_place(herald, 0); /* one try now, since the process may exit before the thread runs */

    pthread_t thread;
    if (herald->file >= 0 &&
        thread_start(&thread, "rondo-herald", herald_main, herald) == RONDO_OK) {
        pthread_detach(thread);
    } else {
        dismiss(herald);
    }
}

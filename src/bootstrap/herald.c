#include "bootstrap/herald.h"

#include "base/system.h"

#include <fcntl.h>
#include <stdlib.h>

#define STAY_FOR (10 * SECOND)

struct herald {
    struct hub hub;
    struct unique_id id;
    int file;
    int awaited;
};

static void dismiss(struct herald *herald) {
    hub_close(&herald->hub);
    descriptor_close(&herald->file);
    free(herald);
}

static void *herald_main(void *argument) {
    struct herald *herald = argument;
    const int64_t until = clock_now() + STAY_FOR;
    while (herald->hub.served < herald->awaited && clock_now() < until &&
           hub_serve(&herald->hub, &herald->id, herald->file) == RONDO_OK) {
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
    *herald = (struct herald){
        .hub = *hub, .id = *id, .file = fcntl(file, F_DUPFD_CLOEXEC, 0), .awaited = awaited};
    herald->hub.served = 0;
    *hub = (struct hub){.listener = -1};

    pthread_t thread;
    if (herald->file >= 0 && (herald->hub.listener >= 0 || hub_open(&herald->hub, id)) &&
        thread_start(&thread, "rondo-herald", herald_main, herald) == RONDO_OK) {
        pthread_detach(thread);
    } else {
        dismiss(herald);
    }
}

/*
 * Ranks on one host come by the same memory file. The first to bind the id's socket is the hub: it
 * makes the file and hands it to every process that shows the id's secret.
 */
#ifndef RONDO_BOOTSTRAP_RENDEZVOUS_H
#define RONDO_BOOTSTRAP_RENDEZVOUS_H

#include "base/status.h"
#include "bootstrap/patience.h"
#include "bootstrap/unique_id.h"

enum {
    RENDEZVOUS_GUESTS = 64
};

struct hub {
    int listener;                  /* -1 if another rank is the hub */
    int guests[RENDEZVOUS_GUESTS]; /* connected, but yet to show the secret; oldest first */
    int guest_count;
    int served;
    char
        news[STATUS_TEXT_BYTES]; /* from a herald: the ranks that met before this hub have failed */
};

/* Either sets hub->listener, or gets *file from the hub. */
rondo_status rendezvous_begin(const struct unique_id *id, const struct patience *patience,
                              struct hub *hub, int *file);

/* Gives `news` to the hub. True if it confirmed that in time. */
bool rendezvous_tell(const struct unique_id *id, const char *news, int64_t give_up_at);

/* Becomes the hub, if nobody is. */
bool hub_open(struct hub *hub, const struct unique_id *id);

/* Serves those who come within one tick, and returns as soon as it has served anyone. */
rondo_status hub_serve(struct hub *hub, const struct unique_id *id, int file);

void hub_close(struct hub *hub);

#endif

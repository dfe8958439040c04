/*
 * Ranks on one host come by the same memory file. The first to bind the id's socket is the hub: it
 * makes the file and hands it to every process that shows the id's secret.
 *
 * Anyone can bind that socket's name, so the hub proves itself first. The guest binds a random name
 * of its own, and each sends a hash of both names, keyed by the secret. Only a hub with that very
 * socket as its peer gives the right one, so no third process can pass it on. The guest then sends
 * the secret. Where there is no secret, each checks the other's uid.
 */
#ifndef RONDO_BOOTSTRAP_RENDEZVOUS_H
#define RONDO_BOOTSTRAP_RENDEZVOUS_H

#include "bootstrap/unique_id.h"
#include "peers/peer_table.h"
#include "util/status.h"

enum {
    RENDEZVOUS_GUESTS = 64
};

struct guest {
    int socket;
    int rank; /* once it has greeted, else -1 */
    bool is_served;
    int64_t came_at;
};

struct hub {
    int listener;                           /* -1 if another rank is the hub */
    struct guest guests[RENDEZVOUS_GUESTS]; /* oldest first */
    int guest_count;
    int served;
    /* From a failure responder: the ranks that met before this hub have failed. */
    char news[STATUS_TEXT_BYTES];

    /* A guest keeps this open until it has signed in, so that the hub can tell if it never does. */
    int connection;
    struct process vanished; /* a hub that hung up on this rank without an answer */
};

#define HUB_CLOSED ((struct hub){.listener = -1, .connection = -1})

/* Either sets hub->listener, or gets *file from the hub. */
rondo_status rendezvous_begin(const struct unique_id *id, int rank, struct deadline *deadline,
                              struct hub *hub, int *file);

/* Gives `news` to the hub. True if it confirmed that in time. */
bool rendezvous_tell(const struct unique_id *id, const char *news, int64_t give_up_at);

/* Becomes the hub, if nobody is. */
bool hub_open(struct hub *hub, const struct unique_id *id);

/* Serves those who come within `limit`. It marks no-shows in the peer table, if given one. */
rondo_status hub_serve(struct hub *hub, const struct unique_id *id, int file,
                       const struct peer_table *peers, int64_t limit);

void hub_close(struct hub *hub);

#endif

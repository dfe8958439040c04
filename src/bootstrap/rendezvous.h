/*
 * How the ranks of one host get the same memory file. The first to bind the id's Unix socket is the
 * local root: it makes the file and hands it to every client that shows the id's secret.
 *
 * Anyone can bind that socket's name, so the local root proves itself first. The client binds a
 * random name of its own, and each sends a hash of both names, keyed by the secret. Only a process
 * with that very socket as its peer gives the right one, so no third one can pass it on. The client
 * then sends the secret. Where there is no secret, each checks the other's uid.
 */
#pragma once

#include "bootstrap/unique_id.h"
#include "peers/peer_table.h"

enum {
    RENDEZVOUS_CLIENTS = 64
};

struct client {
    int socket;
    int rank; /* after its hello, else -1 */
    bool is_served;
    int64_t came_at;
};

struct local_root {
    int listener;                              /* -1 if another rank is the local root */
    struct client clients[RENDEZVOUS_CLIENTS]; /* oldest first */
    int client_count;
    int served;
    /* From a failure responder: the ranks that met before this local root have failed. */
    char error[STATUS_TEXT_BYTES];

    /* A client keeps this open until it has joined, so that its early death is noticed. */
    int connection;
    struct process vanished; /* a local root that hung up on this rank without an answer */
};

#define LOCAL_ROOT_CLOSED ((struct local_root){.listener = -1, .connection = -1})

/* Either becomes the local root, and sets root->listener, or gets *file from the local root. */
rondo_status rendezvous_begin(const struct unique_id *id, int rank, struct deadline *deadline,
                              struct local_root *root, int *file);

/* Gives `error` to the local root. True if it confirmed that in time. */
bool rendezvous_send_error(const struct unique_id *id, const char *error, int64_t give_up_at);

/* Serves those who come within `limit`. `peers`, if given, learns of those that never join. */
rondo_status local_root_serve(struct local_root *root, const struct unique_id *id, int file,
                              const struct peer_table *peers, int64_t limit);

void local_root_close(struct local_root *root);

/*
 * When start-up fails before every rank has come, those yet to come would wait for ranks that have
 * given up. A failure responder keeps the id's socket open for a while, and hands them the peer
 * table, which holds the error.
 */

/* If this rank is the local root, it serves for a moment longer. That leaves no thread behind. */
void failure_responder_serve_briefly(struct local_root *root, const struct unique_id *id, int file,
                                     const struct peer_table *peers);

/*
 * For a death, which the caller must report at once: a thread serves as the local root, even if the
 * dead rank was that. If a late rank has become the local root, the thread tells it the error.
 */
void failure_responder_start(struct local_root *root, const struct unique_id *id, int file,
                             const struct peer_table *peers);

/* What the transports between hosts have in common: endpoints, and a TCP socket for each. */
#ifndef RONDO_TRANSPORT_ENDPOINT_H
#define RONDO_TRANSPORT_ENDPOINT_H

#include "transport/sockets.h"

/* All the endpoints of one rank. */
struct endpoints {
    struct transport transport; /* that they belong to */
    struct link_sockets sockets;
    const uint8_t *channel_counts; /* that each rank would like */
    TAILQ_HEAD(, endpoint) all;    /* under the network thread's lock */
    struct doorbell unheard;       /* nobody sleeps on either end of these links */
};

/* `on_control` is as in struct link_sockets. */
void endpoints_open(struct endpoints *endpoints, const struct transport *transport,
                    struct overlay *overlay, const uint8_t *channel_counts,
                    void (*on_control)(struct link_sockets *sockets));
void endpoints_close(struct endpoints *endpoints);

/* Makes `link` the near end of a new endpoint. */
rondo_status endpoints_add(struct endpoints *endpoints, int peer, enum link_use use,
                           size_t slot_bytes, void *state, struct link *link);

/* After the transport's own survey: adds the peers for which messages wait to be pushed. */
void endpoints_survey(struct endpoints *endpoints, struct link_states *states);

/* The socket for one direction and channel, or NULL with `status` set. */
struct link_socket *endpoint_socket(struct endpoint *endpoint, enum direction direction,
                                    int channel);

/* FLOW_FAILED if the socket is cut or cannot be connected, and otherwise FLOW_WAITS. */
enum flow endpoint_check_socket(struct endpoint *endpoint, const struct link_socket *socket);

/* How long to wait for what takes `usual`, given that an outage may have held it up. */
int64_t endpoint_deadline(const struct endpoint *endpoint, int64_t usual);

#endif

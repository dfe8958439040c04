/*
 * What the transports between hosts have in common: an endpoint for each link, and its
 * authenticated TCP sockets. Either rank may ask for a socket, on first use, and the network thread
 * connects it and checks its health. The ranks' own threads and the helper threads read and write
 * it.
 *
 * Ordering. The network thread stores `descriptor` once after `tls` and the tracker's addresses,
 * and `is_broken` once after `trouble`. Both are sequentially consistent, and a socket stays open
 * until the transport closes.
 */
#pragma once

#include "monitor/remote/overlay.h"
#include "transport/transport.h"
#include "util/hash_table.h"

#include <sys/socket.h>

/*
 * Collectives use one socket for both directions. Transfers have one for each, so that a rank which
 * exits with messages unread does not lose those that it has sent. Both ends use the same name.
 */
enum socket_use {
    SOCKET_FOR_COLLECTIVES,
    SOCKET_FOR_TRANSFERS_UP, /* from the lower rank to the higher */
    SOCKET_FOR_TRANSFERS_DOWN,
    SOCKET_FOR_TAGS_UP,
    SOCKET_FOR_TAGS_DOWN,
    SOCKET_FOR_PUTS_UP,
    SOCKET_FOR_PUTS_DOWN,
    SOCKET_USES
};

static inline enum link_use link_use_of(enum socket_use use) {
    if (use == SOCKET_FOR_COLLECTIVES) {
        return LINK_FOR_COLLECTIVES;
    }
    if (use >= SOCKET_FOR_PUTS_UP) {
        return LINK_FOR_PUTS;
    }
    return use < SOCKET_FOR_TAGS_UP ? LINK_FOR_TRANSFERS : LINK_FOR_TAGS;
}

/*
 * A kernel keeps the unsent bytes of a process that has ended for only a few minutes. So when a
 * peer is gone and this rank does not read, the network thread drains the socket into memory.
 *
 * Ordering. The reader sets `is_being_read` and then loads `is_on`; the network thread sets `is_on`
 * and then loads `is_being_read`. Its membarrier(2) is the fence of both, so one sees the other's
 * store. From then on both read the socket only under the network thread's lock.
 */
struct drain {
    atomic_bool is_being_read;
    atomic_bool is_on;
    bool is_fenced;
    bool has_all;
    char *bytes;
    size_t start;
    size_t end;
    size_t capacity;
};

struct link_socket {
    atomic_int descriptor; /* non-blocking; -1 until it is connected */
    struct tls *tls;       /* NULL without encryption */
    atomic_bool is_broken;
    char *trouble;
    atomic_int error; /* the first that the socket gave, unless the peer had closed it; or 0 */
    struct tcp_tracker tracker;
    struct network *network;
    struct connection *connection; /* a plugin's, if this is its incoming socket */
    int peer;
    enum socket_use use;
    int channel;
    TAILQ_ENTRY(link_socket) in_all;

    struct drain drain;
    atomic_bool was_requested;
    atomic_uint awaited_events;
    struct watched watched;
    struct dial *dial;
};

/* One rank's endpoints and sockets. It is the first member of the transport's state. */
struct network {
    /* The transport sets these two. */
    struct transport transport;
    /*
     * NULL if the sockets carry data. Otherwise they carry a plugin's control messages, and this is
     * called under the network thread's lock whenever the caller's doorbell rings for one.
     */
    void (*on_control)(struct link_socket *socket);

    struct overlay *overlay;
    const struct peer_table *peers;
    int64_t timeout;                     /* RONDO_NET_TIMEOUT */
    const struct channel_wishes *wishes; /* of every rank */
    int most_helpers;
    struct buffer_source buffer_source; /* zeros on a host communicator; stored under the lock */
    struct doorbell unheard;            /* nobody sleeps on either end of an endpoint's link */
    atomic_bool are_idle;               /* so the sockets are checked seldom; it orders nothing */
    _Atomic uint64_t put_senders[MAX_RANKS / 64]; /* see transport_take_put_sender */

    /* The rest is under the network thread's lock. */
    TAILQ_HEAD(, endpoint) endpoints;
    TAILQ_HEAD(, endpoint) put_endpoints; /* apart until the close, as another thread uses them */
    TAILQ_HEAD(, link_socket) sockets;    /* it only grows, at its head */
    struct hash_table sockets_by_name;
    struct service service;
    struct timer timer;
    bool has_hung_up;
};

/* Whether this rank leaves in good order, and so waits for its last sends. */
static inline bool network_has_left(const struct network *network) {
    return atomic_load(&peers_own_entry(network->peers)->liveness.presence) == PRESENCE_LEFT;
}

static inline bool network_has_buffers(const struct network *network, enum link_use use) {
    return use != LINK_FOR_PUTS && network->buffer_source.find;
}

static inline bool endpoint_has_helpers(const struct endpoint *endpoint) {
    return endpoint->network->most_helpers > 0 && endpoint->use != LINK_FOR_PUTS;
}

/* ---- endpoint.c ---- */

/* Closes the sockets and the endpoints, but not the endpoints' states. */
void network_close(struct network *network);

/* Makes `link` the near end of a new endpoint. */
rondo_status endpoint_open(struct network *network, int peer, enum link_use use, size_t slot_bytes,
                           void *state, struct link *link);

/* NULL with `status` set. Keep the result. */
struct link_socket *endpoint_socket(struct endpoint *endpoint, enum direction direction,
                                    int channel);

/* FLOW_FAILED if the socket is cut or cannot be connected, and otherwise FLOW_WAITS. */
enum flow endpoint_check_socket(struct endpoint *endpoint, const struct link_socket *socket);

/* How long to wait for what takes `usual`, given that an outage may have held it up. */
int64_t endpoint_deadline(const struct endpoint *endpoint, int64_t usual);

/* ---- sockets.c, with the network thread's lock held ---- */

void sockets_open(struct network *network);
void sockets_close(struct network *network);

/* Tells the peers that nothing more will come, after what has been sent. */
void sockets_hang_up(struct network *network);

/* Makes it on first use. NULL if memory is short. */
struct link_socket *link_socket_find(struct network *network, int peer, enum link_use use,
                                     enum direction direction, int channel);

/* Fails the socket at both ends. */
void link_socket_cut(struct link_socket *socket, const char *trouble);

/* ---- sockets.c, without that lock ---- */

/* Call it after a send while the sockets are idle. */
void sockets_end_idleness(struct network *network);

/* Has it connected, unless that is done or under way. The caller's doorbell rings when it is. */
void link_socket_request(struct link_socket *socket);

/* Has the caller's doorbell rung once, when the connected socket is ready for that direction. */
void link_socket_watch(struct link_socket *socket, enum direction direction);

/* The same, but only if a thread that uses it is about to sleep. */
static inline void link_socket_await(struct link_socket *socket, enum direction direction) {
    const struct peer *entry = peers_own_entry(socket->network->peers);
    if (atomic_load(&entry->caller_doorbell.armed) ||
        (socket->use >= SOCKET_FOR_PUTS_UP && atomic_load(&entry->put_doorbell.armed))) {
        link_socket_watch(socket, direction);
    }
}

/* As recvmsg, for a socket that carries data. */
ssize_t link_socket_read(struct link_socket *socket, struct iovec parts[2]);

/* After a send or receive that moved nothing: whether the socket has ended. It keeps the error. */
bool link_socket_has_ended(struct link_socket *socket, ssize_t result);

/* Its bit in a struct link_states. */
static inline uint32_t link_socket_bit(const struct link_socket *socket) {
    return UINT32_C(1) << ((int)link_use_of(socket->use) * MOST_CHANNELS + socket->channel);
}

/*
 * The authenticated TCP sockets of the links to other hosts. Either rank may ask for one, on first
 * use, and the network thread connects it and checks its health. The ranks' own threads read and
 * write it.
 *
 * Ordering. The network thread stores `descriptor` once after the tracker's addresses, and
 * `is_broken` once after `trouble`. Both are sequentially consistent, and a socket stays open until
 * the transport closes.
 */
#ifndef RONDO_TRANSPORT_SOCKETS_H
#define RONDO_TRANSPORT_SOCKETS_H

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
    SOCKET_USES
};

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
    atomic_bool is_broken;
    char *trouble;
    atomic_int error; /* the first that the socket gave, unless the peer had closed it; or 0 */
    struct tcp_monitor tracker;
    struct link_sockets *sockets;
    int peer;
    enum socket_use use;
    int channel;
    TAILQ_ENTRY(link_socket) in_all;

    /* The rest is for sockets.c. */
    struct drain drain;
    atomic_bool was_requested;
    atomic_uint awaited_events;
    struct watched watched;
    struct dial *dial;
};

/* All the sockets of one rank. */
struct link_sockets {
    struct overlay *overlay;
    /*
     * NULL if they carry data. Otherwise they carry a plugin's control messages, and the network
     * thread calls this when one is connected, or is ready after link_socket_watch.
     */
    void (*on_control)(struct link_sockets *sockets);
    /* It only grows, at its head. So only the head needs the network thread's lock to be read. */
    TAILQ_HEAD(, link_socket) all;
    struct hash_table by_name;
    struct service service;
    struct timer timer;
    atomic_bool are_idle; /* so they are checked seldom; a hint, which orders nothing */
    bool has_hung_up;
};

/* The overlay must be open, and outlive them. */
void link_sockets_open(struct link_sockets *sockets, struct overlay *overlay,
                       void (*on_control)(struct link_sockets *sockets));
void link_sockets_close(struct link_sockets *sockets);

/* These two take a lock, so keep the result. The first gives NULL if memory is short. */
struct link_socket *link_sockets_find(struct link_sockets *sockets, int peer, enum link_use use,
                                      enum direction direction, int channel);
struct link_socket *link_sockets_newest(struct link_sockets *sockets);

/* Call it after a send while they are idle. It takes the network thread's lock. */
void link_sockets_end_idleness(struct link_sockets *sockets);

/* Tells the peers that nothing more will come. It needs the network thread's lock. */
void link_sockets_hang_up(struct link_sockets *sockets);

/*
 * Waits until the peers' kernels have all that was sent and that they have room for, or their links
 * fail. This kernel would go on by itself, but not for long, and not if its container goes.
 */
void link_sockets_flush(struct link_sockets *sockets);

void link_sockets_survey(struct link_sockets *sockets, struct link_states *states);

/* Has it connected, unless that is done or under way. The caller's doorbell rings when it is. */
void link_socket_request(struct link_socket *socket);

/* Has the caller's doorbell rung once, when the connected socket is ready for that direction. */
void link_socket_watch(struct link_socket *socket, enum direction direction);

/* The same, but only if the caller is about to sleep. */
void link_socket_await(struct link_socket *socket, enum direction direction);

/* As recvmsg, for a socket that carries data. */
ssize_t link_socket_read(struct link_socket *socket, struct iovec parts[2]);

/* For the errno of a call on the socket that failed for good. Any thread may call it. */
void link_socket_note_error(struct link_socket *socket, int error);

/* Fails the socket at both ends. It takes the network thread's lock. */
void link_socket_cut(struct link_socket *socket, const char *trouble);

/* Tells the peer that nothing more will come, after what has been sent. Any thread may call it. */
void link_socket_hang_up(const struct link_socket *socket);

/* Whether this rank leaves in good order, and so waits for its last sends. */
static inline bool link_sockets_owner_has_left(const struct link_sockets *sockets) {
    return atomic_load(&peers_own_entry(sockets->overlay->peers)->presence) == PRESENCE_LEFT;
}

/* Its bit in a struct link_states. */
static inline uint16_t link_socket_bit(const struct link_socket *socket) {
    const int first = socket->use == SOCKET_FOR_COLLECTIVES ? 0 : MOST_CHANNELS;
    return (uint16_t)(1 << (first + socket->channel));
}

#endif

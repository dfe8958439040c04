/*
 * A control connection carries frames between two ranks, or a rank and the root. The network
 * thread's lock guards it.
 *
 * A process that ends with frames unread resets its control connections, which is also what a
 * firewall does. A liveness connection is a second one to a rank, on which nothing is sent until
 * the goodbye. With nothing unread there, the kernel closes it in good order, and that is proof of
 * a death.
 */
#pragma once

#include "peers/remote/frame.h"
#include "socket/loop.h"
#include "socket/tcp.h"
#include "socket/tls/tls.h"

enum {
    CONTROL_TO_ROOT = -1,
    CONTROL_INBOX_BYTES = 4 * FRAME_WIRE_BYTES
};

enum control_state {
    CONTROL_OPEN,
    CONTROL_DISMISSED, /* by either end, in good order */
    CONTROL_HUNG_UP,   /* with no goodbye, so the peer's process has ended */
    CONTROL_RESET,
    CONTROL_CUT
};

/* How much of a rank's entry is known. */
struct known_entry {
    uint32_t post_count;
    bool has_come;
    struct peer_state state;
};

struct control {
    struct watched watched;
    struct tls *tls; /* NULL without encryption */
    struct gossip *gossip;
    int peer; /* a rank, or CONTROL_TO_ROOT */
    enum control_state state;
    struct tcp_tracker tracker;
    uint64_t trial_bytes; /* those sent before its first check; 0 until then */
    int error;            /* the first that the socket gave */
    bool is_overdue;      /* it will be cut at the next check, once the peer has been told */
    bool is_liveness;
    bool is_new;
    bool has_spoken; /* until then, the peer may yet cancel its call without a goodbye */
    bool
        only_hears_refusal; /* its peer's communicator is not this one: it only hears the refusal */
    bool knows_refusal;
    bool is_held_up; /* its next frame must wait for an entry's writer, or for other connections */
    TAILQ_ENTRY(control) in_gossip;

    uint8_t *outbox;
    size_t outbox_bytes;
    size_t outbox_capacity;
    uint32_t events;
    size_t inbox_start;
    size_t inbox_end;
    uint8_t inbox[CONTROL_INBOX_BYTES];
    struct known_entry known[]; /* to the peer, of each rank */
};

/* Takes the socket and `tls` over. NULL if memory is short. */
struct control *control_new(int socket, struct tls *tls, int rank_count,
                            void (*on_ready)(struct watched *watched));

/* Says goodbye. */
void control_free(struct control *control);

void control_queue(struct control *control, const uint8_t *wire, size_t bytes);
void control_flush(struct control *control);

enum tcp_health control_check_health(struct control *control);

/* Whether its first frames got through. It need not have been at rest: a busy one may never be. */
static inline bool control_has_worked(const struct control *control) {
    return control->tracker.bytes_acknowledged >= control->trial_bytes;
}

/* Reads what has come, and passes each frame to `take`, until that returns false. */
void control_receive(struct control *control, int rank_count,
                     bool (*take)(struct control *control, const struct frame *frame));

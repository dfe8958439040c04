/*
 * A route is a link to a rank on another host. Both ends of that link are in this process: the
 * executor has one, and a carrier works the far end. It takes what the executor sends and puts it
 * on the network, and it sends what comes from there. Whoever runs the operation drives the
 * carrier.
 */
#ifndef RONDO_TRANSPORT_ROUTE_H
#define RONDO_TRANSPORT_ROUTE_H

#include "transport/link.h"
#include "transport/tcp/lines.h"

enum link_use {
    LINK_FOR_COLLECTIVES,
    LINK_FOR_TRANSFERS,
    LINK_USES
};

enum direction {
    OUTGOING,
    INCOMING,
    DIRECTIONS
};

enum flow {
    FLOW_WAITS, /* nothing moved */
    FLOW_MOVED, /* some bytes did, if not a whole message */
    FLOW_ENDED, /* nothing moved, and nothing will: the connection has ended */
    FLOW_FAILED /* with the route's `status`, already reported */
};

/* Where the next message is wanted, if it is the one that is expected. */
struct landing {
    char *address; /* NULL if there is no such place */
    size_t bytes;
    struct signature signature;
};

struct route;

/* None of these waits. */
struct carrier {
    const char *name;
    bool sends_by_address; /* it takes messages that are CARRIED_BY_ADDRESS */
    /* Sets `carried`. Connections are for the first push or pull to make. */
    rondo_status (*open)(struct route *route);
    /* Takes a message from the far end only once it will arrive even if this process exits. */
    enum flow (*push)(struct route *route);
    enum flow (*pull)(struct route *route);
    void (*close)(struct route *route);
};

/* For the profiler: one message's way through its slot. */
struct passage {
    int64_t start;
    int64_t had_slot_at;
    int64_t filled_at;
    int64_t end;
    uint32_t step; /* its number on the route */
    uint32_t bytes;
};

struct route {
    struct link far_end;
    size_t all_slots_bytes; /* from far_end.slots, which is aligned to a page */
    const struct carrier *carrier;
    void *carrier_context; /* what the carrier shares among a communicator's routes */
    void *carried;         /* what it keeps for this one */
    struct lines *lines;
    int peer;
    enum link_use use;
    int channel_count;        /* the same at both ends */
    int channels[DIRECTIONS]; /* whose turn it is */
    rondo_status status;
    /* A carrier that uses it delivers the message by address, and clears it with every delivery. */
    struct landing landing;
    uint8_t channels_used[DIRECTIONS][LINK_DEPTH]; /* by message number */

    /* The rest is not the carrier's. */
    int64_t still_since[DIRECTIONS]; /* first seen not to move while the peer was gone or hung up */
    int64_t stalled_since;           /* if the link was stalled at that time */
    bool has_ended[DIRECTIONS];
    uint64_t messages_sent;
    uint64_t bytes_sent;
    struct passage passages[DIRECTIONS][LINK_DEPTH];
    bool is_unflushed;
    struct route *next_unflushed;
};

/*
 * The authenticated TCP connection for one direction and channel, or NULL with `status` set.
 * Collectives use one line for both directions. Transfers have one for each, so that a rank which
 * exits with messages unread does not lose those that it has sent.
 */
struct line *route_line(struct route *route, enum direction direction, int channel);

/* FLOW_FAILED if the line is cut or cannot be made, and otherwise FLOW_WAITS. */
enum flow route_check_line(struct route *route, const struct line *line);

/* How long to wait for what takes `usual`, given that an outage may have held it up. */
int64_t route_deadline(const struct route *route, int64_t usual);

/* These drive the carrier. */
enum flow route_push(struct route *route);
enum flow route_pull(struct route *route);

/* For a peer that is gone: whether nothing more will move. Its last messages can follow the news.
 */
bool route_is_spent(struct route *route, enum direction direction);

#endif

/*
 * A conduit carries one link over a plugin. Each direction is a connection of the plugin's, with a
 * ring of registered buffers. A message is one transfer from one buffer to another.
 *
 * The functions need the conduit's lock, and none of them waits.
 */
#ifndef RONDO_TRANSPORT_PLUGIN_CONDUIT_H
#define RONDO_TRANSPORT_PLUGIN_CONDUIT_H

#include "transport/plugin/errand.h"
#include "transport/route.h"

#define CONDUIT_LARGEST_PAYLOAD (16 * MIB)

enum stage {
    STAGE_UNUSED,
    STAGE_CALLING,   /* the sender waits for its line */
    STAGE_ASKED,     /* the sender has asked for a handle */
    STAGE_LISTENING, /* the receiver has given it */
    STAGE_CONNECTING,
    STAGE_OPEN,
    STAGE_BROKEN
};

/* What the two ends tell each other on their line. */
struct remark {
    uint32_t kind;
    uint32_t number;
    uint64_t token;
    char handle[NET_HANDLE_BYTES];
};

/* One direction. */
struct way {
    enum stage stage;
    struct line *line;
    struct remark remark; /* being read from the line */
    size_t remark_bytes;
    int64_t line_ended_at; /* 0 while it is open */

    uint64_t token; /* every message shows it, since anyone may connect to a plugin */
    void *listener;
    struct errand *errand; /* while it is under way */
    void *connection;
    bool may_be_unfinished; /* and so must not be closed, until it has carried a message */
    bool is_accepted;

    char *ring;
    size_t payload_bytes; /* of each buffer */
    void *region;
    bool is_registered;
    void *requests[LINK_DEPTH];
    uint32_t filled; /* these count messages; only a sender fills */
    uint32_t posted;
    uint32_t completed;
    uint32_t acknowledged; /* the receiver's `completed`, as last told */
    /* When the sender last reminded the receiver of a message, or last had no cause to. */
    int64_t reminded_at;
    /* A receiver's: how long it has been reminded of one message that does not come. */
    int64_t overdue_for;
    uint32_t overdue_message;

    /* With STAGE_BROKEN. */
    char *trouble;
    bool may_be_peers_fault;
    int64_t broken_at;
};

struct conduit {
    pthread_mutex_t lock;
    const struct plugin *plugin;
    int device;
    struct doorbell *tenders_doorbell;
    struct way ways[DIRECTIONS];
    struct link *far_end; /* NULL until this rank uses the link */
    uint32_t steps;       /* it grows whenever anything moves */
    uint32_t steps_seen;
    int64_t still_since;
    bool was_pulled; /* by the caller, since it was last tended */
    struct conduit *next;
};

/* How long nothing has been seen to move. It keeps the clock off the path of messages. */
static inline int64_t conduit_stillness(struct conduit *conduit, int64_t now) {
    if (conduit->steps != conduit->steps_seen || conduit->still_since == 0) {
        conduit->steps_seen = conduit->steps;
        conduit->still_since = now;
    }
    return now - conduit->still_since;
}

/* Whether every buffer for receiving holds a message that the executor has yet to take. */
static inline bool conduit_is_full(const struct conduit *conduit) {
    const struct link *end = conduit->far_end;
    const uint32_t taken = end ? atomic_load(&end->outgoing->taken) : 0;
    return conduit->ways[INCOMING].completed - taken == LINK_DEPTH;
}

/* Sends what the far end holds, and takes from it what has been sent. */
void conduit_send(struct conduit *conduit);

/* Keeps receives posted. It needs no far end. */
void conduit_receive(struct conduit *conduit);

/* Gives the far end what has come. Returns whether there was any. */
bool conduit_deliver(struct conduit *conduit);

/* Makes the ring of a way that has its connection, and opens it. */
void conduit_open_way(struct conduit *conduit, struct way *way);

/* False, and the way is broken, unless `result` of the plugin's `call` is success. */
bool way_accepts(struct way *way, const char *call, int result, bool may_be_peers_fault);
void way_break(struct way *way, const char *trouble, bool may_be_peers_fault);

void conduit_close(struct conduit *conduit);

#endif

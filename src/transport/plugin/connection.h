/*
 * The inside of the plugin transport. A connection carries one link over a plugin. Each direction
 * is a connector: a send or receive comm of the plugin's, with registered slots. Those are the
 * link's buffers if it has any, and otherwise a ring that the sender copies into. Control messages
 * on the link's TCP sockets set the connectors up, and acknowledge what arrives.
 *
 * Functions that take a connection or a connector need the connection's lock, and never wait. Those
 * that may call the plugin also need plugin_enter.
 */
#pragma once

#include "transport/network.h"
#include "transport/plugin/region.h"

enum stage {
    STAGE_UNUSED,
    STAGE_CALLING,   /* the sender waits for its socket */
    STAGE_ASKED,     /* the sender has asked for a handle */
    STAGE_ANSWERING, /* the receiver's listen is under way */
    STAGE_LISTENING, /* the receiver has given the handle */
    STAGE_CONNECTING,
    STAGE_OPEN,
    STAGE_BROKEN
};

/* How a message's header travels. The CPU cannot write or read one in device memory. */
enum framing {
    FRAMING_JOINED,  /* just before the payload, in one transfer */
    FRAMING_GROUPED, /* from host memory, in one grouped receive with the payload */
    FRAMING_APART    /* from host memory, in a receive of its own before the payload's */
};

enum {
    MOST_PARTS = 2 /* a header and a payload */
};

/* What each end of a connector tells the other, so that both choose the same framing. */
struct connector_traits {
    uint32_t is_on_device;
    uint32_t can_group;
};

struct control_message {
    uint32_t kind;
    uint32_t number;
    struct connector_traits traits;
    uint64_t token;
    char handle[NET_HANDLE_BYTES];
};

struct connector {
    enum stage stage;
    struct link_socket *socket;
    struct control_message message; /* being read from the socket */
    size_t message_bytes;
    int64_t socket_ended_at; /* 0 while it is open */

    uint64_t token; /* every message shows it, since anyone may connect to a plugin */
    struct plugin_end end;
    bool is_accepted;

    enum framing framing;
    size_t payload_bytes; /* the most that a message has */
    struct region slots;
    struct region headers; /* unless they are joined */
    void *requests[MOST_PARTS * NET_MOST_REQUESTS];
    uint32_t requests_posted;
    uint32_t requests_done;
    char *payload;                  /* of the message that a sender filled last */
    void *flush;                    /* a receiver's request, while its oldest message needs one */
    int64_t flushed_at[LINK_DEPTH]; /* these two are by message number, for device memory */
    int64_t arrived_at[LINK_DEPTH];
    uint32_t filled; /* these count messages; only a sender fills */
    uint32_t posted;
    uint32_t completed;    /* and flushed */
    uint32_t to_flush;     /* `completed`, when the rank began to leave */
    uint32_t acknowledged; /* the receiver's `completed`, as last told */
    /* When a reminder last passed, or the sender was last acknowledged. */
    int64_t reminded_at;
    /* A receiver's: how long it has been reminded of one message that does not come. */
    int64_t overdue_for;
    uint32_t overdue_message;

    /* With STAGE_BROKEN. */
    char *trouble;
    bool may_be_peers_fault;
    int64_t broken_at;
};

struct connection {
    pthread_mutex_t lock;
    struct plugin_instance *instance;
    struct connector connectors[DIRECTIONS];
    enum link_use use;
    _Atomic(const struct link_buffers *) buffers; /* NULL on a host communicator; set once */
    struct endpoint *endpoint;                    /* NULL until this rank uses the link */
    uint32_t steps;                               /* it grows whenever anything moves */
    uint32_t steps_seen;
    int64_t still_since;
    bool was_pulled;         /* by the caller, since the progress thread last looked */
    bool was_denied_buffers; /* the progress thread's own */
    struct connection *next;
};

/* One rank's connections. */
struct plugin_transport {
    struct network network;
    struct plugin_instance *instance;
    /* Stored after the connection is filled in. The list only grows, at its head. */
    _Atomic(struct connection *) newest;

    /* The rest is for progress_thread.c. */
    atomic_int activity;
    int64_t busy_at;
    int borrowers;
    bool is_closing;
    TAILQ_ENTRY(plugin_transport) in_process;
};

/* ---- connection.c: data ---- */

static inline bool connector_is_connecting(const struct connector *connector) {
    return connector->stage != STAGE_UNUSED && connector->stage < STAGE_OPEN;
}

static inline bool connector_is_in_trouble(const struct connector *connector) {
    return connector->stage == STAGE_BROKEN || connector->socket_ended_at != 0 ||
           atomic_load(&connector->socket->is_broken);
}

/* How long nothing has been seen to move. It keeps the clock off the path of messages. */
static inline int64_t connection_stillness(struct connection *connection, int64_t now) {
    if (connection->steps != connection->steps_seen || connection->still_since == 0) {
        connection->steps_seen = connection->steps;
        connection->still_since = now;
    }
    return now - connection->still_since;
}

/* How many messages the executor has taken. It releases that after its last read of a slot. */
static inline uint32_t connection_taken(const struct connection *connection) {
    return connection->endpoint ? atomic_load(&connection->endpoint->far_end.outgoing->taken) : 0;
}

/* Whether every slot for receiving holds a message that the executor has yet to take. */
static inline bool connection_is_full(const struct connection *connection) {
    return connection->connectors[INCOMING].completed - connection_taken(connection) == LINK_DEPTH;
}

/*
 * Adopts the link's buffers, if it has any. It must come before the connection's first control
 * message is read. It may block in the CUDA driver, so it takes the connection's lock itself.
 */
rondo_status connection_find_buffers(struct connection *connection, const struct network *network);

/* Sends what the far end holds, and takes from it what has been sent. */
void connection_send(struct connection *connection);

/* Keeps receives posted. It needs no endpoint. */
void connection_receive(struct connection *connection);

/* Gives the far end what has come. */
void connection_deliver(struct connection *connection);

/* Registers the memory of a connector that has its comm, and opens it. */
void connector_open(struct connection *connection, struct connector *connector);

/* False, and the connector is broken, unless `result` of the plugin's `call` is success. */
bool connector_accepts(struct connector *connector, const char *call, int result,
                       bool may_be_peers_fault);
void connector_break(struct connector *connector, const char *trouble, bool may_be_peers_fault);

void connection_close(struct connection *connection);

/* ---- control.c: control messages ---- */

/* For an outgoing connector that is unused. */
void control_begin(struct connection *connection, size_t payload_bytes);

/* Reads what the peer has said, and takes the steps that follow from it. */
void control_advance(struct connection *connection);

/* Tells the sender how many messages have come, if that is news. */
void control_acknowledge(struct connection *connection);

/* Tells the receiver of a message that it has not acknowledged, unless it was heard lately. */
void control_remind(struct connection *connection);

/* ---- progress_thread.c. These need no lock. ---- */

/* Has the process's progress thread serve the transport, until it is removed. */
rondo_status plugin_progress_add(struct plugin_transport *owner);

/* If the rank leaves in good order, this first waits a while for its last messages to arrive. */
void plugin_progress_remove(struct plugin_transport *owner);

/* Call it when there may be work for the thread. It costs one load if the thread knows already. */
void plugin_progress_wake(struct plugin_transport *owner);

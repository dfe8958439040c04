#include "transport/plugin/connection.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert((int)LINK_DEPTH <= (int)NET_MOST_REQUESTS, "a request for each slot");

struct header {
    struct signature signature;
    uint64_t token;
    uint32_t number;
    uint32_t bytes;
};

_Static_assert(sizeof(struct header) <= LINK_HEADROOM, "a joined header fits before its payload");

/* ---- Trouble ---- */

void connector_break(struct connector *connector, const char *trouble, bool may_be_peers_fault) {
    if (connector->stage != STAGE_BROKEN) {
        connector->stage = STAGE_BROKEN;
        connector->trouble = strdup(trouble);
        connector->may_be_peers_fault = may_be_peers_fault;
        connector->broken_at = clock_now();
    }
}

static __attribute__((cold, noinline)) void
break_by_call(struct connector *connector, const char *call, int result, bool may_be_peers_fault) {
    struct text trouble = {0};
    plugin_explain(call, result, &trouble);
    connector_break(connector, trouble.string, may_be_peers_fault);
}

bool connector_accepts(struct connector *connector, const char *call, int result,
                       bool may_be_peers_fault) {
    if (UNLIKELY(result != NET_SUCCESS)) {
        break_by_call(connector, call, result, may_be_peers_fault);
    }
    return result == NET_SUCCESS;
}

/* ---- Memory ---- */

static size_t ring_stride(const struct connector *connector) {
    return LINK_HEADROOM + round_up(connector->payload_bytes, CACHE_LINE);
}

static char *ring_slot(const struct connector *connector, uint32_t number) {
    return connector->slots.start + number % LINK_DEPTH * ring_stride(connector) + LINK_HEADROOM;
}

static char *incoming_slot(const struct connection *connection, uint32_t number) {
    const struct link_buffers *buffers = atomic_load(&connection->buffers);
    return buffers ? link_buffers_slot(buffers, number)
                   : ring_slot(&connection->connectors[INCOMING], number);
}

static struct header *header_of(const struct connector *connector, uint32_t number, char *payload) {
    return connector->framing == FRAMING_JOINED
               ? (struct header *)payload - 1
               : (struct header *)connector->headers.start + number % LINK_DEPTH;
}

/*
 * The dma-bufs are made here, and not at registration. The thread that registers may be the one
 * that a kernel waits for, while the program holds the driver and waits for that kernel.
 */
rondo_status connection_find_buffers(struct connection *connection, const struct network *network) {
    const struct buffer_source *source = &network->buffer_source;
    if (!network_has_buffers(network, connection->use) || atomic_load(&connection->buffers)) {
        return RONDO_OK;
    }
    const int peer = connection->connectors[INCOMING].socket->peer;
    const struct link_buffers *buffers;
    RETURN_IF_FAILED(source->find(source->owner, peer, connection->use, &buffers));
    struct region outgoing = region_borrow(connection->instance, buffers->outgoing,
                                           buffers->outgoing_bytes, buffers->are_on_device);
    struct region incoming =
        region_borrow(connection->instance, buffers->incoming,
                      LINK_DEPTH * link_buffers_stride(buffers), buffers->are_on_device);
    pthread_mutex_lock(&connection->lock);
    if (atomic_load(&connection->buffers)) {
        region_close(&outgoing);
        region_close(&incoming);
    } else {
        connection->connectors[OUTGOING].slots = outgoing;
        connection->connectors[INCOMING].slots = incoming;
        atomic_store(&connection->buffers, buffers);
    }
    pthread_mutex_unlock(&connection->lock);
    return RONDO_OK;
}

static const char *provide_memory(const struct connection *connection,
                                  struct connector *connector) {
    const struct link_buffers *buffers = atomic_load(&connection->buffers);
    if (sizeof(struct header) + connector->payload_bytes >
        plugin_properties(connection->instance)->most_bytes) {
        return "its maxP2pBytes is smaller than a link's messages";
    }
    if (buffers && connector->payload_bytes > buffers->slot_bytes) {
        return "the peer's messages are larger than this rank's slots";
    }
    const bool has_slots =
        buffers || region_map(&connector->slots, LINK_DEPTH * ring_stride(connector));
    const bool has_headers = connector->framing == FRAMING_JOINED ||
                             region_map(&connector->headers, (size_t)getpagesize());
    return has_slots && has_headers ? NULL : "there is no memory for its buffers";
}

static bool registers(const struct connection *connection, struct connector *connector,
                      struct region *region) {
    const int result = region_register(region, connection->instance, connector->end.net_comm);
    return connector_accepts(connector, region->is_on_device ? "regMr of device memory" : "regMr",
                             result, false);
}

void connector_open(struct connection *connection, struct connector *connector) {
    const char *trouble = provide_memory(connection, connector);
    if (trouble) {
        connector_break(connector, trouble, false);
    } else if (registers(connection, connector, &connector->slots) &&
               (!connector->headers.start ||
                registers(connection, connector, &connector->headers))) {
        connector->stage = STAGE_OPEN;
    }
}

void connection_close(struct connection *connection) {
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        struct connector *connector = &connection->connectors[direction];
        region_deregister(&connector->slots, connection->instance, connector->end.net_comm);
        region_deregister(&connector->headers, connection->instance, connector->end.net_comm);
        plugin_end_close(connection->instance, &connector->end);
        region_close(&connector->slots);
        region_close(&connector->headers);
        free(connector->trouble);
    }
}

/* ---- Requests ---- */

/* How a connector's messages map onto the plugin's requests. */
struct request_shape {
    uint32_t per_message;
    uint32_t most; /* under way */
    int buffers;   /* in each */
};

/* Each part is a send of its own, and a plugin lets a sender have a group's worth more of those. */
static const struct request_shape shapes[DIRECTIONS][FRAMING_APART + 1] = {
    [OUTGOING] = {[FRAMING_JOINED] = {1, NET_MOST_REQUESTS, 1},
                  [FRAMING_GROUPED] = {MOST_PARTS, MOST_PARTS *NET_MOST_REQUESTS, 1},
                  [FRAMING_APART] = {MOST_PARTS, NET_MOST_REQUESTS, 1}},
    [INCOMING] = {[FRAMING_JOINED] = {1, NET_MOST_REQUESTS, 1},
                  [FRAMING_GROUPED] = {1, NET_MOST_REQUESTS, MOST_PARTS},
                  [FRAMING_APART] = {MOST_PARTS, NET_MOST_REQUESTS, 1}}};

static const struct request_shape *shape_of(const struct connection *connection,
                                            const struct connector *connector) {
    return &shapes[connector - connection->connectors][connector->framing];
}

/* Lists the parts of the message that is being posted. Returns the one that is next. */
static const struct plugin_buffer *list_parts(const struct connection *connection,
                                              const struct connector *connector, char *payload,
                                              size_t bytes,
                                              struct plugin_buffer parts[MOST_PARTS]) {
    struct header *header = header_of(connector, connector->posted, payload);
    if (connector->framing == FRAMING_JOINED) {
        parts[0] =
            (struct plugin_buffer){header, sizeof *header + bytes, 0, connector->slots.handle};
    } else {
        const int tag = connector->framing == FRAMING_GROUPED;
        parts[0] = (struct plugin_buffer){header, sizeof *header, 0, connector->headers.handle};
        parts[1] = (struct plugin_buffer){payload, bytes, tag, connector->slots.handle};
    }
    return &parts[connector->requests_posted % shape_of(connection, connector)->per_message];
}

/* NULL while the plugin has as many as it must take. */
static void **next_request(const struct connection *connection, struct connector *connector) {
    const uint32_t most = shape_of(connection, connector)->most;
    return connector->requests_posted - connector->requests_done < most
               ? &connector->requests[connector->requests_posted % most]
               : NULL;
}

static bool was_posted(struct connection *connection, struct connector *connector, const char *call,
                       int result) {
    if (!connector_accepts(connector, call, result, true) ||
        !*next_request(connection, connector)) {
        return false;
    }
    connector->end.may_be_unfinished = false;
    connector->requests_posted++;
    connector->posted +=
        connector->requests_posted % shape_of(connection, connector)->per_message == 0;
    connection->steps++;
    return true;
}

/* Some plugins never report a size. */
static bool is_done(struct connection *connection, struct connector *connector, void *request) {
    bool has_ended;
    const int result = plugin_test(connection->instance, request, &has_ended, NULL);
    connection->steps += has_ended;
    return connector_accepts(connector, "test", result, true) && has_ended;
}

/* Whether all of the oldest message has just been moved. Some plugins take only the oldest request.
 */
static bool oldest_is_moved(struct connection *connection, struct connector *connector) {
    const struct request_shape *shape = shape_of(connection, connector);
    while (connector->stage == STAGE_OPEN &&
           connector->requests_done != connector->requests_posted &&
           is_done(connection, connector,
                   connector->requests[connector->requests_done % shape->most])) {
        if (++connector->requests_done % shape->per_message == 0) {
            return true;
        }
    }
    return false;
}

/* ---- Sending ---- */

static bool fill_next(struct connection *connection, struct connector *connector) {
    const struct link *end = &connection->endpoint->far_end;
    const unsigned ahead = connector->filled - connector->completed;
    if (!link_holds(end, ahead + 1)) {
        return false;
    }
    const struct link_message *message = link_message_ahead(end, ahead);
    if (connector->slots.is_own) {
        connector->payload = ring_slot(connector, connector->filled);
        memcpy(connector->payload, link_payload(end, message), message->bytes);
    } else {
        connector->payload = (char *)message->address;
    }
    *header_of(connector, connector->filled, connector->payload) =
        (struct header){message->signature, connector->token, connector->filled, message->bytes};
    connector->filled++;
    return true;
}

static bool post_send(struct connection *connection, struct connector *connector) {
    void **request = next_request(connection, connector);
    if (!request || (connector->filled == connector->posted && !fill_next(connection, connector))) {
        return false;
    }
    const size_t bytes = header_of(connector, connector->posted, connector->payload)->bytes;
    struct plugin_buffer parts[MOST_PARTS];
    const struct plugin_buffer *part =
        list_parts(connection, connector, connector->payload, bytes, parts);
    return was_posted(connection, connector, "isend",
                      plugin_send(connection->instance, connector->end.net_comm, part, request));
}

void connection_send(struct connection *connection) {
    struct connector *connector = &connection->connectors[OUTGOING];
    for (bool has_posted = true; has_posted;) {
        has_posted = connector->stage == STAGE_OPEN && post_send(connection, connector);
        while (oldest_is_moved(connection, connector)) {
            connector->completed++;
            link_take(&connection->endpoint->far_end);
        }
    }
}

/* ---- Receiving ---- */

static bool post_receive(struct connection *connection, struct connector *connector) {
    const struct plugin_instance *instance = connection->instance;
    void **request = next_request(connection, connector);
    if (!request || connector->posted - connection_taken(connection) == LINK_DEPTH ||
        (instance->plugin->reads_ahead && connector->posted != connector->completed)) {
        return false;
    }
    void *receiver = connector->end.net_comm;
    const int count = shape_of(connection, connector)->buffers;
    if (*request &&
        !connector_accepts(connector, "irecvConsumed",
                           plugin_receive_consumed(instance, receiver, count, *request), true)) {
        return false;
    }
    struct plugin_buffer parts[MOST_PARTS];
    const struct plugin_buffer *first =
        list_parts(connection, connector, incoming_slot(connection, connector->posted),
                   connector->payload_bytes, parts);
    return was_posted(connection, connector, "irecv",
                      plugin_receive(instance, receiver, count, first, request));
}

/* Checks the message that has come, and starts its flush if it needs one. */
static bool accept_oldest(struct connection *connection, struct connector *connector) {
    char *payload = incoming_slot(connection, connector->completed);
    const struct header *header = header_of(connector, connector->completed, payload);
    if (header->token != connector->token) {
        connector_break(connector, "a message came from someone other than the peer", false);
    } else if (header->number != connector->completed || header->bytes > connector->payload_bytes) {
        connector_break(connector, "a message came out of order or damaged", false);
    } else if (connector->slots.is_on_device) {
        connector->arrived_at[connector->completed % LINK_DEPTH] = clock_now();
        const struct plugin_buffer buffer = {payload, header->bytes, 0, connector->slots.handle};
        const int result = plugin_flush(connection->instance, connector->end.net_comm, 1, &buffer,
                                        &connector->flush);
        connector_accepts(connector, "iflush", result, true);
    }
    return connector->stage == STAGE_OPEN;
}

/*
 * It stops at one message, which is then combined while it is in the cache. During a flush the
 * plugin is asked nothing else, so a sender that has gone since cannot fail a message that has
 * come.
 */
void connection_receive(struct connection *connection) {
    struct connector *connector = &connection->connectors[INCOMING];
    if (!connector->flush) {
        while (connector->stage == STAGE_OPEN && post_receive(connection, connector)) {
        }
        if (!oldest_is_moved(connection, connector) || !accept_oldest(connection, connector)) {
            return;
        }
    }
    if (connector->stage == STAGE_OPEN &&
        (!connector->flush || is_done(connection, connector, connector->flush))) {
        connector->flushed_at[connector->completed % LINK_DEPTH] =
            connector->slots.is_on_device ? clock_now() : 0;
        connector->flush = NULL;
        connector->completed++;
    }
}

void connection_deliver(struct connection *connection) {
    const struct connector *connector = &connection->connectors[INCOMING];
    struct endpoint *endpoint = connection->endpoint;
    struct link *end = &endpoint->far_end;
    while (end->sent != connector->completed && link_has_room(end)) {
        const uint32_t place = end->sent % LINK_DEPTH;
        char *payload = incoming_slot(connection, end->sent);
        const struct header *header = header_of(connector, end->sent, payload);
        endpoint->finished_at[INCOMING][place] = connector->arrived_at[place];
        endpoint->flushed_at[place] = connector->flushed_at[place];
        link_next_message(end)->address = payload;
        link_next_message(end)->bytes = header->bytes;
        link_send(end, PROTOCOL_ADDRESS, &header->signature);
        connection->steps++;
    }
}

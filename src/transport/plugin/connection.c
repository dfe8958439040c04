#include "transport/plugin/connection.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

_Static_assert((int)LINK_DEPTH <= (int)NET_MOST_REQUESTS, "a request for each buffer");

/* It lies just before the payload, which starts on a cache line. */
struct header {
    struct signature signature;
    uint64_t token;
    uint32_t number;
    uint32_t bytes;
};

static size_t stride_of(const struct connector *connector) {
    return CACHE_LINE + round_up(connector->payload_bytes, CACHE_LINE);
}

static struct header *header_of(const struct connector *connector, uint32_t number) {
    char *payload = connector->ring + number % LINK_DEPTH * stride_of(connector) + CACHE_LINE;
    return (struct header *)payload - 1;
}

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

void connector_open(struct connection *connection, struct connector *connector) {
    const size_t most_bytes = plugin_properties(connection->instance)->most_bytes;
    if (sizeof(struct header) + connector->payload_bytes > most_bytes) {
        connector_break(connector, "its maxP2pBytes is smaller than a link's messages", false);
        return;
    }
    const size_t bytes = LINK_DEPTH * stride_of(connector);
    connector->ring = plugin_map_buffers(bytes);
    if (!connector->ring) {
        connector_break(connector, "there is no memory for its buffers", false);
        return;
    }
    const int result = plugin_register(connection->instance, connector->end.net_comm,
                                       connector->ring, bytes, NET_MEMORY_HOST, &connector->region);
    if (connector_accepts(connector, "regMr", result, false)) {
        connector->is_registered = true;
        connector->stage = STAGE_OPEN;
    }
}

/* Some plugins take only the oldest request, and never report a size. */
static bool oldest_completes(struct connection *connection, struct connector *connector) {
    if (connector->stage != STAGE_OPEN || connector->completed == connector->posted) {
        return false;
    }
    bool is_done;
    void *request = connector->requests[connector->completed % LINK_DEPTH];
    const int result = plugin_test(connection->instance, request, &is_done, NULL);
    if (!connector_accepts(connector, "test", result, true)) {
        return false;
    }
    connection->steps += is_done;
    return is_done;
}

static bool was_posted(struct connection *connection, struct connector *connector, const char *call,
                       int result) {
    if (!connector_accepts(connector, call, result, true) ||
        !connector->requests[connector->posted % LINK_DEPTH]) {
        return false;
    }
    connector->end.may_be_unfinished = false;
    connector->posted++;
    connection->steps++;
    return true;
}

static bool post_send(struct connection *connection, struct connector *connector) {
    const struct link *end = connection->far_end;
    struct header *header = header_of(connector, connector->posted);
    if (connector->filled == connector->posted) {
        const unsigned ahead = connector->posted - connector->completed;
        if (!link_holds(end, ahead + 1)) {
            return false;
        }
        const struct link_message *message = link_message_ahead(end, ahead);
        *header = (struct header){message->signature, connector->token, connector->filled++,
                                  message->bytes};
        memcpy(header + 1, link_payload(end, message), message->bytes);
    }
    const struct plugin_buffer buffer = {
        .data = header, .bytes = sizeof *header + header->bytes, .region = connector->region};
    return was_posted(connection, connector, "isend",
                      plugin_send(connection->instance, connector->end.net_comm, &buffer,
                                  &connector->requests[connector->posted % LINK_DEPTH]));
}

void connection_send(struct connection *connection) {
    struct connector *connector = &connection->connectors[OUTGOING];
    for (bool has_posted = true; has_posted;) {
        has_posted = connector->stage == STAGE_OPEN && post_send(connection, connector);
        while (oldest_completes(connection, connector)) {
            connector->completed++;
            link_take(connection->far_end);
        }
    }
}

static bool post_receive(struct connection *connection, struct connector *connector) {
    /* The executor's release of `taken` follows its last read of the buffer. */
    const struct link *end = connection->far_end;
    const uint32_t taken =
        end ? atomic_load_explicit(&end->outgoing->taken, memory_order_acquire) : 0;
    if (connector->posted - taken == LINK_DEPTH ||
        (connection->instance->plugin->reads_ahead && connector->posted != connector->completed)) {
        return false;
    }
    const struct plugin_instance *instance = connection->instance;
    void *receiver = connector->end.net_comm;
    void **request = &connector->requests[connector->posted % LINK_DEPTH];
    if (*request &&
        !connector_accepts(connector, "irecvConsumed",
                           plugin_receive_consumed(instance, receiver, 1, *request), true)) {
        return false;
    }
    const struct plugin_buffer buffer = {.data = header_of(connector, connector->posted),
                                         .bytes = sizeof(struct header) + connector->payload_bytes,
                                         .region = connector->region};
    return was_posted(connection, connector, "irecv",
                      plugin_receive(instance, receiver, 1, &buffer, request));
}

/* It stops at one message, which is then combined while it is in the cache. */
void connection_receive(struct connection *connection) {
    struct connector *connector = &connection->connectors[INCOMING];
    while (connector->stage == STAGE_OPEN && post_receive(connection, connector)) {
    }
    if (!oldest_completes(connection, connector)) {
        return;
    }
    const struct header *header = header_of(connector, connector->completed);
    if (header->token != connector->token) {
        connector_break(connector, "a message came from someone other than the peer", false);
    } else if (header->number != connector->completed || header->bytes > connector->payload_bytes) {
        connector_break(connector, "a message came out of order or damaged", false);
    } else {
        connector->completed++;
    }
}

void connection_deliver(struct connection *connection) {
    const struct connector *connector = &connection->connectors[INCOMING];
    struct link *end = connection->far_end;
    while (end->sent != connector->completed && link_has_room(end)) {
        const struct header *header = header_of(connector, end->sent);
        link_next_message(end)->address = (const char *)(header + 1);
        link_next_message(end)->bytes = header->bytes;
        link_send(end, PROTOCOL_ADDRESS, &header->signature);
        connection->steps++;
    }
}

void connection_close(struct connection *connection) {
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        struct connector *connector = &connection->connectors[direction];
        if (connector->is_registered) {
            plugin_deregister(connection->instance, connector->end.net_comm, connector->region);
        }
        plugin_end_close(connection->instance, &connector->end);
        if (connector->ring) {
            munmap(connector->ring, LINK_DEPTH * stride_of(connector));
        }
        free(connector->trouble);
    }
}

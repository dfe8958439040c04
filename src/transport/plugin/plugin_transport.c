/* The transport over a network plugin. */
#include "transport/plugin/connection.h"
#include "util/descriptors.h"

#include <stdlib.h>

/* A plugin's error is often the first sign of a peer's end, which the peer table tells better. */
#define PLUGIN_ERROR_GRACE (500 * MILLISECOND)
/* RDMA tells a receiver nothing when its sender has gone. */
#define PLUGIN_LAST_MESSAGES_GRACE (500 * MILLISECOND)
/* A plugin may have buffers of its own, and does not say when they are full. */
#define PLUGIN_BUFFERS_FILL_WITHIN (400 * MILLISECOND)

static struct plugin_transport *owner_of(struct link_sockets *sockets) {
    return CONTAINER_OF(sockets, struct plugin_transport, endpoints.sockets);
}

static __attribute__((cold, noinline)) enum flow report(struct endpoint *endpoint,
                                                        const struct connector *connector) {
    const struct connection *connection = endpoint->state;
    const struct peer_table *peers = endpoint->sockets->overlay->peers;
    struct text text = {0};
    if (plugin_lacks_descriptors()) {
        text_add(&text, "rank %d ", peers->rank);
        descriptors_describe_lack(&text);
        text_add(&text, ": ");
    }
    text_add(&text, "the network plugin %s failed on %s, on the link from ",
             connection->plugin->calls.name, connection->plugin->devices[connection->device].name);
    peer_name(peers, peers->rank, &text);
    text_add(&text, " to ");
    peer_name(peers, endpoint->peer, &text);
    text_add(&text, ": %s", connector->trouble ? connector->trouble : "out of memory");
    status_remember(text.string);
    endpoint->status = RONDO_ERROR_SYSTEM;
    return FLOW_FAILED;
}

/* After a look that moved nothing. */
static enum flow explain(struct endpoint *endpoint, struct connection *connection,
                         enum direction direction) {
    const struct connector *connector = &connection->connectors[direction];
    const bool has_gone = peer_is_gone(endpoint->sockets->overlay->peers, endpoint->peer);
    if (endpoint_check_socket(endpoint, connector->socket) == FLOW_FAILED) {
        return FLOW_FAILED;
    }
    if (UNLIKELY(connector->stage == STAGE_BROKEN)) {
        const bool is_certain =
            !connector->may_be_peers_fault ||
            (!has_gone && clock_now() - connector->broken_at > PLUGIN_ERROR_GRACE);
        return is_certain ? report(endpoint, connector) : FLOW_ENDED;
    }
    if (UNLIKELY(connector->socket_ended_at != 0)) {
        const int64_t now = clock_now();
        const int64_t still_for =
            min_time(connection_stillness(connection, now), now - connector->socket_ended_at);
        const bool has_ended = connector->stage < STAGE_CONNECTING ||
                               still_for > endpoint_deadline(endpoint, PLUGIN_LAST_MESSAGES_GRACE);
        return has_ended ? FLOW_ENDED : FLOW_WAITS;
    }
    if (connector->stage < STAGE_OPEN && atomic_load(&connector->socket->descriptor) >= 0) {
        link_socket_await(connector->socket, INCOMING);
    }
    return FLOW_WAITS;
}

static enum flow push(struct endpoint *endpoint) {
    struct connection *connection = endpoint->state;
    const struct connector *connector = &connection->connectors[OUTGOING];
    if (!link_peek(&endpoint->far_end)) {
        return FLOW_WAITS;
    }
    const bool has_blocked = plugin_block_sigpipe(connection->plugin);
    pthread_mutex_lock(&connection->lock);
    const uint32_t before = connection->steps;
    if (UNLIKELY(connector->stage == STAGE_UNUSED)) {
        control_begin(connection, endpoint->far_end.slot_bytes);
    }
    if (UNLIKELY(connector->stage < STAGE_OPEN)) {
        control_advance(connection);
    }
    connection_send(connection);
    const enum flow flow =
        connection->steps != before ? FLOW_MOVED : explain(endpoint, connection, OUTGOING);
    pthread_mutex_unlock(&connection->lock);
    plugin_unblock_sigpipe(has_blocked);
    plugin_progress_wake(owner_of(endpoint->sockets));
    return flow;
}

static enum flow pull(struct endpoint *endpoint) {
    struct connection *connection = endpoint->state;
    const bool has_blocked = plugin_block_sigpipe(connection->plugin);
    pthread_mutex_lock(&connection->lock);
    const uint32_t before = connection->steps;
    connection->was_pulled = true;
    if (UNLIKELY(connection->connectors[INCOMING].stage < STAGE_OPEN)) {
        control_advance(connection);
    }
    connection_receive(connection);
    const bool has_moved = connection_deliver(connection) || connection->steps != before;
    const enum flow flow = has_moved ? FLOW_MOVED : explain(endpoint, connection, INCOMING);
    pthread_mutex_unlock(&connection->lock);
    plugin_unblock_sigpipe(has_blocked);
    if (has_moved) {
        plugin_progress_wake(owner_of(endpoint->sockets));
    }
    return flow;
}

static rondo_status connect_link(void *state, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    struct plugin_transport *owner = state;
    struct connection *connection = plugin_progress_connection(owner, peer, use);
    if (!connection) {
        return fail_no_memory("a link");
    }
    RETURN_IF_FAILED(endpoints_add(&owner->endpoints, peer, use, slot_bytes, connection, link));
    pthread_mutex_lock(&connection->lock);
    connection->far_end = &link->endpoint->far_end;
    pthread_mutex_unlock(&connection->lock);
    return RONDO_OK;
}

static void survey_connection(struct connection *connection, struct link_states *states) {
    const struct connector *out = &connection->connectors[OUTGOING];
    const struct connector *in = &connection->connectors[INCOMING];
    const int peer = out->socket->peer;
    const bool is_all_known = out->acknowledged == out->filled && out->completed == out->filled;
    if (connector_is_connecting(out) || connector_is_connecting(in) ||
        connector_is_in_trouble(out) || connector_is_in_trouble(in) ||
        (!is_all_known &&
         connection_stillness(connection, clock_now()) <= PLUGIN_BUFFERS_FILL_WITHIN)) {
        rank_set_add(&states->busy, peer);
    }
    if (!is_all_known) {
        states->held_up[peer % WAIT_RECORD_PEERS] |= link_socket_bit(out->socket);
    }
    if (connection_is_full(connection)) {
        states->full[peer % WAIT_RECORD_PEERS] |= link_socket_bit(in->socket);
    }
    states->acknowledged += out->acknowledged;
}

static void survey(void *state, struct link_states *states) {
    struct plugin_transport *owner = state;
    for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
        pthread_mutex_lock(&each->lock);
        survey_connection(each, states);
        pthread_mutex_unlock(&each->lock);
    }
    endpoints_survey(&owner->endpoints, states);
}

/* The hang-up could overtake the last messages, so a rank that leaves in good order puts it off. */
static void hang_up(void *state) {
    struct link_sockets *sockets = &((struct plugin_transport *)state)->endpoints.sockets;
    if (!link_sockets_owner_has_left(sockets)) {
        link_sockets_hang_up(sockets);
    }
}

static void on_control(struct link_sockets *sockets) {
    plugin_progress_wake(owner_of(sockets));
}

static void close_transport(void *state) {
    struct plugin_transport *owner = state;
    plugin_progress_remove(owner);
    const bool has_blocked = plugin_block_sigpipe(owner->plugin);
    for (struct connection *each = atomic_load(&owner->newest), *next; each; each = next) {
        next = each->next;
        connection_close(each);
        free(each);
    }
    plugin_unblock_sigpipe(has_blocked);
    hash_table_free(&owner->by_link);
    endpoints_close(&owner->endpoints);
    free(owner);
}

rondo_status plugin_transport_open(struct transport *transport, struct overlay *overlay,
                                   const uint8_t *channel_counts, const struct plugin *plugin,
                                   int device) {
    static const struct transport_ops ops = {.kind = "plugin",
                                             .connect = connect_link,
                                             .close = close_transport,
                                             .push = push,
                                             .pull = pull,
                                             .survey = survey,
                                             .hang_up = hang_up};
    struct plugin_transport *owner = malloc(sizeof *owner);
    if (!owner) {
        return fail_no_memory("links");
    }
    *owner = (struct plugin_transport){
        .plugin = plugin, .device = device, .lock = PTHREAD_MUTEX_INITIALIZER};
    *transport = (struct transport){&ops, owner, plugin->calls.name};
    endpoints_open(&owner->endpoints, transport, overlay, channel_counts, on_control);
    const rondo_status status = plugin_progress_add(owner);
    if (status != RONDO_OK) {
        endpoints_close(&owner->endpoints);
        free(owner);
    }
    return status;
}

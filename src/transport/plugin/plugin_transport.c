/* The transport over a network plugin. */
#include "transport/plugin/connection.h"
#include "transport/plugin/gpudirect.h"
#include "util/descriptors.h"
#include "util/timeouts.h"

#include <stdlib.h>

static __attribute__((cold, noinline)) enum flow report(struct endpoint *endpoint,
                                                        const struct connector *connector) {
    const struct connection *connection = endpoint->state;
    const struct peer_table *peers = endpoint->network->peers;
    struct text text = {0};
    if (plugin_lacks_descriptors()) {
        text_add(&text, "rank %d ", peers->rank);
        descriptors_describe_lack(&text);
        text_add(&text, ": ");
    }
    text_add(&text, "the network plugin %s failed on %s, on the link from ",
             connection->instance->plugin->calls.name,
             plugin_properties(connection->instance)->name);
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
    const bool has_gone = peer_is_gone(endpoint->network->peers, endpoint->peer);
    if (endpoint_check_socket(endpoint, connector->socket) == FLOW_FAILED) {
        return FLOW_FAILED;
    }
    if (connector->flush && connector->stage == STAGE_OPEN) {
        return FLOW_WAITS; /* it needs nothing more from the peer */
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

static enum flow push_or_pull(struct endpoint *endpoint, enum direction direction) {
    struct connection *connection = endpoint->state;
    const struct connector *connector = &connection->connectors[direction];
    const struct plugin_entry entry = plugin_instance_enter(connection->instance);
    pthread_mutex_lock(&connection->lock);
    const uint32_t before = connection->steps;
    if (UNLIKELY(connector->stage == STAGE_UNUSED) && direction == OUTGOING) {
        control_begin(connection, endpoint->far_end.slot_bytes);
    }
    if (UNLIKELY(connector->stage < STAGE_OPEN)) {
        control_advance(connection);
    }
    if (direction == OUTGOING) {
        connection_send(connection);
    } else {
        connection->was_pulled = true;
        connection_receive(connection);
        connection_deliver(connection);
    }
    const bool has_moved = connection->steps != before;
    const enum flow flow = has_moved ? FLOW_MOVED : explain(endpoint, connection, direction);
    pthread_mutex_unlock(&connection->lock);
    plugin_leave(entry);
    if (has_moved || direction == OUTGOING) {
        plugin_progress_wake(endpoint->network->transport.state);
    }
    return flow;
}

static enum flow push(struct endpoint *endpoint) {
    return link_peek(&endpoint->far_end) ? push_or_pull(endpoint, OUTGOING) : FLOW_WAITS;
}

static enum flow pull(struct endpoint *endpoint) {
    return push_or_pull(endpoint, INCOMING);
}

/* Makes it on first use, under the network thread's lock. NULL if memory is short. */
static struct connection *find_connection(struct plugin_transport *owner, int peer,
                                          enum link_use use) {
    struct link_socket *out = link_socket_find(&owner->network, peer, use, OUTGOING, 0);
    struct link_socket *in = link_socket_find(&owner->network, peer, use, INCOMING, 0);
    if (out && in && !in->connection && (in->connection = malloc(sizeof *in->connection))) {
        *in->connection =
            (struct connection){.lock = PTHREAD_MUTEX_INITIALIZER,
                                .instance = owner->instance,
                                .use = use,
                                .connectors = {[OUTGOING].socket = out, [INCOMING].socket = in},
                                .next = atomic_load(&owner->newest)};
        atomic_store(&owner->newest, in->connection);
    }
    return in ? in->connection : NULL;
}

/* A socket that this rank did not ask for is a peer's first send. */
static void on_control(struct link_socket *socket) {
    struct plugin_transport *owner = socket->network->transport.state;
    if (!find_connection(owner, socket->peer, link_use_of(socket->use))) {
        link_socket_cut(socket, "there is no memory for a connection");
    }
    plugin_progress_wake(owner);
}

static rondo_status provide_connection(void *state, int peer, enum link_use use,
                                       struct connection **connection) {
    loop_lock();
    *connection = find_connection(state, peer, use);
    loop_unlock();
    return *connection ? connection_find_buffers(*connection, state) : fail_no_memory("a link");
}

static rondo_status prepare_link(void *state, int peer, enum link_use use) {
    struct connection *connection;
    return provide_connection(state, peer, use, &connection);
}

static rondo_status connect_link(void *state, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    struct connection *connection;
    RETURN_IF_FAILED(provide_connection(state, peer, use, &connection));
    RETURN_IF_FAILED(endpoint_open(state, peer, use, slot_bytes, connection, link));
    pthread_mutex_lock(&connection->lock);
    connection->endpoint = link->endpoint;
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
}

/* The hang-up could overtake the last messages, so a rank that leaves in good order puts it off. */
static void hang_up(void *network) {
    if (!network_has_left(network)) {
        sockets_hang_up(network);
    }
}

static bool takes_device_memory(void *state, const struct settings *settings, int ordinal) {
    const struct plugin_transport *owner = state;
    return gpudirect_is_usable(owner->instance, settings, ordinal);
}

static void close_transport(void *state) {
    struct plugin_transport *owner = state;
    plugin_progress_remove(owner);
    network_close(&owner->network);
    const struct plugin_entry entry = plugin_instance_enter(owner->instance);
    for (struct connection *each = atomic_load(&owner->newest), *next; each; each = next) {
        next = each->next;
        connection_close(each);
        free(each);
    }
    plugin_leave(entry);
    free(owner);
}

rondo_status plugin_transport_open(struct network **network, struct plugin_instance *instance) {
    static const struct transport_ops ops = {.kind = "plugin",
                                             .needs_lasting_threads = true,
                                             .prepare = prepare_link,
                                             .connect = connect_link,
                                             .close = close_transport,
                                             .push = push,
                                             .pull = pull,
                                             .survey = survey,
                                             .hang_up = hang_up,
                                             .takes_device_memory = takes_device_memory};
    struct plugin_transport *owner = malloc(sizeof *owner);
    if (!owner) {
        return fail_no_memory("links");
    }
    *owner = (struct plugin_transport){
        .network = {.transport = {&ops, owner, instance->plugin->calls.name},
                    .on_control = on_control},
        .instance = instance};
    *network = &owner->network;
    const rondo_status status = plugin_progress_add(owner);
    if (status != RONDO_OK) {
        free(owner);
    }
    return status;
}

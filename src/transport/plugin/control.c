/*
 * A connector is set up by control messages on its link's socket:
 *
 *   1. The sender asks.
 *   2. The receiver listens, and gives the handle.
 *   3. The sender starts to connect, and says so. Some plugins' accept never ends without that.
 *   4. The receiver accepts, and says so. Some plugins' connect returns before it can send.
 *
 * From then on the receiver says now and then how many messages have come, and the sender reminds
 * it of one that has not. A plugin gives no sign that a message is waiting, and may give none when
 * its network stalls, so that is how an idle receiver finds out.
 */
#include "transport/plugin/connection.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <string.h>

#define LARGEST_PAYLOAD (16 * MIB)

enum control_kind {
    CONTROL_ASK,    /* with the traits; number: the largest payload */
    CONTROL_HANDLE, /* with the traits and the token */
    CONTROL_CONNECTING,
    CONTROL_ACCEPTED,
    CONTROL_RECEIVED, /* number: how many messages */
    CONTROL_SENT      /* likewise */
};

/* These are so few and short that the socket takes each whole, unless the peer has hung up. */
static bool say(const struct connector *connector, const struct control_message *message) {
    const ssize_t sent =
        send(atomic_load(&connector->socket->descriptor), message, sizeof *message, MSG_NOSIGNAL);
    if (sent < 0) {
        link_socket_has_ended(connector->socket, sent);
    }
    return sent == (ssize_t)sizeof *message;
}

static void say_and_enter(struct connection *connection, struct connector *connector,
                          const struct control_message *message, enum stage stage) {
    if (say(connector, message)) {
        connector->stage = stage;
        connection->steps++;
    } else {
        connector_break(connector, "the peer hung up before it was connected", true);
    }
}

static struct connector_traits traits_of(const struct connection *connection,
                                         const struct connector *connector) {
    return (struct connector_traits){
        .is_on_device = connector->slots.is_on_device,
        .can_group = plugin_properties(connection->instance)->most_grouped >= MOST_PARTS};
}

static enum framing choose_framing(struct connector_traits own, struct connector_traits peers) {
    if (!own.is_on_device && !peers.is_on_device) {
        return FRAMING_JOINED;
    }
    return own.can_group && peers.can_group ? FRAMING_GROUPED : FRAMING_APART;
}

void control_begin(struct connection *connection, size_t payload_bytes) {
    struct connector *connector = &connection->connectors[OUTGOING];
    connector->payload_bytes = payload_bytes;
    connector->stage = STAGE_CALLING;
    link_socket_request(connector->socket);
}

static bool start_call(struct connection *connection, struct connector *connector,
                       enum connect_kind kind) {
    connector->stage = kind == CONNECT_LISTEN ? STAGE_ANSWERING : STAGE_CONNECTING;
    connection->steps++;
    if (plugin_end_start(connection->instance, &connector->end, kind) != RONDO_OK) {
        connector_break(connector, rondo_last_error(), false);
    }
    return connector->stage != STAGE_BROKEN;
}

static void start_listening(struct connection *connection, struct connector *connector,
                            const struct control_message *ask) {
    connector->payload_bytes = ask->number;
    connector->framing = choose_framing(traits_of(connection, connector), ask->traits);
    if (random_bytes(&connector->token, sizeof connector->token) == RONDO_OK) {
        start_call(connection, connector, CONNECT_LISTEN);
    } else {
        connector_break(connector, rondo_last_error(), false);
    }
}

static void start_connecting(struct connection *connection, struct connector *connector,
                             const struct control_message *answer) {
    connector->token = answer->token;
    connector->framing = choose_framing(traits_of(connection, connector), answer->traits);
    memcpy(connector->end.handle, answer->handle, sizeof answer->handle);
    if (start_call(connection, connector, CONNECT_CONNECT)) {
        say_and_enter(connection, connector, &(struct control_message){.kind = CONTROL_CONNECTING},
                      STAGE_CONNECTING);
    }
}

/* Only time in which both ranks ran counts. The peer is still heard, so it gets twice the limit. */
static void hear_reminder(struct connection *connection, uint32_t sent) {
    struct connector *connector = &connection->connectors[INCOMING];
    const int64_t now = clock_now();
    const bool is_due = connector->stage == STAGE_OPEN &&
                        (int32_t)(sent - connector->completed) > 0 &&
                        !connection_is_full(connection);
    const bool is_same = is_due && connector->overdue_message == connector->completed + 1;
    connector->overdue_for = is_same
                                 ? connector->overdue_for + min_time(now - connector->reminded_at,
                                                                     2 * PLUGIN_REMIND_EVERY)
                                 : 0;
    connector->overdue_message = is_due ? connector->completed + 1 : connector->completed;
    connector->reminded_at = now;
    if (connector->overdue_for < PLUGIN_REMIND_EVERY / 2) {
        return;
    }
    const struct network *network = connector->socket->network;
    loop_lock();
    overlay_report_stall(network->overlay, connector->socket->peer);
    if (network->timeout > 0 && connector->overdue_for > 2 * network->timeout) {
        struct text trouble = {0};
        gossip_describe_link(network->peers, connector->socket->peer, NULL, &trouble);
        text_add(&trouble,
                 " is cut: the network plugin %s delivered nothing on %s within "
                 "RONDO_NET_TIMEOUT",
                 connection->instance->plugin->calls.name,
                 plugin_properties(connection->instance)->name);
        link_socket_cut(connector->socket, trouble.string);
    }
    loop_unlock();
}

static void handle_message(struct connection *connection, const struct control_message *message) {
    struct connector *out = &connection->connectors[OUTGOING];
    struct connector *in = &connection->connectors[INCOMING];
    if (message->kind == CONTROL_RECEIVED) {
        out->acknowledged = message->number;
        out->reminded_at = clock_now();
    } else if (message->kind == CONTROL_SENT) {
        hear_reminder(connection, message->number);
    } else if (message->kind == CONTROL_ASK && in->stage == STAGE_UNUSED &&
               message->number <= LARGEST_PAYLOAD) {
        start_listening(connection, in, message);
    } else if (message->kind == CONTROL_HANDLE && out->stage == STAGE_ASKED) {
        start_connecting(connection, out, message);
    } else if (message->kind == CONTROL_CONNECTING && in->stage == STAGE_LISTENING) {
        start_call(connection, in, CONNECT_ACCEPT);
    } else if (message->kind == CONTROL_ACCEPTED) {
        out->is_accepted = true;
    } else {
        connector_break(message->kind == CONTROL_HANDLE ? out : in, "the peer spoke out of turn",
                        false);
    }
}

static void read_messages(struct connection *connection, struct connector *connector) {
    const int descriptor = atomic_load(&connector->socket->descriptor);
    while (descriptor >= 0 && connector->socket_ended_at == 0) {
        const ssize_t received =
            recv(descriptor, (char *)&connector->message + connector->message_bytes,
                 sizeof connector->message - connector->message_bytes, 0);
        if (received <= 0) {
            connector->socket_ended_at =
                link_socket_has_ended(connector->socket, received) ? clock_now() : 0;
            return;
        }
        connector->message_bytes += (size_t)received;
        if (connector->message_bytes == sizeof connector->message) {
            connector->message_bytes = 0;
            handle_message(connection, &connector->message);
        }
    }
}

static void collect_call(struct connection *connection, struct connector *connector) {
    struct text trouble;
    if (!plugin_end_collect(connection->instance, &connector->end, &trouble)) {
        return;
    }
    const bool has_listened = connector->stage == STAGE_ANSWERING;
    if (trouble.length > 0) {
        connector_break(connector, trouble.string, !has_listened && !plugin_lacks_descriptors());
    } else if (has_listened) {
        struct control_message answer = {.kind = CONTROL_HANDLE,
                                         .traits = traits_of(connection, connector),
                                         .token = connector->token};
        memcpy(answer.handle, connector->end.handle, sizeof answer.handle);
        say_and_enter(connection, connector, &answer, STAGE_LISTENING);
    } else if (connector->end.listener && connector->stage == STAGE_CONNECTING) {
        connector->is_accepted = true;
        say_and_enter(connection, connector, &(struct control_message){.kind = CONTROL_ACCEPTED},
                      STAGE_CONNECTING);
    }
}

void control_advance(struct connection *connection) {
    struct connector *out = &connection->connectors[OUTGOING];
    struct connector *in = &connection->connectors[INCOMING];
    if (out->stage == STAGE_CALLING && atomic_load(&out->socket->descriptor) >= 0) {
        const struct control_message ask = {.kind = CONTROL_ASK,
                                            .number = (uint32_t)out->payload_bytes,
                                            .traits = traits_of(connection, out)};
        say_and_enter(connection, out, &ask, STAGE_ASKED);
    }
    read_messages(connection, in);
    if (out->socket == in->socket) {
        out->socket_ended_at = in->socket_ended_at;
    } else {
        read_messages(connection, out);
    }
    for (struct connector *connector = connection->connectors;
         connector < connection->connectors + DIRECTIONS; connector++) {
        collect_call(connection, connector);
        if (connector->stage == STAGE_CONNECTING && connector->end.net_comm &&
            connector->is_accepted) {
            connector_open(connection, connector);
            connection->steps++;
        }
    }
}

void control_acknowledge(struct connection *connection) {
    struct connector *connector = &connection->connectors[INCOMING];
    const struct control_message received = {.kind = CONTROL_RECEIVED,
                                             .number = connector->completed};
    if (connector->acknowledged != connector->completed && say(connector, &received)) {
        connector->acknowledged = connector->completed;
    }
}

/* Reminders must not pile up in the socket while the peer is stopped. */
void control_remind(struct connection *connection) {
    struct connector *connector = &connection->connectors[OUTGOING];
    const int64_t now = clock_now();
    if (connector->stage == STAGE_OPEN && connector->acknowledged != connector->filled &&
        now - connector->reminded_at > PLUGIN_REMIND_EVERY) {
        connector->reminded_at = now;
        if (tcp_state_of(atomic_load(&connector->socket->descriptor)).backlog == BACKLOG_NONE) {
            say(connector,
                &(struct control_message){.kind = CONTROL_SENT, .number = connector->filled});
        }
    }
}

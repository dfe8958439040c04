#include "transport/tcp/tcp_transport.h"

#include "util/log.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>

#define SMALLEST_STRIPE (16 * KIB)
/* A small message is read whole in one call, and copied: that costs less than a second call. */
#define INBOX_BYTES (16 * KIB)
/* Likewise, joining it to its header costs less than giving the kernel a list. */
#define OUTBOX_BYTES (2 * KIB)

enum {
    /* Each look takes the socket's lock, which the kernel needs to deliver what we wait for. */
    PAUSES_BETWEEN_LOOKS = 8
};

struct sender {
    struct link_socket *sockets[MOST_CHANNELS];
    size_t sent; /* of the front message, with its header */
};

struct receiver {
    struct link_socket *sockets[MOST_CHANNELS];
    bool has_header;
    struct tcp_header header;
    char *payload;   /* where it goes */
    size_t received; /* of its payload */
    size_t inbox_start;
    size_t inbox_end;
    char inbox[INBOX_BYTES];
};

struct tcp_endpoint {
    struct sender sender;
    struct receiver receiver;
};

static bool ends_stripe(const struct endpoint *endpoint, size_t bytes) {
    return endpoint->channel_count > 1 && bytes >= SMALLEST_STRIPE;
}

static struct link_socket *socket_of(struct endpoint *endpoint, struct link_socket **sockets,
                                     enum direction direction) {
    const int channel = endpoint->channels[direction];
    if (UNLIKELY(!sockets[channel])) {
        sockets[channel] = endpoint_socket(endpoint, direction);
    }
    return sockets[channel];
}

static void take_next_channel(struct endpoint *endpoint, enum direction direction) {
    endpoint->channels[direction] = (endpoint->channels[direction] + 1) % endpoint->channel_count;
}

/* After a call that moved nothing. */
static enum flow explain(struct endpoint *endpoint, struct link_socket *socket, bool has_ended,
                         enum direction direction) {
    if (UNLIKELY(has_ended)) {
        return endpoint_check_socket(endpoint, socket) == FLOW_FAILED ? FLOW_FAILED : FLOW_ENDED;
    }
    for (int i = 0; i < PAUSES_BETWEEN_LOOKS; i++) {
        cpu_relax();
    }
    link_socket_await(socket, direction);
    return endpoint_check_socket(endpoint, socket);
}

/* Describes all that can go on the current channel. Gives the number of messages. */
static size_t gather(const struct endpoint *endpoint, struct tcp_header *headers,
                     struct iovec *parts) {
    const struct link *end = &endpoint->far_end;
    size_t count = 0;
    while (link_holds(end, count + 1) &&
           (count == 0 || !ends_stripe(endpoint, headers[count - 1].bytes))) {
        const struct link_message *message = link_message_ahead(end, (unsigned)count);
        headers[count] = (struct tcp_header){message->signature, message->bytes, 0};
        parts[2 * count] = (struct iovec){&headers[count], sizeof *headers};
        parts[2 * count + 1] = (struct iovec){(void *)link_payload(end, message), message->bytes};
        count++;
    }
    return count;
}

static ssize_t send_from(int descriptor, struct iovec *parts, size_t part_count, size_t offset) {
    while (part_count > 1 && offset >= parts->iov_len) {
        offset -= parts->iov_len;
        parts++;
        part_count--;
    }
    parts->iov_base = (char *)parts->iov_base + offset;
    parts->iov_len -= offset;
    if (part_count == 2 && parts[0].iov_len + parts[1].iov_len <= OUTBOX_BYTES) {
        char outbox[OUTBOX_BYTES];
        char *end = mempcpy(outbox, parts[0].iov_base, parts[0].iov_len);
        end = mempcpy(end, parts[1].iov_base, parts[1].iov_len);
        return send(descriptor, outbox, (size_t)(end - outbox), MSG_NOSIGNAL);
    }
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = part_count};
    return sendmsg(descriptor, &message, MSG_NOSIGNAL);
}

static enum flow push(struct endpoint *endpoint) {
    struct sender *sender = &((struct tcp_endpoint *)endpoint->state)->sender;
    enum flow flow = FLOW_WAITS;
    struct tcp_header headers[LINK_DEPTH];
    struct iovec parts[2 * LINK_DEPTH];
    for (size_t count; (count = gather(endpoint, headers, parts)) > 0;) {
        struct link_socket *socket = socket_of(endpoint, sender->sockets, OUTGOING);
        if (!socket) {
            return FLOW_FAILED;
        }
        const int descriptor = atomic_load(&socket->descriptor);
        if (UNLIKELY(descriptor < 0)) {
            link_socket_request(socket);
            return flow == FLOW_MOVED ? flow : endpoint_check_socket(endpoint, socket);
        }
        const ssize_t sent = send_from(descriptor, parts, 2 * count, sender->sent);
        if (sent <= 0) {
            const bool has_ended = link_socket_has_ended(socket, sent);
            return flow == FLOW_MOVED ? flow : explain(endpoint, socket, has_ended, OUTGOING);
        }
        if (UNLIKELY(atomic_load_explicit(&endpoint->network->are_idle, memory_order_relaxed))) {
            sockets_end_idleness(endpoint->network);
        }
        flow = FLOW_MOVED;
        sender->sent += (size_t)sent;
        for (size_t i = 0; i < count; i++) {
            if (sender->sent < sizeof *headers + headers[i].bytes) {
                return flow; /* the socket is full */
            }
            sender->sent -= sizeof *headers + headers[i].bytes;
            endpoint->channels_used[OUTGOING][endpoint->far_end.taken % LINK_DEPTH] =
                (uint8_t)endpoint->channels[OUTGOING];
            link_take(&endpoint->far_end);
        }
        if (ends_stripe(endpoint, headers[count - 1].bytes)) {
            take_next_channel(endpoint, OUTGOING);
        }
    }
    return flow;
}

static size_t take_from_inbox(struct receiver *receiver, void *to, size_t most) {
    const size_t bytes = min_size(most, receiver->inbox_end - receiver->inbox_start);
    memcpy(to, receiver->inbox + receiver->inbox_start, bytes);
    receiver->inbox_start += bytes;
    return bytes;
}

/* Passes on the front message, if the inbox completes it. There must be room. */
static enum flow deliver(struct endpoint *endpoint, struct receiver *receiver) {
    struct link *end = &endpoint->far_end;
    if (!receiver->has_header) {
        if (receiver->inbox_end - receiver->inbox_start < sizeof receiver->header) {
            return FLOW_WAITS;
        }
        memcpy(&receiver->header, receiver->inbox + receiver->inbox_start, sizeof receiver->header);
        receiver->inbox_start += sizeof receiver->header;
        if (receiver->header.bytes > end->slot_bytes) {
            endpoint->status =
                fail(RONDO_ERROR_PEER, "rank %d sent a message of %u bytes, too long",
                     endpoint->peer, receiver->header.bytes);
            return FLOW_FAILED;
        }
        receiver->has_header = true;
        receiver->received = 0;
        const struct posted_receive *posted = &endpoint->posted_receive;
        const bool was_posted = posted->address && posted->bytes == receiver->header.bytes &&
                                signature_equal(&posted->signature, &receiver->header.signature);
        receiver->payload = was_posted ? posted->address : link_next_slot(end);
    }
    const size_t bytes = receiver->header.bytes;
    receiver->received += take_from_inbox(receiver, receiver->payload + receiver->received,
                                          bytes - receiver->received);
    if (receiver->received < bytes) {
        return FLOW_WAITS;
    }
    endpoint->channels_used[INCOMING][end->sent % LINK_DEPTH] =
        (uint8_t)endpoint->channels[INCOMING];
    link_next_message(end)->address = receiver->payload;
    link_send(end, receiver->payload == link_next_slot(end) ? PROTOCOL_SLOT : PROTOCOL_ADDRESS,
              &receiver->header.signature);
    endpoint->posted_receive.address = NULL;
    receiver->has_header = false;
    if (ends_stripe(endpoint, bytes)) {
        take_next_channel(endpoint, INCOMING);
    }
    return FLOW_MOVED;
}

/* The inbox must never hold bytes of one channel when it is another's turn. */
static size_t read_ahead(const struct endpoint *endpoint, const struct receiver *receiver) {
    if (!receiver->has_header) {
        return endpoint->channel_count > 1 ? sizeof receiver->header : INBOX_BYTES;
    }
    return ends_stripe(endpoint, receiver->header.bytes) ? 0 : sizeof receiver->header;
}

static enum flow receive(struct endpoint *endpoint, struct receiver *receiver) {
    struct link_socket *socket = socket_of(endpoint, receiver->sockets, INCOMING);
    if (!socket) {
        return FLOW_FAILED;
    }
    if (UNLIKELY(atomic_load(&socket->descriptor) < 0)) {
        return endpoint_check_socket(endpoint, socket);
    }
    const size_t kept = receiver->inbox_end - receiver->inbox_start;
    if (kept > 0) {
        memmove(receiver->inbox, receiver->inbox + receiver->inbox_start, kept);
    }
    receiver->inbox_start = 0;
    receiver->inbox_end = kept;

    const size_t missing = receiver->has_header ? receiver->header.bytes - receiver->received : 0;
    struct iovec parts[2] = {{missing > 0 ? receiver->payload + receiver->received : NULL, missing},
                             {receiver->inbox + kept, read_ahead(endpoint, receiver) - kept}};
    const ssize_t received = link_socket_read(socket, parts);
    if (received <= 0) {
        return explain(endpoint, socket, link_socket_has_ended(socket, received), INCOMING);
    }
    const size_t into_slot = min_size((size_t)received, missing);
    receiver->received += into_slot;
    receiver->inbox_end += (size_t)received - into_slot;
    return FLOW_MOVED;
}

/* It stops at one message, which is then combined while it is in the cache. */
static enum flow pull(struct endpoint *endpoint) {
    struct receiver *receiver = &((struct tcp_endpoint *)endpoint->state)->receiver;
    enum flow flow = FLOW_WAITS;
    while (link_has_room(&endpoint->far_end)) {
        const enum flow delivery = deliver(endpoint, receiver);
        if (delivery != FLOW_WAITS) {
            return delivery;
        }
        const enum flow reception = receive(endpoint, receiver);
        if (reception != FLOW_MOVED) {
            return flow == FLOW_MOVED && reception != FLOW_FAILED ? flow : reception;
        }
        flow = FLOW_MOVED;
    }
    return flow;
}

static rondo_status connect_link(void *network, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    struct tcp_endpoint *state = calloc(1, sizeof *state);
    const rondo_status status = state ? endpoint_open(network, peer, use, slot_bytes, state, link)
                                      : fail_no_memory("a link");
    if (status != RONDO_OK) {
        free(state);
    }
    return status;
}

static void survey_socket(const struct link_socket *socket, struct link_states *states) {
    const int descriptor = socket->watched.socket;
    if (descriptor < 0) {
        if (atomic_load(&socket->was_requested) || atomic_load(&socket->is_broken)) {
            rank_set_add(&states->busy, socket->peer);
        }
        return;
    }
    const struct tcp_state state = tcp_state_of(descriptor);
    if (state.backlog == BACKLOG_MOVING || state.has_ended || atomic_load(&socket->is_broken)) {
        rank_set_add(&states->busy, socket->peer);
    }
    if (state.backlog == BACKLOG_HELD) {
        states->held_up[socket->peer % WAIT_RECORD_PEERS] |= link_socket_bit(socket);
    }
    if (state.is_full) {
        states->full[socket->peer % WAIT_RECORD_PEERS] |= link_socket_bit(socket);
    }
    states->acknowledged += state.bytes_acknowledged;
}

static void survey(void *state, struct link_states *states) {
    loop_lock();
    const struct link_socket *socket;
    TAILQ_FOREACH(socket, &((struct network *)state)->sockets, in_all) {
        survey_socket(socket, states);
    }
    loop_unlock();
}

static void hang_up(void *network) {
    sockets_hang_up(network);
}

static bool is_delivering(const struct link_socket *socket) {
    const int descriptor = atomic_load(&socket->descriptor);
    if (descriptor < 0 || atomic_load(&socket->is_broken) ||
        peer_is_gone(socket->network->peers, socket->peer)) {
        return false;
    }
    const struct tcp_state state = tcp_state_of(descriptor);
    return !state.is_closed && state.backlog == BACKLOG_MOVING && state.has_data_queued;
}

/*
 * Waits until the peers' kernels have all that was sent and that they have room for, or their links
 * fail. This kernel would go on by itself, but not for long, and not if its container goes.
 */
static void flush(struct network *network) {
    loop_lock();
    const struct link_socket *socket = TAILQ_FIRST(&network->sockets);
    loop_unlock();
    for (; socket; socket = TAILQ_NEXT(socket, in_all)) {
        bool has_waited = false;
        for (; is_delivering(socket); has_waited = true) {
            clock_sleep(POLL_PERIOD);
        }
        if (has_waited && atomic_load(&socket->is_broken) && socket->trouble) {
            log_warn("the last sends may not have arrived, since %s", socket->trouble);
        }
    }
}

static void close_transport(void *state) {
    struct network *network = state;
    if (network_has_left(network)) {
        flush(network);
    }
    const struct endpoint *each;
    TAILQ_FOREACH(each, &network->endpoints, in_all) {
        free(each->state);
    }
    network_close(network);
    free(network);
}

rondo_status tcp_transport_open(struct network **network) {
    static const struct transport_ops ops = {.kind = "tcp",
                                             .connect = connect_link,
                                             .close = close_transport,
                                             .push = push,
                                             .pull = pull,
                                             .survey = survey,
                                             .hang_up = hang_up};
    *network = calloc(1, sizeof **network);
    if (!*network) {
        return fail_no_memory("links");
    }
    (*network)->transport = (struct transport){&ops, *network, "TCP"};
    return RONDO_OK;
}

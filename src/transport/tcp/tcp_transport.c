#include "transport/tcp/tcp_transport.h"

#include "transport/tcp/channels.h"
#include "transport/tcp/payloads.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A small message is read whole in one call, and copied: that costs less than a second call. */
#define INBOX_BYTES (16 * KIB)
/* Likewise, joining it to its header costs less than giving the kernel a list. */
#define OUTBOX_BYTES (2 * KIB)

enum {
    /* Each look takes the socket's lock, which the kernel needs to deliver what we wait for. */
    PAUSES_BETWEEN_LOOKS = 8
};

struct sender {
    struct payloads payloads;
    size_t sent; /* of the next header, and of a payload that goes with it */
    struct stripes stripes;
    unsigned turn;
};

struct receiver {
    struct payloads payloads;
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

/* Otherwise it moves with its header, in the same system call if it can. */
static bool moves_apart(const struct endpoint *endpoint, const struct tcp_header *header) {
    return header->channel != 0 ||
           (header->bytes >= SMALLEST_HELPED_PAYLOAD && endpoint_has_helpers(endpoint));
}

static void note_finished(struct endpoint *endpoint, enum direction direction, uint32_t number,
                          const struct payload *payload) {
    endpoint->channels_used[direction][number % LINK_DEPTH] = (uint8_t)payload->header.channel;
    endpoint->finished_at[direction][number % LINK_DEPTH] = payload->finished_at;
    endpoint->channels[direction] = 0;
}

/*
 * After a push or a pull that moved nothing. It looks only at what the front message needs: its
 * payload's socket, or else that of the headers.
 */
static enum flow explain(struct endpoint *endpoint, struct payloads *payloads,
                         bool have_headers_ended, enum direction direction) {
    const struct payload *front = payloads->count > 0 ? payloads_at(payloads, 0) : NULL;
    endpoint->channels[direction] = front ? (int)front->header.channel : 0;
    if (front && atomic_load(&front->job.is_handed_over)) {
        return FLOW_WAITS; /* the helper rings */
    }
    struct link_socket *socket = payloads->sockets[endpoint->channels[direction]];
    if (UNLIKELY(front ? front->has_ended : have_headers_ended)) {
        return endpoint_check_socket(endpoint, socket) == FLOW_FAILED ? FLOW_FAILED : FLOW_ENDED;
    }
    for (int i = 0; i < PAUSES_BETWEEN_LOOKS; i++) {
        cpu_relax();
    }
    if (LIKELY(atomic_load(&socket->descriptor) >= 0)) {
        link_socket_await(socket, direction);
    }
    return endpoint_check_socket(endpoint, socket);
}

/* ---- Sending ---- */

/* Describes all that can go on channel 0 now. Gives the number of messages. */
static size_t gather(const struct endpoint *endpoint, const struct sender *sender,
                     struct tcp_header *headers, struct iovec *parts) {
    const struct link *end = &endpoint->far_end;
    unsigned turn = sender->turn;
    size_t count = 0;
    for (unsigned ahead = sender->payloads.count; link_holds(end, ahead + 1); ahead++) {
        const struct link_message *message = link_message_ahead(end, ahead);
        struct tcp_header *header = &headers[count];
        *header = (struct tcp_header){message->signature, message->bytes, 0};
        if (message->bytes >= sender->stripes.smallest_payload) {
            header->channel = sender->stripes.channels[turn++ % sender->stripes.count];
        }
        const bool is_apart = moves_apart(endpoint, header);
        parts[2 * count] = (struct iovec){header, sizeof *header};
        parts[2 * count + 1] =
            (struct iovec){(void *)link_payload(end, message), is_apart ? 0 : message->bytes};
        count++;
        if (is_apart && header->channel == 0) {
            break;
        }
    }
    return count;
}

static ssize_t send_from(const struct link_socket *socket, int descriptor, struct iovec *parts,
                         size_t part_count, size_t offset) {
    while (part_count > 1 && offset >= parts->iov_len) {
        offset -= parts->iov_len;
        parts++;
        part_count--;
    }
    parts->iov_base = (char *)parts->iov_base + offset;
    parts->iov_len -= offset;
    if (UNLIKELY(socket->tls)) {
        return tls_send(socket->tls, parts, part_count);
    }
    if (part_count == 2 && parts[0].iov_len + parts[1].iov_len <= OUTBOX_BYTES) {
        char outbox[OUTBOX_BYTES];
        char *end = mempcpy(outbox, parts[0].iov_base, parts[0].iov_len);
        end = mempcpy(end, parts[1].iov_base, parts[1].iov_len);
        return send(descriptor, outbox, (size_t)(end - outbox), MSG_NOSIGNAL);
    }
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = part_count};
    return sendmsg(descriptor, &message, MSG_NOSIGNAL);
}

/* Sends headers, and the payloads that go with them. */
static enum flow send_headers(struct endpoint *endpoint, struct sender *sender) {
    struct payloads *payloads = &sender->payloads;
    struct tcp_header headers[LINK_DEPTH];
    struct iovec parts[2 * LINK_DEPTH];
    const size_t count =
        payloads_block_headers(payloads) ? 0 : gather(endpoint, sender, headers, parts);
    if (count == 0) {
        return FLOW_WAITS;
    }
    struct link_socket *socket = payloads_socket(endpoint, payloads, OUTGOING, 0);
    if (!socket) {
        return FLOW_FAILED;
    }
    const int descriptor = atomic_load(&socket->descriptor);
    if (UNLIKELY(descriptor < 0)) {
        link_socket_request(socket);
        return FLOW_WAITS;
    }
    const ssize_t sent = send_from(socket, descriptor, parts, 2 * count, sender->sent);
    if (sent <= 0) {
        return link_socket_has_ended(socket, sent) ? FLOW_ENDED : FLOW_WAITS;
    }
    sender->sent += (size_t)sent;
    for (const struct tcp_header *header = headers; header < headers + count; header++) {
        const size_t with_header = moves_apart(endpoint, header) ? 0 : header->bytes;
        if (sender->sent < sizeof *header + with_header) {
            break; /* the socket is full */
        }
        sender->sent -= sizeof *header + with_header;
        sender->turn += header->bytes >= sender->stripes.smallest_payload;
        const struct link *end = &endpoint->far_end;
        char *address = (char *)link_payload(end, link_message_ahead(end, payloads->count));
        payloads_add(payloads, header, address, with_header);
    }
    return FLOW_MOVED;
}

static enum flow push(struct endpoint *endpoint) {
    struct sender *sender = &((struct tcp_endpoint *)endpoint->state)->sender;
    if (!link_peek(&endpoint->far_end)) {
        return FLOW_WAITS;
    }
    const enum flow headers = send_headers(endpoint, sender);
    if (headers == FLOW_FAILED) {
        return headers;
    }
    const enum flow payloads = payloads_advance(endpoint, &sender->payloads, OUTGOING);
    if (payloads == FLOW_FAILED) {
        return payloads;
    }
    if (headers != FLOW_MOVED && payloads != FLOW_MOVED) {
        return explain(endpoint, &sender->payloads, headers == FLOW_ENDED, OUTGOING);
    }
    for (const struct payload *payload; (payload = payloads_take(&sender->payloads));) {
        note_finished(endpoint, OUTGOING, endpoint->far_end.taken, payload);
        link_take(&endpoint->far_end);
    }
    if (UNLIKELY(atomic_load_explicit(&endpoint->network->are_idle, memory_order_relaxed))) {
        sockets_end_idleness(endpoint->network);
    }
    return FLOW_MOVED;
}

/* ---- Receiving ---- */

static size_t take_from_inbox(struct receiver *receiver, void *to, size_t most) {
    const size_t bytes = min_size(most, receiver->inbox_end - receiver->inbox_start);
    memcpy(to, receiver->inbox + receiver->inbox_start, bytes);
    receiver->inbox_start += bytes;
    return bytes;
}

/* Takes a header from the inbox, and finds the place for its payload. */
static rondo_status take_header(const struct endpoint *endpoint, struct receiver *receiver) {
    const struct link *end = &endpoint->far_end;
    struct tcp_header *header = &receiver->header;
    take_from_inbox(receiver, header, sizeof *header);
    if (header->bytes > end->slot_bytes) {
        return fail(RONDO_ERROR_PEER, "rank %d sent a message of %u bytes, too long",
                    endpoint->peer, header->bytes);
    }
    if (header->channel >= MOST_CHANNELS) {
        return fail(RONDO_ERROR_PEER, "rank %d sent a message on channel %u, which no link has",
                    endpoint->peer, header->channel);
    }
    const unsigned place = (end->sent + receiver->payloads.count) % LINK_DEPTH;
    const struct posted_receive *posted = &endpoint->posted_receives[place];
    const bool was_posted = posted->address && posted->bytes == header->bytes &&
                            signature_equal(&posted->signature, &header->signature);
    receiver->payload = was_posted ? posted->address : link_slot(end, end->send_slots[place]);
    if (endpoint->buffers) {
        receiver->payload = link_buffers_slot(endpoint->buffers, place);
    }
    receiver->received = 0;
    receiver->has_header = true;
    return RONDO_OK;
}

/* Adds the next message's payload, if the inbox has all that moves with its header. */
static enum flow unpack_inbox(struct endpoint *endpoint, struct receiver *receiver) {
    const struct tcp_header *header = &receiver->header;
    if (!receiver->has_header) {
        if (receiver->inbox_end - receiver->inbox_start < sizeof *header) {
            return FLOW_WAITS;
        }
        const rondo_status status = take_header(endpoint, receiver);
        if (status != RONDO_OK) {
            endpoint->status = status;
            return FLOW_FAILED;
        }
    }
    if (header->channel == 0) {
        receiver->received += take_from_inbox(receiver, receiver->payload + receiver->received,
                                              header->bytes - receiver->received);
    }
    if (receiver->received < header->bytes && !moves_apart(endpoint, header)) {
        return FLOW_WAITS;
    }
    payloads_add(&receiver->payloads, header, receiver->payload, receiver->received);
    receiver->has_header = false;
    return FLOW_MOVED;
}

/* Reads channel 0 into the inbox, or into the place of a payload whose header has come. */
static enum flow receive(struct endpoint *endpoint, struct receiver *receiver) {
    struct link_socket *socket = payloads_socket(endpoint, &receiver->payloads, INCOMING, 0);
    if (!socket) {
        return FLOW_FAILED;
    }
    if (UNLIKELY(atomic_load(&socket->descriptor) < 0)) {
        return FLOW_WAITS;
    }
    const size_t kept = receiver->inbox_end - receiver->inbox_start;
    if (kept > 0) {
        memmove(receiver->inbox, receiver->inbox + receiver->inbox_start, kept);
    }
    receiver->inbox_start = 0;
    receiver->inbox_end = kept;

    const size_t missing = receiver->has_header ? receiver->header.bytes - receiver->received : 0;
    const size_t read_ahead = receiver->has_header ? sizeof receiver->header : INBOX_BYTES;
    struct iovec parts[2] = {{missing > 0 ? receiver->payload + receiver->received : NULL, missing},
                             {receiver->inbox + kept, read_ahead - kept}};
    const ssize_t received = link_socket_read(socket, parts);
    if (received <= 0) {
        return link_socket_has_ended(socket, received) ? FLOW_ENDED : FLOW_WAITS;
    }
    const size_t into_slot = min_size((size_t)received, missing);
    receiver->received += into_slot;
    receiver->inbox_end += (size_t)received - into_slot;
    return FLOW_MOVED;
}

/*
 * Alone, a thread receives one message at a time, which is then combined while it is in the cache.
 * Only helpers gain from the headers behind it.
 */
static bool wants_header(struct endpoint *endpoint, struct payloads *payloads) {
    if (payloads->count > 0 && (!endpoint_has_helpers(endpoint) ||
                                payloads_at(payloads, payloads->count - 1)->header.channel == 0)) {
        return false;
    }
    return link_has_room_for(&endpoint->far_end, payloads->count + 1);
}

static enum flow receive_headers(struct endpoint *endpoint, struct receiver *receiver) {
    enum flow flow = FLOW_WAITS;
    while (wants_header(endpoint, &receiver->payloads)) {
        enum flow step = unpack_inbox(endpoint, receiver);
        if (step == FLOW_WAITS) {
            step = receive(endpoint, receiver);
        }
        if (step != FLOW_MOVED) {
            return flow == FLOW_MOVED && step != FLOW_FAILED ? flow : step;
        }
        flow = FLOW_MOVED;
    }
    return flow;
}

static void deliver(struct endpoint *endpoint, const struct payload *payload) {
    struct link *end = &endpoint->far_end;
    note_finished(endpoint, INCOMING, end->sent, payload);
    endpoint->posted_receives[end->sent % LINK_DEPTH].address = NULL;
    link_next_message(end)->address = payload->address;
    link_next_message(end)->bytes = payload->header.bytes;
    link_send(end, payload->address == link_next_slot(end) ? PROTOCOL_SLOT : PROTOCOL_ADDRESS,
              &payload->header.signature);
}

/* It passes on one message at most, so that the answer to each leaves before the next is combined.
 */
static enum flow pull(struct endpoint *endpoint) {
    struct receiver *receiver = &((struct tcp_endpoint *)endpoint->state)->receiver;
    if (!link_has_room(&endpoint->far_end)) {
        return FLOW_WAITS;
    }
    const enum flow headers = receive_headers(endpoint, receiver);
    if (headers == FLOW_FAILED) {
        return headers;
    }
    const enum flow payloads = payloads_advance(endpoint, &receiver->payloads, INCOMING);
    if (payloads == FLOW_FAILED) {
        return payloads;
    }
    const struct payload *payload = payloads_take(&receiver->payloads);
    if (payload) {
        deliver(endpoint, payload);
    }
    if (payload || headers == FLOW_MOVED || payloads == FLOW_MOVED) {
        return FLOW_MOVED;
    }
    return explain(endpoint, &receiver->payloads, headers == FLOW_ENDED, INCOMING);
}

/* ---- All of a rank's links ---- */

static rondo_status connect_link(void *transport, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    struct network *network = transport;
    struct tcp_endpoint *state = calloc(1, sizeof *state);
    if (!state) {
        return fail_no_memory("a link");
    }
    state->sender.stripes = stripes_choose(network->wishes, network->peers->rank, peer);
    const rondo_status status = endpoint_open(network, peer, use, slot_bytes, state, link);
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
    const bool is_in_tls =
        socket->tls && tls_has_unsent_bytes(socket->tls) && state.backlog != BACKLOG_HELD;
    if (state.backlog == BACKLOG_MOVING || is_in_tls || state.has_ended ||
        atomic_load(&socket->is_broken)) {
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

/* The helpers come first: what they have sent by then is in the sockets' counts. */
static void survey(void *state, struct link_states *states) {
    const struct network *network = state;
    loop_lock();
    const struct endpoint *each;
    TAILQ_FOREACH(each, &network->endpoints, in_all) {
        const struct tcp_endpoint *own = each->state;
        if (payloads_are_handed_over(&own->sender.payloads) ||
            payloads_are_handed_over(&own->receiver.payloads)) {
            rank_set_add(&states->busy, each->peer);
        }
    }
    const struct link_socket *socket;
    TAILQ_FOREACH(socket, &network->sockets, in_all) {
        survey_socket(socket, states);
    }
    loop_unlock();
}

/* A helper may need the network thread's lock. Endpoints are added only by this thread. */
static void recall(void *state) {
    const struct network *network = state;
    if (network->most_helpers == 0) {
        return;
    }
    const struct endpoint *each;
    TAILQ_FOREACH(each, &network->endpoints, in_all) {
        struct tcp_endpoint *own = each->state;
        payloads_recall(&own->sender.payloads);
        payloads_recall(&own->receiver.payloads);
    }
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
    recall(network);
    if (network_has_left(network)) {
        flush(network);
    }
    uint64_t sent = 0;
    uint64_t received = 0;
    const struct endpoint *each;
    TAILQ_FOREACH(each, &network->endpoints, in_all) {
        struct tcp_endpoint *own = each->state;
        sent += own->sender.payloads.helped_bytes;
        received += own->receiver.payloads.helped_bytes;
        free(own);
    }
    if (network->most_helpers > 0) {
        log_info("helper threads sent %" PRIu64 " bytes for rank %d, and received %" PRIu64, sent,
                 network->peers->rank, received);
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
                                             .recall = recall,
                                             .survey = survey,
                                             .hang_up = hang_up};
    *network = calloc(1, sizeof **network);
    if (!*network) {
        return fail_no_memory("links");
    }
    (*network)->transport = (struct transport){&ops, *network, "TCP"};
    return RONDO_OK;
}

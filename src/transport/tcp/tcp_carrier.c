#include "transport/tcp/tcp_carrier.h"

#include "socket/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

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
    struct line *lines[MOST_CHANNELS];
    size_t sent; /* of the front message, with its header */
};

struct receiver {
    struct line *lines[MOST_CHANNELS];
    bool has_header;
    struct tcp_header header;
    char *payload;   /* where it goes */
    size_t received; /* of its payload */
    size_t inbox_start;
    size_t inbox_end;
    char inbox[INBOX_BYTES];
};

struct tcp_route {
    struct sender sender;
    struct receiver receiver;
};

static rondo_status open_route(struct route *route) {
    route->carried = calloc(1, sizeof(struct tcp_route));
    return route->carried ? RONDO_OK : fail_no_memory("a link");
}

static void close_route(struct route *route) {
    free(route->carried);
}

static bool ends_stripe(const struct route *route, size_t bytes) {
    return route->channel_count > 1 && bytes >= SMALLEST_STRIPE;
}

static struct line *line_of(struct route *route, struct line **lines, enum direction direction) {
    const int channel = route->channels[direction];
    if (UNLIKELY(!lines[channel])) {
        lines[channel] = route_line(route, direction, channel);
    }
    return lines[channel];
}

static void take_next_channel(struct route *route, enum direction direction) {
    route->channels[direction] = (route->channels[direction] + 1) % route->channel_count;
}

/* The socket gives an error only once. */
static void keep_error(struct line *line, ssize_t result) {
    if (UNLIKELY(result < 0 && !tcp_would_block())) {
        line_note_error(line, errno);
    }
}

/* After a call that moved nothing. */
static enum flow explain(struct route *route, struct line *line, ssize_t result,
                         enum direction direction) {
    if (UNLIKELY(result == 0 || !tcp_would_block())) {
        return route_check_line(route, line) == FLOW_FAILED ? FLOW_FAILED : FLOW_ENDED;
    }
    for (int i = 0; i < PAUSES_BETWEEN_LOOKS; i++) {
        cpu_relax();
    }
    line_await(line, direction == INCOMING, direction == OUTGOING);
    return route_check_line(route, line);
}

/* Describes all that can go on the current channel. Gives the number of messages. */
static size_t gather(const struct route *route, struct tcp_header *headers, struct iovec *parts) {
    const struct link *end = &route->far_end;
    size_t count = 0;
    while (link_holds(end, count + 1) &&
           (count == 0 || !ends_stripe(route, headers[count - 1].bytes))) {
        const struct link_message *message = link_message_ahead(end, (unsigned)count);
        headers[count] = (struct tcp_header){message->signature, message->bytes, 0};
        parts[2 * count] = (struct iovec){&headers[count], sizeof *headers};
        parts[2 * count + 1] = (struct iovec){(void *)link_payload(end, message), message->bytes};
        count++;
    }
    return count;
}

static ssize_t send_from(int socket, struct iovec *parts, size_t part_count, size_t offset) {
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
        return send(socket, outbox, (size_t)(end - outbox), MSG_NOSIGNAL);
    }
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = part_count};
    return sendmsg(socket, &message, MSG_NOSIGNAL);
}

static enum flow push(struct route *route) {
    struct sender *sender = &((struct tcp_route *)route->carried)->sender;
    enum flow flow = FLOW_WAITS;
    struct tcp_header headers[LINK_DEPTH];
    struct iovec parts[2 * LINK_DEPTH];
    for (size_t count; (count = gather(route, headers, parts)) > 0;) {
        struct line *line = line_of(route, sender->lines, OUTGOING);
        if (!line) {
            return FLOW_FAILED;
        }
        const int socket = atomic_load(&line->socket);
        if (UNLIKELY(socket < 0)) {
            line_request(line);
            return flow == FLOW_MOVED ? flow : route_check_line(route, line);
        }
        const ssize_t sent = send_from(socket, parts, 2 * count, sender->sent);
        if (sent <= 0) {
            keep_error(line, sent);
            return flow == FLOW_MOVED ? flow : explain(route, line, sent, OUTGOING);
        }
        flow = FLOW_MOVED;
        sender->sent += (size_t)sent;
        for (size_t i = 0; i < count; i++) {
            if (sender->sent < sizeof *headers + headers[i].bytes) {
                return flow; /* the socket is full */
            }
            sender->sent -= sizeof *headers + headers[i].bytes;
            route->channels_used[OUTGOING][route->far_end.taken % LINK_DEPTH] =
                (uint8_t)route->channels[OUTGOING];
            link_take(&route->far_end);
        }
        if (ends_stripe(route, headers[count - 1].bytes)) {
            take_next_channel(route, OUTGOING);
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
static enum flow deliver(struct route *route, struct receiver *receiver) {
    struct link *end = &route->far_end;
    if (!receiver->has_header) {
        if (receiver->inbox_end - receiver->inbox_start < sizeof receiver->header) {
            return FLOW_WAITS;
        }
        take_from_inbox(receiver, &receiver->header, sizeof receiver->header);
        if (receiver->header.bytes > end->slot_bytes) {
            route->status = fail(RONDO_ERROR_PEER, "rank %d sent a message of %u bytes, too long",
                                 route->peer, receiver->header.bytes);
            return FLOW_FAILED;
        }
        receiver->has_header = true;
        receiver->received = 0;
        const struct landing *landing = &route->landing;
        const bool lands = landing->address && landing->bytes == receiver->header.bytes &&
                           signature_equal(&landing->signature, &receiver->header.signature);
        receiver->payload = lands ? landing->address : link_next_slot(end);
    }
    const size_t bytes = receiver->header.bytes;
    receiver->received += take_from_inbox(receiver, receiver->payload + receiver->received,
                                          bytes - receiver->received);
    if (receiver->received < bytes) {
        return FLOW_WAITS;
    }
    route->channels_used[INCOMING][end->sent % LINK_DEPTH] = (uint8_t)route->channels[INCOMING];
    link_next_message(end)->address = receiver->payload;
    link_send(end, receiver->payload == link_next_slot(end) ? CARRIED_IN_SLOT : CARRIED_BY_ADDRESS,
              &receiver->header.signature);
    route->landing.address = NULL;
    receiver->has_header = false;
    if (ends_stripe(route, bytes)) {
        take_next_channel(route, INCOMING);
    }
    return FLOW_MOVED;
}

/* The inbox must never hold bytes of one channel when it is another's turn. */
static size_t read_ahead(const struct route *route, const struct receiver *receiver) {
    if (!receiver->has_header) {
        return route->channel_count > 1 ? sizeof receiver->header : INBOX_BYTES;
    }
    return ends_stripe(route, receiver->header.bytes) ? 0 : sizeof receiver->header;
}

static ssize_t receive_into(struct line *line, int socket, struct iovec parts[2]) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t received;
    if (UNLIKELY(!spill_begin_read(&line->spill))) {
        received = spill_read(&line->spill, socket, &message);
    } else if (parts[0].iov_len > 0) {
        received = recvmsg(socket, &message, 0);
    } else {
        received = recv(socket, parts[1].iov_base, parts[1].iov_len, 0);
    }
    spill_end_read(&line->spill);
    return received;
}

static enum flow receive(struct route *route, struct receiver *receiver) {
    struct line *line = line_of(route, receiver->lines, INCOMING);
    if (!line) {
        return FLOW_FAILED;
    }
    const int socket = atomic_load(&line->socket);
    if (UNLIKELY(socket < 0)) {
        return route_check_line(route, line);
    }
    const size_t kept = receiver->inbox_end - receiver->inbox_start;
    memmove(receiver->inbox, receiver->inbox + receiver->inbox_start, kept);
    receiver->inbox_start = 0;
    receiver->inbox_end = kept;

    const size_t missing = receiver->has_header ? receiver->header.bytes - receiver->received : 0;
    struct iovec parts[2] = {{missing > 0 ? receiver->payload + receiver->received : NULL, missing},
                             {receiver->inbox + kept, read_ahead(route, receiver) - kept}};
    const ssize_t received = receive_into(line, socket, parts);
    if (received <= 0) {
        keep_error(line, received);
        return explain(route, line, received, INCOMING);
    }
    const size_t into_slot = min_size((size_t)received, missing);
    receiver->received += into_slot;
    receiver->inbox_end += (size_t)received - into_slot;
    return FLOW_MOVED;
}

/* It stops at one message, which is then combined while it is in the cache. */
static enum flow pull(struct route *route) {
    struct receiver *receiver = &((struct tcp_route *)route->carried)->receiver;
    enum flow flow = FLOW_WAITS;
    while (link_has_room(&route->far_end)) {
        const enum flow delivery = deliver(route, receiver);
        if (delivery != FLOW_WAITS) {
            return delivery;
        }
        const enum flow reception = receive(route, receiver);
        if (reception != FLOW_MOVED) {
            return flow == FLOW_MOVED && reception != FLOW_FAILED ? flow : reception;
        }
        flow = FLOW_MOVED;
    }
    return flow;
}

const struct carrier tcp_carrier = {.name = "TCP",
                                    .sends_by_address = true,
                                    .open = open_route,
                                    .push = push,
                                    .pull = pull,
                                    .close = close_route};

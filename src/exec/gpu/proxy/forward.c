/* The proxy's end of the protocol in kernels/protocol.h. */
#include "exec/gpu/proxy/forward.h"

#include "exec/message_trace.h"

#include <string.h>

/* The flags are shared with kernels, so their words cannot be declared atomic. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

#define FLAG_MASK ((UINT64_C(1) << GPU_FLAG_BITS) - 1)

enum {
    /* A pull costs a system call, so a link that no kernel waits for gets this many after a move.
     */
    EAGER_PULLS = 16
};

/* ---- Headers ---- */

struct header {
    uint64_t words[2];
};

static uint64_t flag_of(uint32_t message) {
    return (message + 1) & FLAG_MASK;
}

/* The link counts the messages, so the channel travels in the place of the first flag. */
static struct signature pack(struct header header, uint32_t channel) {
    return (struct signature){.count = (header.words[0] & ~FLAG_MASK) | channel,
                              .call = (uint32_t)header.words[1],
                              .shape = (uint32_t)(header.words[1] >> 32)};
}

static struct header unpack(const struct signature *packed) {
    const uint64_t second = (uint64_t)packed->shape << 32 | packed->call;
    return (struct header){{packed->count & ~FLAG_MASK, second & ~FLAG_MASK}};
}

/* Kernels put a message before room, in gates and in what they want. */
static int place_of(enum direction direction) {
    return direction == OUTGOING;
}

static struct signature read_call(const struct gpu_proxy_channel *flags, enum direction direction) {
    const struct signature *call = &flags->calls[place_of(direction)];
    return (struct signature){LOAD(call->count), LOAD(call->call), LOAD(call->shape)};
}

/* Only the first channel numbers the calls, and a header has room for the low bits alone. */
static void note_message(struct proxy_link *link, enum direction direction, uint32_t channel,
                         struct header header) {
    struct forwarded_direction *own = &link->directions[direction];
    if (channel == 0) {
        const uint32_t near = read_call(proxy_link_channel(link, 0), direction).call;
        const uint32_t ahead = ((uint32_t)(header.words[1] >> GPU_FLAG_BITS) - near)
                               << (32 - GPU_CALL_BITS);
        own->call = near + (uint32_t)((int32_t)ahead >> (32 - GPU_CALL_BITS));
    }
    own->messages[own->begun++ % LINK_DEPTH] = (struct forwarded_message){channel, own->call};
}

/* ---- What kernels wait for ---- */

static uint32_t wanted_by(const struct proxy_link *link, uint32_t channel,
                          enum direction direction) {
    return LOAD(proxy_link_channel(link, channel)->theirs.wanted[place_of(direction)]);
}

static bool channel_waits(const struct proxy_link *link, uint32_t channel,
                          enum direction direction) {
    const struct forwarded_channel *own = &link->channels[channel];
    const uint32_t given = direction == OUTGOING ? own->credited : own->delivered;
    return call_is_before(given, wanted_by(link, channel, direction));
}

/* The channel count if none waits. */
static uint32_t first_waiting_channel(const struct proxy_link *link, enum direction direction) {
    uint32_t channel = 0;
    while (channel < link->channel_count && !channel_waits(link, channel, direction)) {
        channel++;
    }
    return channel;
}

/* Where streams wait there is one channel. */
static void open_gate_if_served(const struct proxy_link *link, enum direction direction) {
    uint8_t *closed = &proxy_link_flags(link)->closed[place_of(direction)];
    if (LOAD(*closed) && !channel_waits(link, 0, direction)) {
        STORE(*closed, false);
    }
}

/* ---- Traces ---- */

static bool is_traced(const struct proxy_link *link) {
    return UNLIKELY(trace_is_on()) && link->end->endpoint;
}

/* A message's turn comes when its kernel asks for it, or for room for it. */
static void trace_requests(struct proxy_link *link) {
    for (uint32_t channel = 0; channel < link->channel_count; channel++) {
        struct forwarded_channel *own = &link->channels[channel];
        for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
            const uint32_t wanted = wanted_by(link, channel, direction);
            if (wanted != own->asked[direction]) {
                own->asked[direction] = wanted;
                own->asked_at[direction] = trace_now();
            }
        }
    }
}

static void trace_filled(struct proxy_link *link, enum direction direction, uint32_t channel,
                         uint32_t bytes) {
    struct endpoint *endpoint = link->end->endpoint;
    const struct forwarded_channel *own = &link->channels[channel];
    const uint32_t step = link->directions[direction].begun;
    const uint32_t wanted = direction == OUTGOING ? own->sent + 1 - GPU_SLOTS : own->delivered + 1;
    const bool was_asked_for = own->asked[direction] == wanted && own->asked_at[direction] != 0;
    const int64_t had_slot_at = direction == OUTGOING
                                    ? own->credited_at[own->sent % GPU_SLOTS]
                                    : message_times_of(endpoint, INCOMING, step)->end;
    struct message_times *times =
        message_trace_filled(endpoint, direction, step,
                             was_asked_for ? own->asked_at[direction] : INT64_MAX, had_slot_at);
    if (direction == INCOMING && link->buffers.are_on_device) {
        times->flushed_at = trace_now();
    }
    times->bytes = bytes;
}

/* Returns the channel of the direction's oldest message, which is now over. */
static uint32_t end_message(struct proxy_link *link, enum direction direction,
                            const struct traced_comm *traced) {
    struct forwarded_direction *own = &link->directions[direction];
    const uint32_t step = own->ended++;
    const struct forwarded_message *message = &own->messages[step % LINK_DEPTH];
    if (is_traced(link) && message_is_under_way(link->end->endpoint, direction, step)) {
        message_trace_end(link->end->endpoint, direction, step, traced->index, message->call);
    }
    return message->channel;
}

/* ---- Sending ---- */

static void return_credits(struct proxy_link *link, const struct traced_comm *traced) {
    struct forwarded_direction *outgoing = &link->directions[OUTGOING];
    link_collect_slots(link->end);
    const uint32_t pushed = link->end->endpoint ? link->end->acknowledged : outgoing->begun;
    while (outgoing->ended != pushed) {
        const uint32_t channel = end_message(link, OUTGOING, traced);
        struct forwarded_channel *own = &link->channels[channel];
        own->credited_at[own->credited % GPU_SLOTS] = trace_time();
        STORE(proxy_link_channel(link, channel)->own.credit, ++own->credited);
    }
}

/* Shared memory gets a copy, a slot at a time. Returns whether the whole message is on the link. */
static bool put_on_link(struct proxy_link *link, const char *data, uint32_t bytes,
                        const struct signature *packed) {
    struct link *end = link->end;
    struct link_message *message = link_next_message(end);
    if (end->endpoint) {
        end->endpoint->messages_sent++;
        end->endpoint->bytes_sent += bytes;
        message->address = data;
        message->bytes = bytes;
        link_send(end, PROTOCOL_ADDRESS, packed);
        return true;
    }
    size_t *copied = &link->directions[OUTGOING].copied;
    const size_t left = bytes - *copied;
    const size_t part = min_size(left, end->slot_bytes);
    memcpy(link_next_slot(end), data + *copied, part);
    message->bytes = (uint32_t)left;
    link_send(end, PROTOCOL_SLOT, packed);
    *copied = part == left ? 0 : *copied + part;
    return part == left;
}

/* Returns whether it has put anything on the link. */
static bool send_next(struct proxy_link *link) {
    const uint32_t channel = link->next_channel;
    struct forwarded_channel *own = &link->channels[channel];
    const struct gpu_proxy_channel *flags = proxy_link_channel(link, channel);
    const uint64_t *words = flags->theirs.headers[own->sent % GPU_HEADERS];
    const struct header header = {{LOAD(words[0]), LOAD(words[1])}};
    const struct forwarded_direction *outgoing = &link->directions[OUTGOING];
    if ((header.words[0] & FLAG_MASK) != flag_of(own->sent) ||
        (header.words[1] & FLAG_MASK) != flag_of(own->sent) ||
        outgoing->begun - outgoing->ended == LINK_DEPTH || !link_has_room(link->end)) {
        return false;
    }
    const uint32_t slot = own->sent % GPU_SLOTS;
    const uint32_t bytes = LOAD(flags->extents[slot].bytes);
    const char *data = link->buffers.outgoing + LINK_HEADROOM +
                       (channel * GPU_SLOTS + slot) * link_buffers_stride(&link->buffers);
    if (is_traced(link)) {
        trace_filled(link, OUTGOING, channel, bytes);
    }
    const struct signature packed = pack(header, channel);
    if (put_on_link(link, data, bytes, &packed)) {
        link->row_width = channel == 0 ? LOAD(flags->extents[slot].channel_count) : link->row_width;
        link->next_channel = (channel + 1) % link->row_width;
        note_message(link, OUTGOING, channel, header);
        own->sent++;
    }
    return true;
}

static enum flow send_all(struct proxy_link *link, const struct traced_comm *traced) {
    const struct forwarded_direction *outgoing = &link->directions[OUTGOING];
    const uint32_t ended = outgoing->ended;
    bool has_moved = false;
    while (send_next(link)) {
        has_moved = true;
    }
    if (outgoing->begun != outgoing->ended) {
        const enum flow flow =
            link->end->endpoint ? endpoint_push(link->end->endpoint) : FLOW_WAITS;
        if (flow == FLOW_FAILED) {
            return flow;
        }
        return_credits(link, traced);
        has_moved |= flow == FLOW_MOVED || outgoing->ended != ended;
    }
    return has_moved ? FLOW_MOVED : FLOW_WAITS;
}

/* ---- Receiving ---- */

static bool ring_has_room(const struct proxy_link *link) {
    const struct forwarded_direction *incoming = &link->directions[INCOMING];
    return incoming->begun - incoming->ended < LINK_DEPTH;
}

/* In the ring's order, though kernels may take the messages in another. */
static bool free_slots(struct proxy_link *link, const struct traced_comm *traced) {
    struct forwarded_direction *incoming = &link->directions[INCOMING];
    const uint32_t ended = incoming->ended;
    while (incoming->ended != incoming->begun) {
        const uint32_t channel = incoming->messages[incoming->ended % LINK_DEPTH].channel;
        struct forwarded_channel *own = &link->channels[channel];
        if ((uint32_t)LOAD(proxy_link_channel(link, channel)->theirs.credit) == own->freed) {
            break;
        }
        own->freed++;
        end_message(link, INCOMING, traced);
        if (link->end->endpoint) {
            link_take(link->end);
        }
    }
    return incoming->ended != ended;
}

/* Returns whether the whole message is in the ring. */
static bool copy_to_ring(struct proxy_link *link, const struct link_message *message) {
    struct forwarded_direction *incoming = &link->directions[INCOMING];
    const size_t part = min_size(message->bytes, link->end->slot_bytes);
    const bool is_last = part == message->bytes;
    memcpy(link_buffers_slot(&link->buffers, incoming->begun) + incoming->copied,
           link_payload(link->end, message), part);
    incoming->copied = is_last ? 0 : incoming->copied + part;
    link_take(link->end);
    return is_last;
}

static void post_header(struct proxy_link *link, uint32_t channel, struct header header) {
    struct forwarded_channel *own = &link->channels[channel];
    const uint64_t slot = link->directions[INCOMING].begun % LINK_DEPTH;
    const uint64_t count_mask = (UINT64_C(1) << GPU_SLOT_SHIFT) - 1;
    uint64_t *words = proxy_link_channel(link, channel)->own.headers[own->delivered % GPU_HEADERS];
    STORE(words[1], header.words[1] | flag_of(own->delivered));
    STORE(words[0],
          slot << GPU_SLOT_SHIFT | (header.words[0] & count_mask) | flag_of(own->delivered));
    note_message(link, INCOMING, channel, header);
    own->delivered++;
}

/* A message from the network stays on its link while it is in the ring, which holds its payload. */
static enum flow deliver_next(struct proxy_link *link) {
    const struct forwarded_direction *incoming = &link->directions[INCOMING];
    struct endpoint *endpoint = link->end->endpoint;
    const uint32_t ahead = endpoint ? incoming->begun - incoming->ended : 0;
    if (!ring_has_room(link) || !link_holds(link->end, ahead + 1)) {
        return FLOW_WAITS;
    }
    const struct link_message *message = link_message_ahead(link->end, ahead);
    const struct header header = unpack(&message->signature);
    const uint32_t channel = message->signature.count & FLAG_MASK;
    if (endpoint && channel >= link->channel_count) {
        endpoint->status = fail(RONDO_ERROR_PEER, "rank %d sent a message for channel %u of %u",
                                link->peer, channel, link->channel_count);
        return FLOW_FAILED;
    }
    if (is_traced(link)) {
        trace_filled(link, INCOMING, channel, message->bytes);
    }
    if (endpoint || copy_to_ring(link, message)) {
        post_header(link, channel, header);
    }
    return FLOW_MOVED;
}

/* A pull that nobody waits for must not judge a peer that has left. */
static bool should_pull(const struct proxy_links *links, struct proxy_link *link) {
    if (!link->end->endpoint || !ring_has_room(link)) {
        return false;
    }
    if (link->eager_pulls > 0) {
        link->eager_pulls--;
        if (!peer_is_gone(links->peers, link->peer)) {
            return true;
        }
    }
    return first_waiting_channel(link, INCOMING) < link->channel_count;
}

static enum flow receive_all(const struct proxy_links *links, struct proxy_link *link,
                             const struct traced_comm *traced) {
    bool has_moved = free_slots(link, traced);
    enum flow flow = should_pull(links, link) ? endpoint_pull(link->end->endpoint) : FLOW_WAITS;
    has_moved |= flow == FLOW_MOVED;
    while (flow != FLOW_FAILED && (flow = deliver_next(link)) == FLOW_MOVED) {
        has_moved = true;
    }
    return has_moved && flow != FLOW_FAILED ? FLOW_MOVED : flow;
}

/* ---- All links ---- */

static rondo_status forward_link(struct proxy_links *links, struct proxy_link *link,
                                 const struct traced_comm *traced) {
    if (UNLIKELY(!link->end)) {
        RETURN_IF_FAILED(links_connect(&links->ends, link->peer, link->use));
        link->end = &links->ends.by_peer[link->use][link->peer];
    }
    const enum flow sent = send_all(link, traced);
    const enum flow received = sent == FLOW_FAILED ? sent : receive_all(links, link, traced);
    if (received == FLOW_FAILED) {
        return link->end->endpoint->status;
    }
    if (sent == FLOW_MOVED || received == FLOW_MOVED) {
        links->moves++;
        link->eager_pulls = EAGER_PULLS;
        link->directions[OUTGOING].is_over = link->directions[INCOMING].is_over = false;
    }
    open_gate_if_served(link, OUTGOING);
    open_gate_if_served(link, INCOMING);
    if (is_traced(link)) {
        trace_requests(link);
    }
    return RONDO_OK;
}

rondo_status forward_all(struct proxy_links *links, const struct traced_comm *traced) {
    FOR_EACH_PROXY_LINK(link, links) {
        RETURN_IF_FAILED(forward_link(links, link, traced));
    }
    return RONDO_OK;
}

/* While the ring is full, what a kernel lacks may have come. */
void forward_note_ends(struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        for (enum direction direction = 0; link->end && direction < DIRECTIONS; direction++) {
            struct endpoint *endpoint = link->end->endpoint;
            link->directions[direction].is_over =
                peer_is_gone(links->peers, link->peer) &&
                first_waiting_channel(link, direction) < link->channel_count &&
                (direction == OUTGOING || ring_has_room(link)) &&
                (!endpoint || endpoint_is_finished(endpoint, direction));
        }
    }
}

bool forward_find_wait(const struct proxy_link *link, enum direction direction,
                       struct forward_wait *wait) {
    const uint32_t channel = first_waiting_channel(link, direction);
    if (channel == link->channel_count) {
        return false;
    }
    *wait =
        (struct forward_wait){.call = read_call(proxy_link_channel(link, channel), direction),
                              .is_of_first_channel = channel == 0,
                              .is_gated = LOAD(proxy_link_flags(link)->closed[place_of(direction)]),
                              .is_in_vain = link->directions[direction].is_over};
    wait->call.call = read_call(proxy_link_channel(link, 0), direction).call;
    return true;
}

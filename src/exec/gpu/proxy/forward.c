/* The proxy's end of the protocol in kernels/protocol.h. */
#include "exec/gpu/proxy/forward.h"

#include "exec/gpu/proxy/relay.h"
#include "exec/message_trace.h"
#include "exec/shared_words.h"

#include <string.h>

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

/* It gives the words without their flags, and the low bits of the message's number. */
static struct header unpack(const struct signature *packed, uint16_t *number) {
    const uint64_t count_mask = (UINT64_C(1) << GPU_BUNDLE_SHIFT) - 1;
    const uint64_t second = (uint64_t)packed->shape << 32 | packed->call;
    *number = (uint16_t)(second - 1);
    return (struct header){{packed->count & count_mask & ~FLAG_MASK, second & ~FLAG_MASK}};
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
static inline uint32_t find_call(const struct proxy_link *link, enum direction direction,
                                 uint32_t channel, struct header header) {
    if (channel != 0) {
        return link->directions[direction].call;
    }
    const uint32_t near = read_call(proxy_link_channel(link, 0), direction).call;
    const uint32_t ahead = ((uint32_t)(header.words[1] >> GPU_FLAG_BITS) - near)
                           << (32 - GPU_CALL_BITS);
    return near + (uint32_t)((int32_t)ahead >> (32 - GPU_CALL_BITS));
}

static void note_message(struct proxy_link *link, enum direction direction, uint32_t channel,
                         uint32_t number, struct header header) {
    struct forwarded_direction *own = &link->directions[direction];
    own->call = find_call(link, direction, channel, header);
    own->messages[own->begun++ % LINK_DEPTH] =
        (struct forwarded_message){channel, number, own->call};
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
    times->bytes = bytes;
}

/* Returns the channel of the direction's oldest message, which is now over. */
static uint32_t end_message(struct proxy_link *link, enum direction direction,
                            const struct traced_comm *traced) {
    struct forwarded_direction *own = &link->directions[direction];
    const uint32_t step = own->ended++;
    const struct forwarded_message *message = &own->messages[step % LINK_DEPTH];
    if (is_traced(link) && message_is_under_way(link->end->endpoint, direction, step)) {
        message_trace_end(link->end->endpoint, direction, step,
                          &(struct message_owner){.comm = traced, .call = message->call});
    }
    return message->channel;
}

/* ---- Sending ---- */

static void return_credit(struct proxy_link *link, uint32_t channel) {
    struct forwarded_channel *own = &link->channels[channel];
    own->credited_at[own->credited % GPU_SLOTS] = trace_time();
    STORE(proxy_link_channel(link, channel)->own.credit, ++own->credited);
}

static void return_credits(struct proxy_link *link, const struct traced_comm *traced) {
    struct forwarded_direction *outgoing = &link->directions[OUTGOING];
    link_collect_slots(link->end);
    const uint32_t pushed = link->end->endpoint ? link->end->acknowledged : outgoing->begun;
    while (outgoing->ended != pushed) {
        return_credit(link, end_message(link, OUTGOING, traced));
    }
}

/* Shared memory gets a copy, a slot at a time. Returns whether the whole message is on the link. */
static bool put_on_link(struct proxy_link *link, const char *data, uint32_t bytes,
                        const struct signature *packed) {
    struct link *end = link->end;
    if (end->endpoint) {
        proxy_link_send(link, data, bytes, packed);
        return true;
    }
    size_t *copied = &link->directions[OUTGOING].copied;
    const size_t left = bytes - *copied;
    const size_t part = min_size(left, end->slot_bytes);
    memcpy(link_next_slot(end), data + *copied, part);
    link_next_message(end)->bytes = (uint32_t)left;
    link_send(end, PROTOCOL_SLOT, packed);
    *copied = part == left ? 0 : *copied + part;
    return part == left;
}

/* A marked message is the only one of its link that has no credit yet. */
static enum part_outcome follow_mark(struct proxy_links *links, struct proxy_link *link,
                                     unsigned mark) {
    if (mark == GPU_DECLINES_RELAY) {
        relay_decline(links);
        return PART_GOES_ALONE;
    }
    const enum part_outcome outcome = relay_hold(links, link, mark - GPU_HAS_PART);
    if (outcome == PART_WAS_PUSHED) {
        link->channels->sent++;
        return_credit(link, 0);
    }
    return outcome;
}

/* Returns whether it has got any further. */
static bool send_next(struct proxy_links *links, struct proxy_link *link,
                      const struct traced_comm *traced) {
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
    const unsigned mark = LOAD(flags->extents[slot].relay_mark);
    const enum part_outcome outcome =
        mark == GPU_UNMARKED ? PART_GOES_ALONE : follow_mark(links, link, mark);
    if (outcome != PART_GOES_ALONE) {
        return outcome == PART_WAS_PUSHED;
    }
    const uint32_t bytes = LOAD(flags->extents[slot].bytes);
    const char *data = link->buffers.outgoing + LINK_HEADROOM +
                       (channel * GPU_SLOTS + slot) * link_buffers_stride(&link->buffers);
    if (is_traced(link)) {
        trace_filled(link, OUTGOING, channel, bytes);
        const struct message_owner owner = {.comm = traced,
                                            .call = find_call(link, OUTGOING, channel, header)};
        message_trace_sending(link->end->endpoint, outgoing->begun, &owner);
    }
    const struct signature packed = pack(header, channel);
    if (put_on_link(link, data, bytes, &packed)) {
        link->row_width = channel == 0 ? LOAD(flags->extents[slot].channel_count) : link->row_width;
        link->next_channel = (channel + 1) % link->row_width;
        note_message(link, OUTGOING, channel, own->sent++, header);
    }
    return true;
}

static enum flow send_all(struct proxy_links *links, struct proxy_link *link,
                          const struct traced_comm *traced) {
    const struct forwarded_direction *outgoing = &link->directions[OUTGOING];
    const uint32_t ended = outgoing->ended;
    bool has_moved = false;
    while (send_next(links, link, traced)) {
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

/* In the ring's order, though kernels may take the messages in another. */
static bool free_slots(struct proxy_link *link, const struct traced_comm *traced) {
    struct forwarded_direction *incoming = &link->directions[INCOMING];
    const uint32_t ended = incoming->ended;
    while (incoming->ended != incoming->begun) {
        const struct forwarded_message *oldest = &incoming->messages[incoming->ended % LINK_DEPTH];
        if (!proxy_link_has_taken(link, oldest->channel, oldest->number)) {
            break;
        }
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

/* A message from the network stays on its link while it is in the ring, which holds its payload. */
static enum flow deliver_next(struct proxy_link *link) {
    const struct forwarded_direction *incoming = &link->directions[INCOMING];
    struct endpoint *endpoint = link->end->endpoint;
    const uint32_t ahead = endpoint ? incoming->begun - incoming->ended : 0;
    if (!proxy_link_has_free_slot(link) || !link_holds(link->end, ahead + 1)) {
        return FLOW_WAITS;
    }
    const struct link_message *message = link_message_ahead(link->end, ahead);
    uint16_t number;
    const struct header header = unpack(&message->signature, &number);
    const uint32_t channel = message->signature.count & FLAG_MASK;
    if (endpoint && channel >= link->channel_count) {
        endpoint->status = fail(RONDO_ERROR_PEER, "rank %d sent a message for channel %u of %u",
                                link->peer, channel, link->channel_count);
        return FLOW_FAILED;
    }
    if (!proxy_link_expects(link, channel, number)) {
        return FLOW_WAITS; /* for a part of a bundle that comes before it */
    }
    if (is_traced(link)) {
        trace_filled(link, INCOMING, channel, message->bytes);
    }
    if (endpoint || copy_to_ring(link, message)) {
        const uint64_t slot = incoming->begun % LINK_DEPTH;
        const uint32_t delivered = proxy_link_deliver(
            link, channel, slot << GPU_SLOT_SHIFT | header.words[0], header.words[1]);
        note_message(link, INCOMING, channel, delivered, header);
    }
    return FLOW_MOVED;
}

/* A pull that nobody waits for must not judge a peer that has left. */
static bool should_pull(const struct proxy_links *links, struct proxy_link *link) {
    if (!link->end->endpoint || !proxy_link_has_free_slot(link)) {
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

static enum flow forward_slots(struct proxy_links *links, struct proxy_link *link,
                               const struct traced_comm *traced) {
    const enum flow sent = send_all(links, link, traced);
    const enum flow received = sent == FLOW_FAILED ? sent : receive_all(links, link, traced);
    open_gate_if_served(link, OUTGOING);
    open_gate_if_served(link, INCOMING);
    if (link->bundles[INCOMING] && channel_waits(link, 0, INCOMING)) {
        link->bundles[INCOMING]->is_wanted = true;
    }
    if (is_traced(link)) {
        trace_requests(link);
    }
    return received == FLOW_WAITS ? sent : received;
}

/* What moves on one link can be what a kernel waits for on another. */
static void forget_ends(struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        link->directions[OUTGOING].is_over = link->directions[INCOMING].is_over = false;
    }
}

static rondo_status forward_link(struct proxy_links *links, struct proxy_link *link,
                                 const struct traced_comm *traced) {
    if (UNLIKELY(!link->end)) {
        if (!atomic_load(&link->is_in_use)) {
            return RONDO_OK;
        }
        RETURN_IF_FAILED(links_connect(&links->ends, link->peer, link->use));
        link->end = &links->ends.by_peer[link->use][link->peer];
    }
    const bool is_for_bundles = link->use == LINK_FOR_BUNDLES;
    const enum flow flow =
        is_for_bundles ? relay_forward(links, link, traced) : forward_slots(links, link, traced);
    if (flow == FLOW_MOVED) {
        links->moves++;
        link->eager_pulls = EAGER_PULLS;
        link->directions[OUTGOING].is_over = link->directions[INCOMING].is_over = false;
        if (is_for_bundles) {
            forget_ends(links);
        }
    }
    return flow == FLOW_FAILED ? link->end->endpoint->status : RONDO_OK;
}

rondo_status forward_all(struct proxy_links *links, const struct traced_comm *traced) {
    FOR_EACH_PROXY_LINK(link, links) {
        RETURN_IF_FAILED(forward_link(links, link, traced));
    }
    relay_agree(links);
    return RONDO_OK;
}

void forward_free_slots(struct proxy_links *links, const struct traced_comm *traced) {
    FOR_EACH_PROXY_LINK(link, links) {
        if (link->end && link->use != LINK_FOR_BUNDLES) {
            free_slots(link, traced);
        }
    }
}

/* While the ring is full, what a kernel lacks may have come. */
static bool is_over(const struct proxy_links *links, const struct proxy_link *link,
                    enum direction direction) {
    if (!link->end || first_waiting_channel(link, direction) == link->channel_count ||
        (direction == INCOMING && !proxy_link_has_free_slot(link)) ||
        (direction == OUTGOING && link->holds_part && links->relay.stage != RELAY_AGREED)) {
        return false;
    }
    /* The news of a rank's end comes after its count of bundles. */
    const bool is_gone = peer_is_gone(links->peers, link->peer);
    struct endpoint *endpoint;
    const int holder = relay_find_holder(links, link, direction, &endpoint);
    if (holder >= 0 ? !peer_is_gone(links->peers, holder) : !is_gone) {
        return false;
    }
    endpoint = holder >= 0 ? endpoint : link->end->endpoint;
    return !endpoint || endpoint_is_finished(endpoint, direction);
}

void forward_note_ends(struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
            link->directions[direction].is_over = is_over(links, link, direction);
        }
    }
}

bool forward_find_wait(const struct proxy_links *links, const struct proxy_link *link,
                       enum direction direction, struct forward_wait *wait) {
    const uint32_t channel = first_waiting_channel(link, direction);
    if (channel == link->channel_count) {
        return false;
    }
    const int holder = relay_find_holder(links, link, direction, &(struct endpoint *){NULL});
    const bool is_in_vain = link->directions[direction].is_over;
    *wait = (struct forward_wait){
        .call = read_call(proxy_link_channel(link, channel), direction),
        .peer =
            is_in_vain && holder >= 0 && peer_is_gone(links->peers, holder) ? holder : link->peer,
        .involves_relay = holder >= 0,
        .is_of_first_channel = channel == 0,
        .is_gated = LOAD(proxy_link_flags(link)->closed[place_of(direction)]),
        .is_in_vain = is_in_vain};
    wait->call.call = read_call(proxy_link_channel(link, 0), direction).call;
    return true;
}

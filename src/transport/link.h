/*
 * A link joins two ranks with a bounded, ordered queue of messages in each direction.
 *
 * A message is one cache line: a stamp, a signature, and either a tiny payload or the index of the
 * slot that holds a larger one. The two ends share one pool of slots, and each always has
 * LINK_DEPTH of them. A receiver keeps the slot that it has just read, whose lines are in its
 * cache, for a send of its own, and hands back a cold one in its place.
 *
 * Sender:   link_has_room, fill link_next_message and its slot, link_send.
 * Receiver: link_peek, read, link_take.
 *
 * Ordering. The stamp is stored with release after the payload, and loaded with acquire before it.
 * `taken` is stored with release after the last read of a message and the choice of the slot to
 * hand back, and loaded with acquire before either is written again. Each word has one writer.
 */
#pragma once

#include "peers/signature.h"
#include "plan/plan.h"
#include "util/doorbell.h"
#include "util/util.h"

#include <stdalign.h>
#include <stdatomic.h>

enum {
    LINK_INLINE_BYTES = 40,
    LINK_LOOKAHEAD = 2, /* messages */
    /* CPUs fetch lines in pairs, so words with different writers stay this far apart. */
    LINK_SPACING = 2 * CACHE_LINE
};

/* How a message's payload travels. */
enum protocol {
    PROTOCOL_SLOT,
    PROTOCOL_INLINE,
    PROTOCOL_MULTICAST, /* in a slot that other ranks read too: see multicast.h */
    PROTOCOL_ZERO_COPY, /* it stays in the sender's buffer, which the receiver reads in place */
    PROTOCOL_ADDRESS    /* likewise, to or from an endpoint in the same process */
};

/* Names a place in a sender's memory from rondo_mem_alloc. */
struct zero_copy_key {
    uint64_t allocation; /* the sender's number for it, never used twice */
    uint64_t offset;
};

struct link_message {
    alignas(LINK_SPACING) atomic_uint stamp; /* how many messages were sent, with this one */
    uint8_t slot;
    uint8_t protocol;
    struct signature signature;
    union {
        char payload[LINK_INLINE_BYTES];
        struct zero_copy_key key;
        const char *address;
        ptrdiff_t multicast_offset; /* from the link's slots, which is the same in every process */
    };
    uint32_t bytes; /* of the payload; set only for an endpoint, since it is in a second line */
};

/* One direction, in shared memory. It starts as zeros. */
struct link_queue {
    struct link_message messages[LINK_DEPTH];
    alignas(LINK_SPACING) atomic_uint taken;
    uint8_t handed_back[LINK_DEPTH];
};

/* One end. It is private to its rank. */
struct link {
    struct link_queue *outgoing;
    struct link_queue *incoming;
    struct doorbell *peer_doorbell;
    struct endpoint *endpoint; /* NULL if the peer itself reads and writes the other end */
    char *slots;
    uint32_t slot_bytes;
    uint32_t sent;
    uint32_t acknowledged; /* of those sent, as last seen */
    uint32_t taken;
    uint8_t send_slots[LINK_DEPTH]; /* by message number */
    uint8_t warm_slots;             /* how many of the next sends have a kept slot */
    uint8_t slot_to_hand_back;
    bool keeps_no_slots; /* since it may be filling its next one */
    bool has_kept_slot;  /* of the message now at the front */
};

/* `queues` holds two, and `slots` 2 * LINK_DEPTH. The ends differ in `side`: 0 or 1. */
static inline void link_open(struct link *link, struct link_queue *queues, char *slots,
                             size_t slot_bytes, int side, struct doorbell *peer_doorbell) {
    *link = (struct link){.outgoing = &queues[side],
                          .incoming = &queues[1 - side],
                          .peer_doorbell = peer_doorbell,
                          .slot_bytes = (uint32_t)slot_bytes};
    link->slots = slots;
    for (int i = 0; i < LINK_DEPTH; i++) {
        link->send_slots[i] = (uint8_t)(side * LINK_DEPTH + i);
    }
}

static inline char *link_slot(const struct link *link, unsigned slot) {
    return link->slots + (size_t)slot * link->slot_bytes;
}

static inline void link_collect_slots(struct link *link) {
    const uint32_t taken = atomic_load_explicit(&link->outgoing->taken, memory_order_acquire);
    for (uint32_t i = link->acknowledged; i != taken; i++) {
        link->send_slots[i % LINK_DEPTH] = link->outgoing->handed_back[i % LINK_DEPTH];
    }
    link->acknowledged = taken;
}

static inline unsigned link_known_room(const struct link *link) {
    return LINK_DEPTH - (link->sent - link->acknowledged);
}

static inline bool link_has_room_for(struct link *link, unsigned count) {
    if (UNLIKELY(link_known_room(link) < count)) {
        link_collect_slots(link);
    }
    return link_known_room(link) >= count;
}

static inline bool link_has_room(struct link *link) {
    return link_has_room_for(link, 1);
}

static inline bool link_is_drained(struct link *link) {
    link_collect_slots(link);
    return link->sent == link->acknowledged;
}

static inline struct link_message *link_next_message(const struct link *link) {
    return &link->outgoing->messages[link->sent % LINK_DEPTH];
}

static inline char *link_next_slot(const struct link *link) {
    return link_slot(link, link->send_slots[link->sent % LINK_DEPTH]);
}

/* A cold slot's lines are in the peer's cache, and each must be taken from there to be written. */
static inline bool link_next_slot_is_cold(const struct link *link) {
    return link->warm_slots == 0 && !link->endpoint;
}

static inline void link_send(struct link *link, enum protocol protocol,
                             const struct signature *signature) {
    struct link_message *message = link_next_message(link);
    message->slot = link->send_slots[link->sent % LINK_DEPTH];
    message->protocol = (uint8_t)protocol;
    message->signature = *signature;
    atomic_store_explicit(&message->stamp, ++link->sent, memory_order_release);
    link->warm_slots -= link->warm_slots != 0;
    doorbell_ring(link->peer_doorbell);
    /* Miss the cache now, while the message is on its way, and not at the next send. */
    if (link_known_room(link) == 0) {
        link_collect_slots(link);
    }
}

static inline const struct link_message *link_front(const struct link *link) {
    return &link->incoming->messages[link->taken % LINK_DEPTH];
}

/* `ahead` places behind the front. Ask link_holds first. */
static inline const struct link_message *link_message_ahead(const struct link *link,
                                                            unsigned ahead) {
    return &link->incoming->messages[(link->taken + ahead) % LINK_DEPTH];
}

/*
 * Where inline messages flow one way, each end would stall on every line that the other had last.
 * These fetch the lines early. The first follows a send, and the second precedes a take.
 */
static FORCED_INLINE void link_prefetch_sends(struct link *link) {
    if (!link_has_room_for(link, LINK_LOOKAHEAD + 1)) {
        return;
    }
    if (link_known_room(link) == LINK_LOOKAHEAD + 1) {
        __builtin_prefetch(&link->outgoing->taken);
    }
    prefetch_to_write(&link->outgoing->messages[(link->sent + LINK_LOOKAHEAD) % LINK_DEPTH]);
}

static FORCED_INLINE void link_prefetch_takes(const struct link *link) {
    __builtin_prefetch(link_message_ahead(link, LINK_LOOKAHEAD));
}

/* For any protocol but PROTOCOL_ZERO_COPY. */
static inline const char *link_payload(const struct link *link,
                                       const struct link_message *message) {
    if (message->protocol == PROTOCOL_ADDRESS) {
        return message->address;
    }
    if (message->protocol == PROTOCOL_MULTICAST) {
        return link->slots + message->multicast_offset;
    }
    return message->protocol == PROTOCOL_INLINE ? message->payload : link_slot(link, message->slot);
}

/* The oldest message not yet taken, or NULL. */
static inline const struct link_message *link_peek(const struct link *link) {
    const struct link_message *message = link_front(link);
    const uint32_t stamp = atomic_load_explicit(&message->stamp, memory_order_acquire);
    return stamp == link->taken + 1 ? message : NULL;
}

/* Whether at least `count` messages, which is not 0, wait to be taken. */
static inline bool link_holds(const struct link *link, size_t count) {
    const uint32_t last = link->taken + (uint32_t)count;
    return count <= LINK_DEPTH &&
           atomic_load(&link->incoming->messages[(last - 1) % LINK_DEPTH].stamp) == last;
}

/* Keeps the front message's slot for the send `ahead` sends from now. It needs that room. */
static inline void link_keep_slot(struct link *link, unsigned ahead) {
    uint8_t *own = &link->send_slots[(link->sent + ahead) % LINK_DEPTH];
    link->slot_to_hand_back = *own;
    link->has_kept_slot = true;
    *own = link_front(link)->slot;
    link->warm_slots += link->warm_slots == ahead;
}

static inline void link_take(struct link *link) {
    const struct link_message *message = link_front(link);
    if (!link->has_kept_slot) {
        link->slot_to_hand_back = message->slot;
        if (message->protocol == PROTOCOL_SLOT && !link->keeps_no_slots &&
            link_has_room_for(link, link->warm_slots + 1U)) {
            link_keep_slot(link, link->warm_slots);
        }
    }
    link->has_kept_slot = false;
    link->incoming->handed_back[link->taken % LINK_DEPTH] = link->slot_to_hand_back;
    atomic_store_explicit(&link->incoming->taken, ++link->taken, memory_order_release);
    doorbell_ring(link->peer_doorbell);
}

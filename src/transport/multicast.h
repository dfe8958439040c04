/*
 * Data for several peers on this host is written once, in a multicast slot that all of them read,
 * and not in a slot of each link. A rank has MULTICAST_SLOTS of them, and fills them in turn.
 *
 * Ordering. A slot is written before the messages that point to it are sent, and not again until
 * every one of them is known to be taken. So the links' ordering covers it.
 */
#pragma once

#include "transport/link.h"

enum {
    /* If the readers are always the same, room on their links means that the next slot is free. */
    MULTICAST_SLOTS = LINK_DEPTH
};

struct multicast_reader {
    struct link *link;
    uint32_t message; /* how many the link had sent before the one that points to the slot */
};

struct multicast_slot {
    char *data;
    struct multicast_reader *readers;
    int reader_count;
};

struct multicast {
    struct multicast_slot slots[MULTICAST_SLOTS];
    unsigned filled;
};

/* `memory` holds MULTICAST_SLOTS slots, and `readers` MULTICAST_SLOTS * `most_readers`. */
static inline void multicast_open(struct multicast *multicast, char *memory, size_t slot_bytes,
                                  struct multicast_reader *readers, size_t most_readers) {
    multicast->filled = 0;
    for (size_t i = 0; i < MULTICAST_SLOTS; i++) {
        multicast->slots[i] =
            (struct multicast_slot){memory + i * slot_bytes, readers + i * most_readers, 0};
    }
}

static inline bool multicast_reader_is_known_done(const struct multicast_reader *reader) {
    const struct link *link = reader->link;
    return reader->message - link->acknowledged >= link->sent - link->acknowledged;
}

/* The next slot, with no readers yet; or NULL if it is still being read. It never waits. */
static inline struct multicast_slot *multicast_take(struct multicast *multicast) {
    struct multicast_slot *slot = &multicast->slots[multicast->filled % MULTICAST_SLOTS];
    for (; slot->reader_count > 0; slot->reader_count--) {
        const struct multicast_reader *reader = &slot->readers[slot->reader_count - 1];
        if (!multicast_reader_is_known_done(reader)) {
            link_collect_slots(reader->link);
            if (!multicast_reader_is_known_done(reader)) {
                return NULL;
            }
        }
    }
    multicast->filled++;
    return slot;
}

/* Points the link's next message to the slot. Send it with PROTOCOL_MULTICAST. */
static inline void multicast_add_reader(struct multicast_slot *slot, struct link *link) {
    slot->readers[slot->reader_count++] = (struct multicast_reader){link, link->sent};
    link_next_message(link)->multicast_offset = slot->data - link->slots;
}

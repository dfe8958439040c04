/*
 * Data for several peers is written once, on a tray that all of them read, and not in a slot of
 * each link. A rank has TRAY_COUNT trays beside its links' slots, and lays them in turn.
 *
 * Ordering. A tray is written before the messages that point to it are sent, and not again until
 * every one of them is known to be taken. So the links' ordering covers it.
 */
#ifndef RONDO_TRANSPORT_TRAYS_H
#define RONDO_TRANSPORT_TRAYS_H

#include "transport/link.h"

enum {
    /* If the readers are always the same, room on their links means that the next tray is free. */
    TRAY_COUNT = LINK_DEPTH
};

struct tray_reader {
    struct link *link;
    uint32_t message; /* how many the link had sent before the one that points to the tray */
};

struct tray {
    char *data;
    struct tray_reader *readers;
    int reader_count;
};

struct trays {
    struct tray all[TRAY_COUNT];
    unsigned laid;
};

/* `memory` holds TRAY_COUNT slots, and `readers` TRAY_COUNT * `most_readers`. */
static inline void trays_open(struct trays *trays, char *memory, size_t slot_bytes,
                              struct tray_reader *readers, size_t most_readers) {
    trays->laid = 0;
    for (size_t i = 0; i < TRAY_COUNT; i++) {
        trays->all[i] = (struct tray){memory + i * slot_bytes, readers + i * most_readers, 0};
    }
}

static inline bool tray_reader_is_known_done(const struct tray_reader *reader) {
    const struct link *link = reader->link;
    return reader->message - link->acknowledged >= link->sent - link->acknowledged;
}

/* The next tray, with no readers yet; or NULL if it is still being read. It never waits. */
static inline struct tray *trays_take(struct trays *trays) {
    struct tray *tray = &trays->all[trays->laid % TRAY_COUNT];
    for (; tray->reader_count > 0; tray->reader_count--) {
        const struct tray_reader *reader = &tray->readers[tray->reader_count - 1];
        if (!tray_reader_is_known_done(reader)) {
            link_collect_slots(reader->link);
            if (!tray_reader_is_known_done(reader)) {
                return NULL;
            }
        }
    }
    trays->laid++;
    return tray;
}

/* Points the link's next message to the tray. Send it as CARRIED_ON_TRAY. */
static inline void tray_add_reader(struct tray *tray, struct link *link) {
    tray->readers[tray->reader_count++] = (struct tray_reader){link, link->sent};
    link_next_message(link)->tray_offset = tray->data - link->slots;
}

#endif

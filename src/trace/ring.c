#include "trace/ring.h"

#include <string.h>

static void load_cell(const struct cell *cell, uint64_t words[CELL_WORDS]) {
    for (int i = 0; i < CELL_WORDS; i++) {
        words[i] = atomic_load_explicit(&cell->words[i], memory_order_acquire);
    }
    if (atomic_load_explicit(&cell->words[0], memory_order_acquire) != words[0]) {
        memset(words, 0, sizeof *cell);
    }
}

uint64_t ring_count_events(const struct ring *ring) {
    uint64_t count = ring->lost;
    for (size_t i = 0; i < min_size(ring->thread_count, RING_THREADS); i++) {
        count += ring->threads[i].event_count;
    }
    return count;
}

void cell_copy(struct cell *to, const struct cell *from) {
    uint64_t words[CELL_WORDS];
    load_cell(from, words);
    memcpy((void *)to, words, sizeof words);
}

void ring_copy_header(struct ring *to, const struct ring *from) {
    to->magic = from->magic;
    to->version = from->version;
    to->capacity = from->capacity;
    to->head = from->head;
    to->lost = from->lost;
    to->thread_count = from->thread_count;
    for (size_t i = 0; i < min_size(to->thread_count, RING_THREADS); i++) {
        to->threads[i].event_count = from->threads[i].event_count;
        to->threads[i].id = from->threads[i].id;
        if (to->threads[i].id != 0) {
            memcpy(to->threads[i].name, from->threads[i].name, sizeof to->threads[i].name);
        }
    }
    to->catalog = from->catalog;
}

void ring_copy(struct ring *to, const struct ring *from) {
    ring_copy_header(to, from);
    const uint64_t head = to->head;
    /* Newest first, since writers are overwriting the oldest. */
    for (uint64_t age = 0; age < min_size(head, to->capacity); age++) {
        const size_t index = (head - age) & (to->capacity - 1);
        cell_copy(&ring_cells(to)[index], &ring_cells(from)[index]);
    }
}

static bool read_cell(const struct ring *ring, size_t capacity, uint64_t position,
                      struct event *event) {
    uint64_t words[CELL_WORDS];
    load_cell(&ring_cells(ring)[position & (capacity - 1)], words);
    memcpy(event, words, sizeof words);
    return event->position == (uint32_t)position;
}

bool ring_read(const struct ring *ring, size_t capacity, uint64_t position, struct event *event,
               char text[RING_TEXT_BYTES + 1]) {
    if (!read_cell(ring, capacity, position, event) || event->type <= EVENT_TEXT ||
        event->type >= EVENT_TYPE_COUNT) {
        return false;
    }
    const size_t bytes = event_is_net(event) ? 0 : min_size(event->text_bytes, RING_TEXT_BYTES);
    for (size_t done = 0; done < bytes; done += CELL_TEXT_BYTES) {
        struct event part;
        if (!read_cell(ring, capacity, ++position, &part) || part.type != EVENT_TEXT) {
            return false;
        }
        memcpy(text + done, (const char *)&part + sizeof part - CELL_TEXT_BYTES,
               min_size(bytes - done, CELL_TEXT_BYTES));
    }
    text[bytes] = '\0';
    return true;
}

#include "trace/ring.h"

#include "util/clock.h"

#include <stdlib.h>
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

/* ---- The catalog ---- */

enum {
    NO_OWNER = -1,
    LARGEST_JOB = 1 << 24
};

static bool has_joined(const struct ring_catalog *catalog, int owner, uint64_t id) {
    for (int i = 0; i < catalog->comm_count; i++) {
        if (catalog->comms[i].owner == owner && catalog->comms[i].id == id) {
            return true;
        }
    }
    return false;
}

/* There is a choice only in a process that holds several ranks of one communicator. */
static int likeliest_owner(const struct ring_catalog *catalog, const struct ring_comm *comm) {
    int likeliest = NO_OWNER;
    int best_score = -1;
    for (int owner = 0; owner < catalog->rank_count; owner++) {
        const struct ring_rank *rank = &catalog->ranks[owner];
        const int score = 2 * (rank->device == comm->device) + (rank->number == comm->rank);
        if (score > best_score && !has_joined(catalog, owner, comm->id)) {
            best_score = score;
            likeliest = owner;
        }
    }
    return likeliest;
}

static long number_in_environment(const char *name) {
    const char *text = getenv(name);
    char *end = NULL;
    const long number = text ? strtol(text, &end, 10) : -1;
    return text && end != text && !*end && number <= LARGEST_JOB ? number : -1;
}

/* A framework may never make a communicator of all the ranks that its launcher started. */
static struct ring_rank rank_for(const struct ring_comm *comm, bool is_alone) {
    const long number = number_in_environment("RANK");
    const long size = number_in_environment("WORLD_SIZE");
    if (is_alone && size > comm->size && number >= 0 && number < size) {
        return (struct ring_rank){.number = (int)number, .size = (int)size, .device = comm->device};
    }
    return (struct ring_rank){
        .job = comm->id, .number = comm->rank, .size = comm->size, .device = comm->device};
}

/* A rank takes its number from its largest communicator. */
static int find_owner(struct ring_catalog *catalog, const struct ring_comm *comm, uint16_t parent) {
    int owner = parent == NO_COMM ? likeliest_owner(catalog, comm) : catalog->comms[parent].owner;
    if (owner == NO_OWNER && catalog->rank_count == RING_RANKS) {
        return NO_OWNER;
    }
    if (owner == NO_OWNER) {
        owner = catalog->rank_count++;
    }
    const struct ring_rank rank = rank_for(comm, catalog->rank_count == 1);
    if (rank.size > catalog->ranks[owner].size) {
        catalog->ranks[owner] = rank;
    }
    return owner;
}

/* A fresh entry, or else that of the communicator that left first. */
static uint16_t find_room(const struct ring_catalog *catalog) {
    if (catalog->comm_count < RING_COMMS) {
        return (uint16_t)catalog->comm_count;
    }
    uint16_t oldest = NO_COMM;
    for (int i = 0; i < RING_COMMS; i++) {
        const int64_t left_at = catalog->comms[i].left_at;
        if (left_at != 0 && (oldest == NO_COMM || left_at < catalog->comms[oldest].left_at)) {
            oldest = (uint16_t)i;
        }
    }
    return oldest;
}

uint16_t catalog_add(struct ring_catalog *catalog, const struct ring_comm *comm, uint16_t parent) {
    const uint16_t index = find_room(catalog);
    const int owner = index == NO_COMM ? NO_OWNER : find_owner(catalog, comm, parent);
    if (owner == NO_OWNER) {
        return NO_COMM;
    }
    catalog->comms[index] = *comm;
    catalog->comms[index].owner = owner;
    catalog->comms[index].joined_at = clock_now();
    catalog->comm_count += index == catalog->comm_count;
    return index;
}

void catalog_ensure_rank(struct ring_catalog *catalog) {
    if (catalog->rank_count == 0) {
        catalog->ranks[catalog->rank_count++] = rank_for(&(struct ring_comm){.size = 1}, true);
    }
}

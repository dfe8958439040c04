#include "trace/catalog.h"

#include "util/clock.h"

#include <stdlib.h>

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

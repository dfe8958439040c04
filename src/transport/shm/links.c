#include "transport/shm/links.h"

#include "peers/segment.h"

#include <stdlib.h>

#define LARGEST_SLOT (64 * KIB)
#define SMALLEST_SLOT (4 * KIB)
#define SLOT_BUDGET (2 * MIB) /* a rank's share of the slots for collectives */

enum {
    LINKS_PER_PAIR = 2,
    SLOTS_PER_LINK = 2 * LINK_DEPTH,
    MOST_RANKS_ON_HOST = 1024,
    /* A system call needs a larger message to pay for it, and all links take the same tiles. */
    SPANNING_FACTOR = 4
};

static size_t slot_bytes_for(int rank_count) {
    size_t bytes = LARGEST_SLOT;
    while (bytes > SMALLEST_SLOT && bytes * LINK_DEPTH * (size_t)(rank_count - 1) > SLOT_BUDGET) {
        bytes /= 2;
    }
    return bytes;
}

static size_t pairs_among(int rank_count) {
    return (size_t)rank_count * (size_t)(rank_count - 1) / 2;
}

/* The queues stand together, so that tiny messages touch few pages. */
static size_t queue_bytes(int rank_count) {
    const size_t link_count = pairs_among(rank_count) * LINKS_PER_PAIR;
    return round_up(link_count * 2 * sizeof(struct link_queue), SEGMENT_ALIGNMENT);
}

/* The ranks' trays follow all the links' slots. */
static size_t slots_before_trays(int rank_count, int position) {
    const size_t link_count = pairs_among(rank_count) * LINKS_PER_PAIR;
    return link_count * SLOTS_PER_LINK + (size_t)position * TRAY_COUNT;
}

static size_t region_bytes(int rank_count, size_t slot_bytes) {
    return queue_bytes(rank_count) + slots_before_trays(rank_count, rank_count) * slot_bytes;
}

size_t shm_links_bytes(int rank_count, bool may_span_hosts) {
    const int most = rank_count < MOST_RANKS_ON_HOST ? rank_count : MOST_RANKS_ON_HOST;
    size_t bytes = region_bytes(most, slot_bytes_for(most));
    for (int local = 1; may_span_hosts && local <= most && local < rank_count; local++) {
        bytes = max_size(bytes, region_bytes(local, SPANNING_FACTOR * slot_bytes_for(local)));
    }
    return bytes;
}

static int position_on_host(const struct placement *placement, int rank) {
    return placement ? placement->positions[rank] - placement->host_starts[placement->hosts[rank]]
                     : rank;
}

rondo_status shm_links_open(struct shm_links *links, const struct peer_table *peers,
                            const struct placement *placement, char *region) {
    const int rank = peers->rank;
    const int rank_count = peers->rank_count;
    const int largest_host = placement ? placement->largest_host : rank_count;
    if (largest_host > MOST_RANKS_ON_HOST) {
        return fail(RONDO_ERROR_ARGUMENT, "%d ranks are on one host, but at most %d may be",
                    largest_host, MOST_RANKS_ON_HOST);
    }
    struct link *ends = calloc((size_t)rank_count * LINKS_PER_PAIR, sizeof *ends);
    struct tray_reader *readers = calloc((size_t)largest_host * TRAY_COUNT, sizeof *readers);
    if (!ends || !readers) {
        free(ends);
        free(readers);
        return fail_no_memory("links");
    }
    *links = (struct shm_links){.collective = ends,
                                .transfer = ends + rank_count,
                                .tray_readers = readers,
                                .slot_bytes = slot_bytes_for(largest_host) *
                                              (placement ? SPANNING_FACTOR : 1)};

    struct link_queue *queues = (struct link_queue *)region;
    const int local_count =
        placement ? placement_host_size(placement, placement->hosts[rank]) : rank_count;
    char *slots = region + queue_bytes(local_count);
    const size_t first_tray = slots_before_trays(local_count, position_on_host(placement, rank));
    trays_open(&links->trays, slots + first_tray * links->slot_bytes, links->slot_bytes, readers,
               (size_t)largest_host);
    for (int use = 0; use < LINKS_PER_PAIR; use++) {
        for (int peer = 0; peer < rank_count; peer++) {
            if (peer == rank || !placement_shares_host(placement, rank, peer)) {
                continue;
            }
            const int side = rank > peer;
            const size_t pair = pairs_among(position_on_host(placement, side ? rank : peer)) +
                                (size_t)position_on_host(placement, side ? peer : rank);
            const size_t index = (size_t)use * pairs_among(local_count) + pair;
            link_open(&ends[use * rank_count + peer], queues + 2 * index,
                      slots + index * SLOTS_PER_LINK * links->slot_bytes, links->slot_bytes, side,
                      &peers->entries[peer].caller_doorbell);
        }
    }
    return RONDO_OK;
}

void shm_links_close(struct shm_links *links) {
    free(links->collective);
    free(links->tray_readers);
    *links = (struct shm_links){0};
}

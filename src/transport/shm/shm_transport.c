#include "transport/shm/shm.h"

#include "peers/segment.h"

#include <stdlib.h>

#define LARGEST_SLOT (64 * KIB)
#define SMALLEST_SLOT (4 * KIB)
#define SLOT_BUDGET (2 * MIB) /* a rank's share of the slots for collectives */

enum {

    SLOTS_PER_LINK = 2 * LINK_DEPTH,
    MOST_RANKS_ON_HOST = 1024,
    /* A system call needs a larger message to pay for it, and all links take the same tiles. */
    SPANNING_FACTOR = 4
};

struct shm {
    struct zero_copy zero_copy;
    const struct peer_table *peers;
    const struct placement *placement; /* NULL on one host */
    int local_count;
    struct link_queue *queues;
    char *slots;
    struct multicast_reader *readers;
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
    const size_t link_count = pairs_among(rank_count) * LINK_USES;
    return round_up(link_count * 2 * sizeof(struct link_queue), SEGMENT_ALIGNMENT);
}

/* The ranks' multicast slots follow all the links' slots. */
static size_t slots_before_multicast(int rank_count, int position) {
    const size_t link_count = pairs_among(rank_count) * LINK_USES;
    return link_count * SLOTS_PER_LINK + (size_t)position * MULTICAST_SLOTS;
}

static size_t region_bytes(int rank_count, size_t slot_bytes) {
    return queue_bytes(rank_count) + slots_before_multicast(rank_count, rank_count) * slot_bytes;
}

size_t shm_region_bytes(int rank_count, bool may_span_hosts) {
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

static rondo_status connect_link(void *state, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    const struct shm *shm = state;
    const int rank = shm->peers->rank;
    const int side = rank > peer;
    const size_t pair = pairs_among(position_on_host(shm->placement, side ? rank : peer)) +
                        (size_t)position_on_host(shm->placement, side ? peer : rank);
    const size_t index = (size_t)use * pairs_among(shm->local_count) + pair;
    link_open(link, shm->queues + 2 * index, shm->slots + index * SLOTS_PER_LINK * slot_bytes,
              slot_bytes, side, &shm->peers->entries[peer].caller_doorbell);
    return RONDO_OK;
}

static bool share(void *state, int peer, const struct shared_allocation *allocation) {
    return zero_copy_share(&((struct shm *)state)->zero_copy, peer, allocation);
}

static rondo_status map(void *state, int peer, const struct zero_copy_key *key, const char **data) {
    return zero_copy_map(&((struct shm *)state)->zero_copy, peer, key, data);
}

static void close_transport(void *state) {
    struct shm *shm = state;
    zero_copy_close(&shm->zero_copy);
    free(shm->readers);
    free(shm);
}

rondo_status shm_transport_open(struct links *links) {
    static const struct transport_ops ops = {.kind = "shm",
                                             .connect = connect_link,
                                             .close = close_transport,
                                             .share = share,
                                             .map = map};
    struct shm *shm = calloc(1, sizeof *shm);
    if (!shm) {
        return fail_no_memory("links");
    }
    shm->peers = links->peers;
    links->local = (struct transport){&ops, shm, "shared memory"};
    RETURN_IF_FAILED(zero_copy_open(&shm->zero_copy, links->peers));
    links->addresses = shm->zero_copy.addresses;
    return RONDO_OK;
}

rondo_status shm_transport_attach(struct links *links, const struct placement *placement,
                                  char *region) {
    struct shm *shm = links->local.state;
    const int rank = shm->peers->rank;
    const int largest_host = placement ? placement->largest_host : shm->peers->rank_count;
    if (largest_host > MOST_RANKS_ON_HOST) {
        return fail(RONDO_ERROR_ARGUMENT, "%d ranks are on one host, but at most %d may be",
                    largest_host, MOST_RANKS_ON_HOST);
    }
    shm->readers = calloc((size_t)largest_host * MULTICAST_SLOTS, sizeof *shm->readers);
    if (!shm->readers) {
        return fail_no_memory("links");
    }
    shm->placement = placement;
    shm->local_count =
        placement ? placement_host_size(placement, placement->hosts[rank]) : largest_host;
    shm->queues = (struct link_queue *)region;
    shm->slots = region + queue_bytes(shm->local_count);
    links->slot_bytes = slot_bytes_for(largest_host) * (placement ? SPANNING_FACTOR : 1);
    const size_t first =
        slots_before_multicast(shm->local_count, position_on_host(placement, rank));
    multicast_open(&links->multicast, shm->slots + first * links->slot_bytes, links->slot_bytes,
                   shm->readers, (size_t)largest_host);
    return RONDO_OK;
}

/* The transport between the ranks of one host. Its links lie in their segment. */
#include "peers/segment.h"
#include "transport/transport.h"
#include "util/descriptors.h"
#include "util/system.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LARGEST_SLOT (64 * KIB)
#define SMALLEST_SLOT (4 * KIB)
#define SLOT_BUDGET (2 * MIB) /* a rank's share of the slots for collectives */

enum {
    SLOTS_PER_LINK = 2 * LINK_DEPTH,
    /* A system call needs a larger message to pay for it, and all links take the same tiles. */
    SPANNING_FACTOR = 4
};

/* What has passed between this rank and one peer, by an allocation's number. */
struct mapping_table {
    uint64_t sent[HEAP_SHARED_ALLOCATIONS];
    struct shared_allocation mapped[HEAP_SHARED_ALLOCATIONS];
};

struct shm {
    const struct peer_table *peers;
    const struct placement *placement; /* NULL on one host */
    int local_count;
    struct link_queue *queues;
    char *slots;
    struct multicast_reader *readers;
    int socket;                          /* for descriptors */
    struct zero_copy_address *addresses; /* of every rank */
    struct mapping_table **tables;       /* for every rank, made on first use */
};

/* ---- Where the links lie ---- */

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

size_t links_region_bytes(int rank_count, bool may_span_hosts) {
    const int most = rank_count < MOST_RANKS_ON_HOST ? rank_count : MOST_RANKS_ON_HOST;
    size_t bytes = region_bytes(most, slot_bytes_for(most));
    for (int local = 1; may_span_hosts && local <= most && local < rank_count; local++) {
        bytes = max_size(bytes, region_bytes(local, SPANNING_FACTOR * slot_bytes_for(local)));
    }
    return bytes;
}

static rondo_status connect_link(void *state, int peer, enum link_use use, size_t slot_bytes,
                                 struct link *link) {
    const struct shm *shm = state;
    const int rank = shm->peers->rank;
    const int side = rank > peer;
    const size_t pair =
        pairs_among(placement_position_on_host(shm->placement, side ? rank : peer)) +
        (size_t)placement_position_on_host(shm->placement, side ? peer : rank);
    const size_t index = (size_t)use * pairs_among(shm->local_count) + pair;
    link_open(link, shm->queues + 2 * index, shm->slots + index * SLOTS_PER_LINK * slot_bytes,
              slot_bytes, side, &shm->peers->entries[peer].caller_doorbell);
    return RONDO_OK;
}

/*
 * ---- Zero-copy ----
 * A rank sends an allocation's descriptor to the peer's datagram socket, before the first message
 * that refers to it. The peer maps the allocation when it meets that message.
 */

static void unmap(struct shared_allocation *allocation) {
    if (allocation->number) {
        munmap(allocation->base, allocation->bytes);
        allocation->number = 0;
    }
}

static struct mapping_table *table_for(struct shm *shm, int peer) {
    if (!shm->tables[peer]) {
        shm->tables[peer] = calloc(1, sizeof(struct mapping_table));
    }
    return shm->tables[peer];
}

static bool share(void *state, int peer, const struct shared_allocation *allocation) {
    struct shm *shm = state;
    struct mapping_table *table = table_for(shm, peer);
    if (!table) {
        return false;
    }
    uint64_t *sent = &table->sent[allocation->number % HEAP_SHARED_ALLOCATIONS];
    if (*sent == allocation->number) {
        return true;
    }
    if (!descriptor_send(shm->peers, peer, &shm->addresses[peer], allocation->number,
                         allocation->bytes, allocation->file)) {
        return false;
    }
    *sent = allocation->number;
    return true;
}

/* An allocation that the new one displaces has been freed, so nothing refers to it any more. */
static rondo_status map_allocation(struct shm *shm, const struct announcement *announcement,
                                   int file) {
    struct mapping_table *table = table_for(shm, (int)announcement->owner);
    if (!table) {
        return fail_no_memory("a peer's allocations");
    }
    struct shared_allocation *mapped =
        &table->mapped[announcement->number % HEAP_SHARED_ALLOCATIONS];
    unmap(mapped);
    void *base;
    RETURN_IF_FAILED(memory_file_map(file, 0, announcement->bytes, &base));
    *mapped = (struct shared_allocation){
        .number = announcement->number, .base = base, .bytes = announcement->bytes};
    return RONDO_OK;
}

static rondo_status map(void *state, int peer, const struct zero_copy_key *key, const char **data) {
    struct shm *shm = state;
    const size_t place = key->allocation % HEAP_SHARED_ALLOCATIONS;
    while (!shm->tables[peer] || shm->tables[peer]->mapped[place].number != key->allocation) {
        struct announcement announcement;
        int file;
        if (!descriptor_receive(shm->peers, shm->socket, &shm->addresses[shm->peers->rank],
                                &announcement, &file)) {
            /* The kernel drops a descriptor for which the receiver has no room. */
            struct text lack = {0};
            descriptors_describe_lack(&lack);
            return fail(RONDO_ERROR_SYSTEM, "rank %d %s, so it cannot read the memory of rank %d",
                        shm->peers->rank, lack.string, peer);
        }
        const rondo_status status = file >= 0 ? map_allocation(shm, &announcement, file) : RONDO_OK;
        descriptor_close(&file);
        RETURN_IF_FAILED(status);
    }
    *data = shm->tables[peer]->mapped[place].base + key->offset;
    return RONDO_OK;
}

/* ---- Opening and closing ---- */

static void close_transport(void *state) {
    struct shm *shm = state;
    for (int peer = 0; shm->tables && peer < shm->peers->rank_count; peer++) {
        for (size_t i = 0; shm->tables[peer] && i < HEAP_SHARED_ALLOCATIONS; i++) {
            unmap(&shm->tables[peer]->mapped[i]);
        }
        free(shm->tables[peer]);
    }
    descriptor_close(&shm->socket);
    free(shm->addresses);
    free((void *)shm->tables);
    free(shm->readers);
    free(shm);
}

rondo_status shm_transport_open(struct links *links) {
    static const struct transport_ops ops = {.kind = "shm",
                                             .connect = connect_link,
                                             .close = close_transport,
                                             .share = share,
                                             .map = map};
    struct shm *shm = malloc(sizeof *shm);
    if (!shm) {
        return fail_no_memory("links");
    }
    const size_t rank_count = (size_t)links->peers->rank_count;
    *shm = (struct shm){.peers = links->peers,
                        .socket = -1,
                        .addresses = calloc(rank_count, sizeof *shm->addresses),
                        .tables = calloc(rank_count, sizeof(struct mapping_table *))};
    links->local = (struct transport){&ops, shm, "shared memory"};
    links->addresses = shm->addresses;
    if (!shm->addresses || !shm->tables) {
        return fail_no_memory("links");
    }
    return descriptor_socket_open(&shm->socket, &shm->addresses[shm->peers->rank]);
}

rondo_status links_attach(struct links *links, const struct placement *placement, char *region,
                          const struct transport *network) {
    links->network = network;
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
        slots_before_multicast(shm->local_count, placement_position_on_host(placement, rank));
    multicast_open(&links->multicast, shm->slots + first * links->slot_bytes, links->slot_bytes,
                   shm->readers, (size_t)largest_host);
    return RONDO_OK;
}

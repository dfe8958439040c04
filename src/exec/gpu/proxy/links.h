/*
 * A rank's links through its proxy (see kernels/protocol.h). Each gets its memory when it is first
 * used, since most plans have few peers on other hosts.
 */
#pragma once

#include "exec/gpu/layout.h"
#include "topology/locality.h"
#include "transport/gpu/memory.h"
#include "transport/gpu/shared_memory.h"
#include "transport/transport.h"

_Static_assert((int)GPU_COLLECTIVES == LINK_FOR_COLLECTIVES &&
                   (int)GPU_TRANSFERS == LINK_FOR_TRANSFERS,
               "each kind of traffic has its use of links");

/* A device communicator has no tags. */
#define LINK_FOR_BUNDLES LINK_FOR_TAGS

/* ---- One link ---- */

/* What the proxy has done with one channel's messages. The counts wrap. */
struct forwarded_channel {
    uint32_t sent;
    uint32_t credited;
    uint32_t delivered;

    /* For traces. */
    uint32_t asked[DIRECTIONS]; /* what the kernel wanted at the last look */
    int64_t asked_at[DIRECTIONS];
    int64_t credited_at[GPU_SLOTS];
};

/* A message that is on its way out, or in the ring. */
struct forwarded_message {
    uint32_t channel;
    uint32_t number; /* in that channel, if it is incoming */
    uint32_t call;
};

/* One direction of a link. The counts wrap. */
struct forwarded_direction {
    uint32_t begun;
    uint32_t ended;
    size_t copied; /* of a message in shared memory, which may take several slots there */
    bool is_over;  /* see forward_note_ends */
    uint32_t call; /* of the first channel's latest message */
    struct forwarded_message messages[LINK_DEPTH];
};

/* By part: the link to which it has been delivered, if it has, and its number there. */
struct received_bundle {
    const struct proxy_link *links[GPU_MOST_PARTS];
    uint32_t numbers[GPU_MOST_PARTS];
};

struct proxy_link {
    /* These never change. */
    struct proxy_link *next;
    int peer;
    enum link_use use;
    uint32_t channel_count; /* 0 for bundles */
    struct pinned pinned;   /* the flags, and then the buffers unless those are on the device */
    cu_address device_buffers;
    size_t device_bytes;
    struct link_buffers buffers;
    struct gpu_proxy_link for_kernels;
    /* Of transfers: the links on which this rank relays to the peer, and gets its parts; or NULL.
     */
    struct proxy_link *bundles[DIRECTIONS];
    cu_address bundle_addresses[DIRECTIONS]; /* for `for_kernels` */

    atomic_bool is_in_use; /* until then only the transport has it, for a peer's early sends */

    /* The rest is the proxy's. */
    struct link *end; /* NULL until it is connected */
    struct forwarded_direction directions[DIRECTIONS];
    uint32_t next_channel; /* to send */
    uint32_t row_width;    /* how many channels send along with the first */
    unsigned eager_pulls;  /* that are left, although no kernel may want a message yet */
    bool holds_part;       /* its next message is one */

    /* For bundles. */
    bool owes_bundle;
    bool is_wanted; /* a kernel waits for a rank whose part a bundle may have */
    struct received_bundle ring[LINK_DEPTH];

    struct forwarded_channel channels[];
};

static inline struct gpu_proxy_flags *proxy_link_flags(const struct proxy_link *link) {
    return link->pinned.memory;
}

static inline struct gpu_proxy_channel *proxy_link_channel(const struct proxy_link *link,
                                                           uint32_t channel) {
    return (struct gpu_proxy_channel *)(proxy_link_flags(link) + 1) + channel;
}

/* The functions down to the next heading are the proxy's. */

/* On a link to another host that has room. */
void proxy_link_send(struct proxy_link *link, const char *data, uint32_t bytes,
                     const struct signature *signature);

static inline bool proxy_link_has_free_slot(const struct proxy_link *link) {
    return link->directions[INCOMING].begun - link->directions[INCOMING].ended < LINK_DEPTH;
}

/* Whether the channel's next message has these low bits in its number, and room for a header. */
bool proxy_link_expects(const struct proxy_link *link, uint32_t channel, uint16_t number);

/* Writes that message's header, whose words lack their flags. Returns its number. */
uint32_t proxy_link_deliver(struct proxy_link *link, uint32_t channel, uint64_t first,
                            uint64_t second);

bool proxy_link_has_taken(const struct proxy_link *link, uint32_t channel, uint32_t number);

/* ---- Bundles: see relay.h ---- */

/*
 * A relay has a bundle of each size for each of its destinations, and sends the smallest that has
 * all the parts.
 */
static inline size_t part_bytes(int size) {
    return (size_t)GPU_PART_HEADER_BYTES << 2 * size;
}

static inline size_t part_stride(int size) {
    return GPU_PART_HEADER_BYTES + part_bytes(size);
}

static inline size_t bundle_offset(int size) {
    size_t offset = LINK_HEADROOM;
    for (int smaller = 0; smaller < size; smaller++) {
        offset += GPU_MOST_PARTS * part_stride(smaller) + LINK_HEADROOM;
    }
    return offset;
}

struct relay_destination {
    alignas(CACHE_LINE) atomic_uint pushed; /* the group of the latest bundle that has been */
    uint16_t numbers[GPU_MOST_PARTS];       /* on their links, of the parts */
    uint8_t sizes[GPU_MOST_PARTS];
};

/*
 * What the proxies of a host share. Each counts its marked groups.
 *
 * Ordering. All atomics are sequentially consistent. A proxy describes its parts, and then says
 * that it has arrived. A verdict to relay follows all arrivals, and a relay reads the parts only
 * after that verdict. Their senders write them again only after they have seen `pushed`. No later
 * group is relayed before every proxy has read this verdict, since it needs their arrivals.
 */
struct relay_board {
    atomic_bool is_off;
    _Atomic uint64_t
        verdict; /* the latest group that is decided, and below it the latest relayed */
    atomic_uint arrived[GPU_MOST_PARTS];
    struct relay_destination to[GPU_MAX_RANKS];
};

enum relay_stage {
    RELAY_DECLINED,
    RELAY_UNDECIDED,
    RELAY_AGREED
};

struct relay {
    bool gets_bundles;            /* from hosts of several ranks */
    struct relay_board *board;    /* NULL if this host sends none */
    struct shared_memory on_gpus; /* a relay that has none has its bundles in the segment */
    struct pinned in_segment;     /* by destination */

    /* The rest is the proxy's. */
    uint32_t group;
    enum relay_stage stage;
    int parts_seen;
    int parts_ended;
    int64_t give_up_at;
    int give_ups; /* in a row */
};

/* ---- All of a rank's links ---- */

/*
 * Ordering. A link is written whole under the lock, and then stored with release at the head of the
 * list and in the table. Readers load those with acquire, and need no lock.
 */
struct proxy_links {
    const struct gpu_layout *layout;
    const struct peer_table *peers;
    const struct gpu_peers *gpu_peers;
    const struct placement *placement;
    struct locality locality; /* of the GPU */
    bool uses_device_memory;  /* for peers on other hosts */
    struct relay relay;

    pthread_mutex_t lock;
    struct proxy_link *_Atomic first;
    struct proxy_link *unusable;         /* since they lack memory; a free could block */
    struct proxy_link *_Atomic *by_peer; /* and by use */

    struct links ends; /* the proxy's */
    uint64_t moves;    /* likewise; it rises whenever any bytes do */
};

#define FOR_EACH_PROXY_LINK(link, links)                                                           \
    for (struct proxy_link * (link) = atomic_load(&(links)->first); link; (link) = (link)->next)

struct proxy_links_setup {
    const struct gpu_layout *layout;
    const struct gpu_peers *peers;
    const struct placement *placement;
    const struct settings *settings;
    const struct transport *network;
    int ordinal;
    bool may_relay; /* the same on all ranks */
    char *links_region;
    struct relay_board *board;
    int file; /* the segment's, which has proxy_bundles_bytes from `bundles_offset` */
    size_t bundles_offset;
};

size_t proxy_bundles_bytes(int rank_count);

/* In the rank's context, before any rank can send. `links` starts as zeros. */
rondo_status proxy_links_open(struct proxy_links *links, const struct proxy_links_setup *setup);

/* Called by all ranks together. With peer access, a relay's bundles can lie on its GPU. */
rondo_status proxy_links_place_bundles(struct proxy_links *links, bool has_peer_access,
                                       struct deadline *deadline);

/* How much device memory they have taken so far. Any thread may ask. */
size_t proxy_links_device_bytes(const struct proxy_links *links);

/* NULL if there is none yet. */
static inline struct proxy_link *proxy_links_get(const struct proxy_links *links, int peer,
                                                 enum link_use use) {
    return atomic_load(&links->by_peer[(size_t)peer * LINK_USES + use]);
}

/* The rank of this host that relays to a remote one. */
static inline int proxy_links_relay_to(const struct proxy_links *links, int rank) {
    return placement_relay(links->placement, links->placement->hosts[links->peers->rank], rank);
}

/*
 * For the thread that enqueues. It does all that a new link needs from the driver, which the
 * program may hold later while it waits for a kernel that needs the proxy.
 */
rondo_status proxy_links_use(struct proxy_links *links, int peer, enum link_use use,
                             struct proxy_link **link);

/* Any thread may call these. */
bool proxy_links_hold_a_stream(const struct proxy_links *links);
void proxy_links_open_gates(const struct proxy_links *links);

/* Once the proxy has ended. Like the next, it is safe after an open that failed, or none. */
void proxy_links_close(struct proxy_links *links);

/* Only for a deferred free to call. */
void proxy_links_free(struct proxy_links *links);

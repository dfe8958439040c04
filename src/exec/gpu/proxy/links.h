/*
 * A rank's links through its proxy (see kernels/protocol.h). Each gets its memory when it is first
 * used, since most plans have few peers on other hosts.
 */
#pragma once

#include "exec/gpu/layout.h"
#include "topology/locality.h"
#include "transport/gpu/memory.h"
#include "transport/transport.h"

_Static_assert((int)GPU_COLLECTIVES == LINK_FOR_COLLECTIVES &&
                   (int)GPU_TRANSFERS == LINK_FOR_TRANSFERS,
               "each kind of traffic has its use of links");

/* What the proxy has done with one channel's messages. The counts wrap. */
struct forwarded_channel {
    uint32_t sent;
    uint32_t credited;
    uint32_t delivered;
    uint32_t freed;

    /* For traces. */
    uint32_t asked[DIRECTIONS]; /* what the kernel wanted at the last look */
    int64_t asked_at[DIRECTIONS];
    int64_t credited_at[GPU_SLOTS];
};

/* A message that is on its way out, or in the ring. */
struct forwarded_message {
    uint32_t channel;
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

struct proxy_link {
    /* These never change. */
    struct proxy_link *next;
    int peer;
    enum link_use use;
    uint32_t channel_count;
    struct pinned pinned; /* the flags, and then the buffers unless those are on the device */
    cu_address device_buffers;
    struct link_buffers buffers;
    struct gpu_proxy_link for_kernels;

    /* The rest is the proxy's. */
    struct link *end; /* NULL until it is connected */
    struct forwarded_direction directions[DIRECTIONS];
    uint32_t next_channel; /* to send */
    uint32_t row_width;    /* how many channels send along with the first */
    unsigned eager_pulls;  /* that are left, although no kernel may want a message yet */
    struct forwarded_channel channels[];
};

/*
 * Ordering. A link is written whole under the lock, and then stored with release at the head of the
 * list and in the table. Readers load those with acquire, and need no lock.
 */
struct proxy_links {
    cu_context context;
    const struct gpu_layout *layout;
    const struct peer_table *peers;
    struct locality locality; /* of the GPU */
    bool uses_device_memory;  /* for peers on other hosts */

    pthread_mutex_t lock;
    struct proxy_link *_Atomic first;
    struct proxy_link *unusable;         /* since they lack memory; a free could block */
    struct proxy_link *_Atomic *by_peer; /* and kind of traffic */

    struct links ends; /* the proxy's */
    uint64_t moves;    /* likewise; it rises whenever any bytes do */
};

#define FOR_EACH_PROXY_LINK(link, links)                                                           \
    for (struct proxy_link * (link) = atomic_load(&(links)->first); link; (link) = (link)->next)

static inline struct gpu_proxy_flags *proxy_link_flags(const struct proxy_link *link) {
    return link->pinned.memory;
}

static inline struct gpu_proxy_channel *proxy_link_channel(const struct proxy_link *link,
                                                           uint32_t channel) {
    return (struct gpu_proxy_channel *)(proxy_link_flags(link) + 1) + channel;
}

struct proxy_links_setup {
    const struct gpu_layout *layout;
    const struct peer_table *peers;
    const struct placement *placement;
    const struct settings *settings;
    const struct transport *network;
    char *region; /* for links in shared memory */
    int ordinal;
};

/* In the rank's context, before any rank can send. `links` starts as zeros. */
rondo_status proxy_links_open(struct proxy_links *links, const struct proxy_links_setup *setup);

/* Any thread may call it. Making a link enters the driver. */
rondo_status proxy_links_find(struct proxy_links *links, int peer, enum link_use use,
                              struct proxy_link **link);

/* Any thread may call these. */
bool proxy_links_hold_a_stream(const struct proxy_links *links);
void proxy_links_open_gates(const struct proxy_links *links);

/* Once the proxy has ended. Like the next, it is safe after an open that failed, or none. */
void proxy_links_close(struct proxy_links *links);

/* Only for a deferred free to call. */
void proxy_links_free(struct proxy_links *links);

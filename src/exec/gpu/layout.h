/* Where the links lie, how large they are, and which channels serve them. All ranks' are alike. */
#pragma once

#include "exec/gpu/kernels/protocol.h"

struct gpu_layout {
    int rank_count; /* that have inboxes for each other, on the largest host */
    int channel_count;
    struct gpu_link_layout links[GPU_TRAFFIC_COUNT];
    size_t inbox_bytes;
    size_t scratch_bytes; /* of a channel */

    struct gpu_link_layout proxied[GPU_TRAFFIC_COUNT]; /* only their counts and slots' bytes */
};

/* No layout's `inbox_bytes` are more. */
size_t layout_largest_inbox(int rank_count);

/* Each channel keeps a cursor for every queue that a group may have. */
int layout_most_channels(int rank_count);

/* Kernels that run at once on one GPU get so few slots that those stay in its cache. */
struct gpu_layout layout_for(int rank_count, int channel_count, bool streams_wait, bool on_one_gpu);

/* For `rank_count` ranks, of which at most `local_count` have inboxes for each other. */
struct gpu_layout layout_with_proxy(int rank_count, int local_count, int channel_count,
                                    bool streams_wait);

/* A collective's links are all alike, whether or not they go through the proxy. */
const struct gpu_link_layout *layout_links_of(const struct gpu_layout *layout, int queue);

/* What one slot of each channel holds, for one peer. */
size_t layout_tile_bytes(const struct gpu_layout *layout, enum gpu_traffic traffic);

/* Pairs begin at different channels, so that a rank's small transfers all run at once. */
int layout_first_channel(const struct gpu_layout *layout, int local_index, int queue);

/* The local index of the other end of a queue that is not proxied, or -1 for the collectives'. */
static inline int peer_of_queue(int queue) {
    return queue == GPU_QUEUE_COLLECTIVE ? -1 : (queue - GPU_QUEUE_SEND) % GPU_MAX_RANKS;
}

/* Likewise, the queue in which the peers of that rank do their part of its `queue`. */
static inline int opposite_queue(int local_index, int queue) {
    if (queue == GPU_QUEUE_COLLECTIVE) {
        return queue;
    }
    return (queue < GPU_QUEUE_RECV ? GPU_QUEUE_RECV : GPU_QUEUE_SEND) + local_index;
}

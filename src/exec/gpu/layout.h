/* Where the links lie in an inbox, and which channels serve them. All ranks' are alike. */
#pragma once

#include "exec/gpu/kernels/protocol.h"

struct gpu_layout {
    int rank_count;
    int channel_count;
    struct gpu_link_layout links[GPU_TRAFFIC_COUNT];
    size_t inbox_bytes;
};

/* No layout's `inbox_bytes` are more. */
size_t layout_largest_inbox(int rank_count);

/* Each channel keeps a cursor for every queue that a group may have. */
int layout_most_channels(int rank_count);

/* Kernels that run at once on one GPU get so few slots that those stay in its cache. */
struct gpu_layout layout_for(int rank_count, int channel_count, bool streams_wait, bool on_one_gpu);

/* What one slot of each channel holds, for one peer. */
static inline size_t layout_tile_bytes(const struct gpu_layout *layout, enum gpu_traffic traffic) {
    const struct gpu_link_layout *links = &layout->links[traffic];
    return (size_t)links->count * links->slot_bytes;
}

/* Pairs begin at different channels, so that a rank's small transfers all run at once. */
int layout_first_channel(const struct gpu_layout *layout, int rank, int queue);

/* -1 for the collectives' queue. */
static inline int peer_of_queue(int queue) {
    return queue == GPU_QUEUE_COLLECTIVE ? -1 : (queue - GPU_QUEUE_SEND) % GPU_MAX_RANKS;
}

/* The queue in which the peers of `rank` do their part of its `queue`. */
static inline int opposite_queue(int rank, int queue) {
    if (queue == GPU_QUEUE_COLLECTIVE) {
        return queue;
    }
    return (queue < GPU_QUEUE_RECV ? GPU_QUEUE_RECV : GPU_QUEUE_SEND) + rank;
}

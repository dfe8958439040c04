/* Where the ranks of a device communicator are, and what they agree on. */
#pragma once

#include "config/settings.h"
#include "gpu/driver.h"
#include "peers/peer_table.h"
#include "plan/placement.h"
#include "transport/gpu/limits.h"

struct gpu_peers {
    const struct peer_table *peer_table;
    cu_context context;

    /* The ranks with which it has inboxes, and itself, by local index. The proxy serves the rest.
     */
    int local_count;
    int local_index;
    int local_ranks[GPU_MAX_RANKS];
    cu_context contexts[GPU_MAX_RANKS]; /* NULL for a rank in another process */

    struct rank_set siblings; /* the others in its context */
    int ranks_in_context;     /* this one too */
    int ranks_on_gpu;         /* likewise */
    int hardware_queues;      /* of its context */
    bool take_turns;          /* the kernels of those on this GPU cannot run at the same time */

    /* The rest is the same on all ranks. */
    bool has_proxy;
    int largest_local_count;
    bool on_one_gpu;
    bool streams_wait; /* between the pieces of a kernel; else the kernel waits */
    int channel_count;
    bool some_take_turns;
    bool some_are_siblings; /* which share a context */
    bool forces_staging;
    bool acts_as_a_gpu_each;
    bool forbids_peer_memory;
};

enum mps_state {
    MPS_OFF,
    MPS_ON,
    MPS_UNKNOWN /* a driver before 12.3 cannot tell */
};

enum mps_state gpu_mps_state(int ordinal);

/* How many the streams of a context share. */
int gpu_hardware_queues(int ordinal);

struct meeting_setup {
    const struct peer_table *peer_table;
    const struct placement *placement;
    struct deadline *deadline;
    const struct settings *settings;
    int ordinal;
    uint64_t process_token;
    int most_channels;
};

/* The most ranks of one host that have inboxes for each other: all of them, or else 1. */
int gpu_largest_local_count(const struct placement *placement, int rank_count,
                            const struct settings *settings);

/* Called by all ranks together, in their contexts. */
rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct meeting_setup *setup);

/* A rank's local index, or -1 if the proxy serves it. */
static inline int gpu_peers_find(const struct gpu_peers *peers, int rank) {
    if (!peers->has_proxy) {
        return rank;
    }
    int index = peers->local_count - 1;
    while (index >= 0 && peers->local_ranks[index] != rank) {
        index--;
    }
    return index;
}

/* As all_gather_read, by local index. */
void gpu_peers_read(const struct gpu_peers *peers, int index, void *data, size_t bytes);

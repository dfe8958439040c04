/* Where the ranks of a device communicator are, and what they agree on. */
#pragma once

#include "config/settings.h"
#include "gpu/driver.h"
#include "peers/peer_table.h"
#include "transport/gpu/limits.h"

struct gpu_peers {
    const struct peer_table *peer_table;
    cu_context context;
    cu_context contexts[GPU_MAX_RANKS]; /* NULL for a rank in another process */
    int ranks_in_context;               /* this one too */
    int ranks_on_gpu;                   /* likewise */
    int hardware_queues;                /* of its context */
    bool take_turns; /* the kernels of those on this GPU cannot run at the same time */

    /* The rest is the same on all ranks. */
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

/* Called by all ranks together, in their contexts. */
rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct peer_table *peer_table,
                            struct deadline *deadline, const struct settings *settings, int ordinal,
                            uint64_t process_token, int most_channels);

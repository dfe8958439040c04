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
    bool on_one_gpu;
    bool take_turns;       /* the kernels of those on this GPU cannot run at the same time */
    bool kernels_may_wait; /* for other ranks' kernels, without limit */
    bool all_kernels_may_wait;

    /* Each holds for all ranks if any one of them asks for it. */
    bool forces_staging;
    bool forces_sharing_out;
    bool forbids_peer_memory;
};

enum mps_state {
    MPS_OFF,
    MPS_ON,
    MPS_UNKNOWN /* a driver before 12.3 cannot tell */
};

enum mps_state gpu_mps_state(int ordinal);

/* Called by all ranks together, in their contexts. */
rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct peer_table *peer_table,
                            struct deadline *deadline, const struct settings *settings, int ordinal,
                            uint64_t process_token);

/* Likewise. It clears *holds unless all of them have set it. */
rondo_status gpu_peers_agree(const struct gpu_peers *peers, struct deadline *deadline, bool *holds);

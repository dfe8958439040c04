/* Which pairs of ranks may write each other's device memory, and why the others may not. */
#pragma once

#include "topology/pci.h"
#include "transport/gpu/peers.h"

enum gpu_pair_path {
    GPU_PATH_SAME_GPU,
    GPU_PATH_NVLINK,
    GPU_PATH_PCIE,
    GPU_PATH_HOST
};

/* Why a pair uses host memory. If its two ranks find different causes, the later one counts. */
enum host_cause {
    HOST_CAUSE_NONE,
    HOST_CAUSE_NOT_MAPPED,
    HOST_CAUSE_LINKS_DOWN,
    HOST_CAUSE_DISABLED
};

/* A clause, such as "NCCL_P2P_DISABLE forbids peer access". It is "" for HOST_CAUSE_NONE. */
const char *host_cause_text(enum host_cause cause);

/* One rank's view of its pairs. */
struct peer_access {
    const struct gpu_peers *peers;
    struct deadline *deadline;
    struct pci_address addresses[GPU_MAX_RANKS];
    enum gpu_pair_path paths[GPU_MAX_RANKS];
    uint8_t causes[GPU_MAX_RANKS]; /* each an enum host_cause */
    bool is_universal;             /* no pair of the communicator has a cause */
};

/* Called by all ranks together. It decides what the settings and the topology can tell. */
rondo_status peer_access_plan(struct peer_access *access, const struct gpu_peers *peers,
                              struct deadline *deadline, const struct settings *settings,
                              int ordinal);

/* Likewise. A cause that either rank of a pair has set puts the pair on the host. */
rondo_status peer_access_agree(struct peer_access *access);

/* Tells the user of the pairs that use the host. */
void peer_access_report(const struct peer_access *access);

/* Whether `rank` is a peer, and nothing is known against peer access to it. */
static inline bool peer_access_holds(const struct peer_access *access, int rank) {
    return rank != access->peers->peer_table->rank && access->causes[rank] == HOST_CAUSE_NONE;
}

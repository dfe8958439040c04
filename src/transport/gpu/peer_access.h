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
    HOST_CAUSE_WRITES_LOST,
    HOST_CAUSE_WRITES_STUCK,
    HOST_CAUSE_NOT_MAPPED,
    HOST_CAUSE_UNSUPPORTED,
    HOST_CAUSE_UNSUPPORTED_OVER_NVLINK,
    HOST_CAUSE_DISTANCE_UNKNOWN,
    HOST_CAUSE_BEYOND_DEFAULT_LEVEL,
    HOST_CAUSE_BEYOND_LEVEL,
    HOST_CAUSE_LINKS_DOWN,
    HOST_CAUSE_DISABLED,
    HOST_CAUSE_COUNT
};

/* A clause that can follow "because". It is "" for HOST_CAUSE_NONE. */
const char *host_cause_text(enum host_cause cause);

/* What to do about it, in sentences. NULL for what the user chose, or is normal with NCCL too. */
const char *host_cause_cure(enum host_cause cause);

struct gpu_identity {
    cu_uuid uuid;
    struct pci_address address;
};

/* One rank's view of its pairs. Peers go by their local indices. */
struct peer_access {
    const struct gpu_peers *peers;
    struct deadline *deadline;
    struct gpu_identity gpus[GPU_MAX_RANKS];
    enum gpu_pair_path paths[GPU_MAX_RANKS];
    enum host_cause causes[GPU_MAX_RANKS];
    bool is_universal; /* no pair of this host has a cause */
};

/* Called by all ranks together. It decides what settings, topology and earlier tests can tell. */
rondo_status peer_access_plan(struct peer_access *access, const struct gpu_peers *peers,
                              struct deadline *deadline, const struct settings *settings,
                              int ordinal);

/* Likewise. A cause that either rank of a pair has set puts the pair on the host. */
rondo_status peer_access_agree(struct peer_access *access);

/* Whether it is another rank, and nothing is known against peer access to it. */
static inline bool peer_access_holds(const struct peer_access *access, int peer) {
    return peer != access->peers->local_index && access->causes[peer] == HOST_CAUSE_NONE;
}

/* Whether it holds, but this process has yet to test the writes from its GPU to that rank's. */
bool peer_access_needs_test(const struct peer_access *access, int peer);

/* Keeps the outcome of the tests for this process's later communicators. */
void peer_access_remember(const struct peer_access *access);

/* A host's first rank logs a line for each cause. No all-gather may come between the agreement and
 * this. */
void peer_access_report(const struct peer_access *access);

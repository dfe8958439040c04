#include "transport/gpu/peer_access.h"

#include "bootstrap/all_gather.h"
#include "topology/nvlink.h"
#include "util/log.h"

#include <string.h>
#include <sys/param.h>

struct gpu_identity {
    cu_uuid uuid;
    struct pci_address address;
};

const char *host_cause_text(enum host_cause cause) {
    static const char *const texts[] = {
        [HOST_CAUSE_NONE] = "",
        [HOST_CAUSE_NOT_MAPPED] = "the driver would not map one's memory for the other",
        [HOST_CAUSE_LINKS_DOWN] = "every NVLink between them is down",
        [HOST_CAUSE_DISABLED] = "NCCL_P2P_DISABLE forbids peer access"};
    return texts[cause];
}

static void plan_pair(struct peer_access *access, int rank, const struct gpu_identity *own,
                      const struct gpu_identity *theirs) {
    if (access->peers->forbids_peer_memory) {
        access->causes[rank] = HOST_CAUSE_DISABLED;
        return;
    }
    if (memcmp(&own->uuid, &theirs->uuid, sizeof own->uuid) == 0) {
        access->paths[rank] = GPU_PATH_SAME_GPU;
        return;
    }
    const enum gpu_route route = nvlink_path_between(own->address, theirs->address).route;
    const bool has_nvlink = route == GPU_ROUTE_NVLINK || route == GPU_ROUTE_NVSWITCH;
    access->paths[rank] = has_nvlink ? GPU_PATH_NVLINK : GPU_PATH_PCIE;
    /* The driver chooses the route to a peer's memory, so only mapping nothing avoids a dead one.
     */
    if (route == GPU_ROUTE_DOWN) {
        access->causes[rank] = HOST_CAUSE_LINKS_DOWN;
    }
}

rondo_status peer_access_plan(struct peer_access *access, const struct gpu_peers *peers,
                              struct deadline *deadline, const struct settings *settings,
                              int ordinal) {
    (void)settings;
    const struct peer_table *peer_table = peers->peer_table;
    *access = (struct peer_access){.peers = peers, .deadline = deadline};
    struct gpu_identity own;
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&own.uuid, ordinal));
    RETURN_IF_FAILED(pci_address_of_gpu(ordinal, &own.address));
    RETURN_IF_FAILED(all_gather_run(peer_table, deadline, &own, sizeof own));
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        struct gpu_identity theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        access->addresses[rank] = theirs.address;
        if (rank != peer_table->rank) {
            plan_pair(access, rank, &own, &theirs);
        }
    }
    return peer_access_agree(access);
}

struct findings {
    uint8_t paths[GPU_MAX_RANKS];
    uint8_t causes[GPU_MAX_RANKS];
};

rondo_status peer_access_agree(struct peer_access *access) {
    const struct peer_table *peer_table = access->peers->peer_table;
    struct findings own = {0};
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        own.paths[rank] = (uint8_t)access->paths[rank];
        own.causes[rank] = access->causes[rank];
    }
    RETURN_IF_FAILED(all_gather_run(peer_table, access->deadline, &own, sizeof own));
    access->is_universal = true;
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        struct findings theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        for (int other = 0; other < peer_table->rank_count; other++) {
            access->is_universal &= theirs.causes[other] == HOST_CAUSE_NONE;
        }
        access->causes[rank] = MAX(own.causes[rank], theirs.causes[peer_table->rank]);
        access->paths[rank] = MAX(own.paths[rank], theirs.paths[peer_table->rank]);
        if (access->causes[rank] != HOST_CAUSE_NONE) {
            access->paths[rank] = GPU_PATH_HOST;
        }
    }
    return RONDO_OK;
}

void peer_access_report(const struct peer_access *access) {
    const struct peer_table *peer_table = access->peers->peer_table;
    for (int rank = peer_table->rank + 1; rank < peer_table->rank_count; rank++) {
        if (access->causes[rank] == HOST_CAUSE_LINKS_DOWN) {
            log_once(
                LOG_WARN,
                "every NVLink between GPUs %s and %s is down, so data goes through host memory",
                pci_address_text(access->addresses[peer_table->rank]).string,
                pci_address_text(access->addresses[rank]).string);
        } else if (access->causes[rank] != HOST_CAUSE_NONE) {
            log_info("ranks %d and %d use pinned host memory, because %s", peer_table->rank, rank,
                     host_cause_text(access->causes[rank]));
        }
    }
}

#include "transport/gpu/peers.h"

#include "bootstrap/all_gather.h"
#include "topology/nvlink.h"
#include "util/log.h"

#include <string.h>

struct whereabouts {
    cu_uuid gpu;
    struct pci_address address;
    uint64_t process_token;
    cu_context context;
    bool is_under_mps;
    bool forces_staging;
    bool forces_sharing_out;
    bool forbids_peer_memory;
};

rondo_status gpu_peers_agree(const struct gpu_peers *peers, struct deadline *deadline,
                             bool *holds) {
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, deadline, holds, sizeof *holds));
    for (int rank = 0; *holds && rank < peers->peer_table->rank_count; rank++) {
        all_gather_read(peers->peer_table, rank, holds, sizeof *holds);
    }
    return RONDO_OK;
}

/* The driver chooses the route to a peer's memory, so a dead one is avoided by mapping nothing. */
static rondo_status avoid_dead_links(struct gpu_peers *peers, struct deadline *deadline,
                                     struct pci_address own) {
    const struct peer_table *peer_table = peers->peer_table;
    bool is_sound = true;
    for (int rank = 0; is_sound && rank < peer_table->rank_count; rank++) {
        struct whereabouts theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        is_sound = nvlink_path_between(own, theirs.address).route != GPU_ROUTE_DOWN;
        if (!is_sound) {
            log_once(
                LOG_WARN,
                "every NVLink between GPUs %s and %s is down, so data goes through host memory",
                pci_address_text(own).string, pci_address_text(theirs.address).string);
        }
    }
    RETURN_IF_FAILED(gpu_peers_agree(peers, deadline, &is_sound));
    peers->forbids_peer_memory |= !is_sound;
    return RONDO_OK;
}

enum mps_state gpu_mps_state(int ordinal) {
    int is_enabled = 0;
    if (cuda.device_attribute(&is_enabled, CU_DEVICE_MPS_ENABLED, ordinal) != CU_SUCCESS) {
        return MPS_UNKNOWN;
    }
    return is_enabled ? MPS_ON : MPS_OFF;
}

/* A kernel that waits can hold up a sibling's, and burns the turn of a process that takes turns. */
static rondo_status agree_on_waiting(struct gpu_peers *peers, struct deadline *deadline,
                                     enum gpu_waiter waiter) {
    const bool is_wanted =
        waiter == GPU_WAITER_KERNEL || (waiter == GPU_WAITER_AUTO && !peers->take_turns);
    peers->kernels_may_wait = is_wanted && peers->ranks_in_context == 1;
    peers->all_kernels_may_wait = peers->kernels_may_wait;
    return gpu_peers_agree(peers, deadline, &peers->all_kernels_may_wait);
}

rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct peer_table *peer_table,
                            struct deadline *deadline, const struct settings *settings, int ordinal,
                            uint64_t process_token) {
    struct whereabouts own = {.process_token = process_token,
                              .is_under_mps = gpu_mps_state(ordinal) == MPS_ON,
                              .forces_staging = settings->gpu_staging,
                              .forces_sharing_out = settings->gpu_schedule == GPU_SCHEDULE_EACH,
                              .forbids_peer_memory = settings->p2p_disable};
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&own.gpu, ordinal));
    RETURN_IF_FAILED(pci_address_of_gpu(ordinal, &own.address));
    RETURN_IF_CUDA_FAILED(cuda.context_current(&own.context));
    RETURN_IF_FAILED(all_gather_run(peer_table, deadline, &own, sizeof own));

    *peers = (struct gpu_peers){.peer_table = peer_table, .context = own.context};
    int first_on_gpu = peer_table->rank;
    for (int rank = peer_table->rank_count - 1; rank >= 0; rank--) {
        struct whereabouts theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        if (theirs.process_token == process_token) {
            peers->contexts[rank] = theirs.context;
            peers->ranks_in_context += theirs.context == own.context;
        }
        if (memcmp(&theirs.gpu, &own.gpu, sizeof own.gpu) == 0) {
            peers->ranks_on_gpu++;
            peers->take_turns |=
                peers->contexts[rank] != own.context && !(own.is_under_mps && theirs.is_under_mps);
            first_on_gpu = rank;
        }
        peers->forces_staging |= theirs.forces_staging;
        peers->forces_sharing_out |= theirs.forces_sharing_out;
        peers->forbids_peer_memory |= theirs.forbids_peer_memory;
    }
    peers->on_one_gpu = peers->ranks_on_gpu == peer_table->rank_count;
    if (peers->ranks_on_gpu > 1 && first_on_gpu == peer_table->rank) {
        log_once(LOG_WARN,
                 "several ranks share GPU %d. That works, but if each was meant to have its own, "
                 "check how they choose their devices",
                 ordinal);
    }
    if (!peers->on_one_gpu && !peers->forbids_peer_memory) {
        RETURN_IF_FAILED(avoid_dead_links(peers, deadline, own.address));
    }
    return agree_on_waiting(peers, deadline, settings->gpu_waiter);
}

#include "transport/cuda/peers.h"

#include "base/log.h"
#include "bootstrap/exchange.h"

#include <string.h>

struct whereabouts {
    cu_uuid gpu;
    uint64_t process_token;
    cu_context context;
    bool forces_staging;
    bool forces_sharing_out;
    bool forbids_peer_memory;
};

rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct roster *roster,
                            struct patience *patience, const struct settings *settings, int ordinal,
                            uint64_t process_token) {
    struct whereabouts own = {.process_token = process_token,
                              .forces_staging = settings->gpu_staging,
                              .forces_sharing_out = settings->gpu_schedule == GPU_SCHEDULE_EACH,
                              .forbids_peer_memory = settings->p2p_disable};
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&own.gpu, ordinal));
    RETURN_IF_CUDA_FAILED(cuda.context_current(&own.context));
    RETURN_IF_FAILED(exchange_notes(roster, patience, &own, sizeof own));

    *peers = (struct gpu_peers){.roster = roster, .context = own.context};
    int ranks_on_gpu = 0;
    int first_on_gpu = roster->rank;
    for (int rank = roster->rank_count - 1; rank >= 0; rank--) {
        struct whereabouts theirs;
        exchange_read(roster, rank, &theirs, sizeof theirs);
        if (theirs.process_token == process_token) {
            peers->contexts[rank] = theirs.context;
            peers->ranks_in_context += theirs.context == own.context;
        }
        if (memcmp(&theirs.gpu, &own.gpu, sizeof own.gpu) == 0) {
            ranks_on_gpu++;
            first_on_gpu = rank;
        }
        peers->forces_staging |= theirs.forces_staging;
        peers->forces_sharing_out |= theirs.forces_sharing_out;
        peers->forbids_peer_memory |= theirs.forbids_peer_memory;
    }
    peers->on_one_gpu = ranks_on_gpu == roster->rank_count;
    if (ranks_on_gpu > 1 && first_on_gpu == roster->rank) {
        log_once(LOG_WARN,
                 "several ranks share GPU %d. That works, but if each was meant to have its own, "
                 "check how they choose their devices",
                 ordinal);
    }
    return RONDO_OK;
}

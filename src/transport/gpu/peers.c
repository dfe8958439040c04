#include "transport/gpu/peers.h"

#include "bootstrap/all_gather.h"
#include "util/log.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

enum {
    HARDWARE_QUEUES = 8,
    HARDWARE_QUEUES_UNDER_MPS = 2,
    CHANNELS_WITH_A_GPU_EACH = 32,
    CHANNELS_OF_A_SHARED_GPU = 64,
    SMS_FOR_A_SPARE_ONE = 32
};

struct whereabouts {
    cu_uuid gpu;
    uint64_t process_token;
    cu_context context;
    bool is_under_mps;
};

/* What one rank needs. The most cautious wish of each kind holds for all. */
struct wishes {
    int channel_count;
    bool streams_wait;
    bool takes_turns;
    bool has_siblings;
    bool forces_staging;
    bool acts_as_a_gpu_each;
    bool forbids_peer_memory;
};

enum mps_state gpu_mps_state(int ordinal) {
    int is_enabled = 0;
    if (cuda.device_attribute(&is_enabled, CU_DEVICE_MPS_ENABLED, ordinal) != CU_SUCCESS) {
        return MPS_UNKNOWN;
    }
    return is_enabled ? MPS_ON : MPS_OFF;
}

int gpu_hardware_queues(int ordinal) {
    const char *setting = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long count = setting ? strtol(setting, NULL, 10) : 0;
    if (count > 0 && count <= GPU_MAX_RANKS) {
        return (int)count;
    }
    return gpu_mps_state(ordinal) == MPS_ON ? HARDWARE_QUEUES_UNDER_MPS : HARDWARE_QUEUES;
}

int gpu_largest_local_count(const struct placement *placement, int rank_count,
                            const struct settings *settings) {
    const int largest_host = placement ? placement->largest_host : rank_count;
    return largest_host > GPU_MAX_RANKS || settings->gpu_schedule == GPU_SCHEDULE_PROXY
               ? 1
               : largest_host;
}

void gpu_peers_read(const struct gpu_peers *peers, int index, void *data, size_t bytes) {
    all_gather_read(peers->peer_table, peers->local_ranks[index], data, bytes);
}

static void add_local_rank(struct gpu_peers *peers, int rank, cu_context context) {
    if (rank == peers->peer_table->rank) {
        peers->local_index = peers->local_count;
    } else if (peers->largest_local_count == 1) {
        return;
    }
    peers->local_ranks[peers->local_count] = rank;
    peers->contexts[peers->local_count++] = context;
}

static rondo_status find_neighbours(struct gpu_peers *peers, const struct meeting_setup *setup) {
    const struct peer_table *peer_table = peers->peer_table;
    const int ordinal = setup->ordinal;
    struct whereabouts own = {.process_token = setup->process_token,
                              .context = peers->context,
                              .is_under_mps = gpu_mps_state(ordinal) == MPS_ON};
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&own.gpu, ordinal));
    RETURN_IF_FAILED(all_gather_run(peer_table, setup->deadline, &own, sizeof own));
    int first_on_gpu = peer_table->rank;
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        struct whereabouts theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        const bool is_on_host = placement_shares_host(setup->placement, rank, peer_table->rank);
        cu_context context =
            is_on_host && theirs.process_token == own.process_token ? theirs.context : NULL;
        if (is_on_host) {
            add_local_rank(peers, rank, context);
        }
        peers->ranks_in_context += context == own.context;
        if (context == own.context && rank != peer_table->rank) {
            rank_set_add(&peers->siblings, rank);
        }
        if (memcmp(&theirs.gpu, &own.gpu, sizeof own.gpu) == 0) {
            peers->ranks_on_gpu++;
            peers->take_turns |=
                context != own.context && !(own.is_under_mps && theirs.is_under_mps);
            first_on_gpu = min_int(first_on_gpu, rank);
        }
    }
    peers->on_one_gpu = peers->ranks_on_gpu == peer_table->rank_count;
    if (peers->ranks_on_gpu > 1 && first_on_gpu == peer_table->rank) {
        log_once(LOG_WARN,
                 "several ranks share GPU %d. That works, but if each was meant to have its own, "
                 "check how they choose their devices",
                 ordinal);
    }
    return RONDO_OK;
}

/*
 * A kernel that waits burns the turn of a process that takes turns, and can hold up a sibling that
 * shares its hardware queue. Its blocks each hold an SM, so they leave room for the late ranks.
 */
static struct wishes wishes_of(const struct gpu_peers *peers, const struct settings *settings,
                               int sm_count, int most_channels) {
    const enum gpu_waiter waiter = settings->gpu_waiter;
    const bool kernels_would_harm =
        peers->take_turns || peers->ranks_in_context > peers->hardware_queues;
    const int at_once = peers->take_turns ? peers->ranks_in_context : peers->ranks_on_gpu;
    struct wishes own = {.streams_wait = at_once > sm_count ||
                                         (waiter == GPU_WAITER_AUTO ? kernels_would_harm
                                                                    : waiter != GPU_WAITER_KERNEL),
                         .takes_turns = peers->take_turns,
                         .has_siblings = peers->ranks_in_context > 1,
                         .forces_staging = settings->gpu_staging,
                         .acts_as_a_gpu_each = settings->gpu_schedule == GPU_SCHEDULE_EACH,
                         .forbids_peer_memory = settings->p2p_disable};
    int channels = sm_count / at_once;
    if (peers->take_turns && own.streams_wait) {
        channels -= channels / SMS_FOR_A_SPARE_ONE; /* since even a last piece may have to wait */
    } else {
        channels = min_int(channels, CHANNELS_OF_A_SHARED_GPU);
    }
    if (peers->ranks_on_gpu == 1 || own.acts_as_a_gpu_each) {
        channels = min_int(channels, min_int(CHANNELS_WITH_A_GPU_EACH, sm_count / 2));
    }
    own.channel_count = max_int(min_int(channels, most_channels), 1);
    return own;
}

rondo_status gpu_peers_meet(struct gpu_peers *peers, const struct meeting_setup *setup) {
    const struct peer_table *peer_table = setup->peer_table;
    const int largest =
        gpu_largest_local_count(setup->placement, peer_table->rank_count, setup->settings);
    *peers = (struct gpu_peers){.peer_table = peer_table,
                                .hardware_queues = gpu_hardware_queues(setup->ordinal),
                                .has_proxy = largest < peer_table->rank_count,
                                .largest_local_count = largest};
    int sm_count;
    RETURN_IF_CUDA_FAILED(
        cuda.device_attribute(&sm_count, CU_DEVICE_MULTIPROCESSOR_COUNT, setup->ordinal));
    RETURN_IF_CUDA_FAILED(cuda.context_current(&peers->context));
    RETURN_IF_FAILED(find_neighbours(peers, setup));

    struct wishes all = wishes_of(peers, setup->settings, sm_count, setup->most_channels);
    RETURN_IF_FAILED(all_gather_run(peer_table, setup->deadline, &all, sizeof all));
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        struct wishes theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        all.channel_count = min_int(all.channel_count, theirs.channel_count);
        all.streams_wait |= theirs.streams_wait;
        all.takes_turns |= theirs.takes_turns;
        all.has_siblings |= theirs.has_siblings;
        all.forces_staging |= theirs.forces_staging;
        all.acts_as_a_gpu_each |= theirs.acts_as_a_gpu_each;
        all.forbids_peer_memory |= theirs.forbids_peer_memory;
    }
    peers->channel_count = all.channel_count;
    /* Pieces suit only plans in which each rank hears from all the others in one step. */
    peers->streams_wait = all.streams_wait && peer_table->rank_count <= GPU_MOST_SOURCES;
    peers->acts_as_a_gpu_each = all.acts_as_a_gpu_each;
    peers->forbids_peer_memory = all.forbids_peer_memory;
    peers->some_take_turns = all.takes_turns;
    peers->some_are_siblings = all.has_siblings;
    peers->forces_staging = all.forces_staging;
    return RONDO_OK;
}

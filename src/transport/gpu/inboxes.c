#include "transport/gpu/inboxes.h"

#include <sys/param.h>

/* ---- On the GPUs ---- */

/* A rank's inboxes lie side by side, in the order of their writers. */
static cu_address find_inbox(const struct gpu_inboxes *inboxes, int owner, int writer) {
    const struct shared_memory *memory = &inboxes->on_devices;
    const uint64_t earlier_writers = memory->writers[owner] & ((UINT64_C(1) << writer) - 1);
    return memory->starts[owner] + (size_t)__builtin_popcountll(earlier_writers) * inboxes->bytes;
}

/* False if the peer's are not mapped. */
static bool find_pair(struct gpu_inboxes *inboxes, const struct gpu_peers *peers, int peer) {
    if (!inboxes->on_devices.starts[peer]) {
        return false;
    }
    inboxes->own[peer] = find_inbox(inboxes, peers->local_index, peer);
    inboxes->theirs[peer] = find_inbox(inboxes, peer, peers->local_index);
    return true;
}

static rondo_status open_on_devices(struct gpu_inboxes *inboxes, const struct inbox_setup *setup,
                                    struct peer_access *access) {
    const struct gpu_peers *peers = setup->peers;
    struct shared_memory *memory = &inboxes->on_devices;
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (peer_access_holds(access, peer)) {
            memory->writers[peers->local_index] |= UINT64_C(1) << peer;
            memory->bytes += inboxes->bytes;
        }
    }
    RETURN_IF_FAILED(shared_memory_allocate(memory, peers));
    RETURN_IF_FAILED(shared_memory_exchange(memory, peers, setup->deadline));
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (peer_access_holds(access, peer) && !find_pair(inboxes, peers, peer)) {
            access->causes[peer] = HOST_CAUSE_NOT_MAPPED;
        }
    }
    RETURN_IF_FAILED(peer_access_agree(access));
    const struct probe_setup probe_setup = {.kernel = setup->probe,
                                            .own = inboxes->own,
                                            .theirs = inboxes->theirs,
                                            .inbox_bytes = inboxes->bytes,
                                            .allocation = memory->starts[peers->local_index],
                                            .allocation_bytes = memory->bytes};
    return probe_run(&inboxes->probe, &probe_setup, access);
}

rondo_status gpu_inboxes_map_again(struct gpu_inboxes *inboxes, const struct gpu_peers *peers,
                                   struct deadline *deadline) {
    RETURN_IF_FAILED(shared_memory_exchange(&inboxes->on_devices, peers, deadline));
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (peer != peers->local_index && inboxes->paths[peer] != GPU_PATH_HOST &&
            !find_pair(inboxes, peers, peer)) {
            return fail(RONDO_ERROR_CUDA, "the driver would not map the memory of rank %d again",
                        peers->local_ranks[peer]);
        }
    }
    return RONDO_OK;
}

/* ---- In host memory ---- */

/* A pair's two inboxes lie side by side in the file, the lower rank's first. */
static rondo_status open_on_host(struct gpu_inboxes *inboxes, const struct inbox_setup *setup,
                                 int peer) {
    const int own = setup->peers->local_index;
    const size_t lower = (size_t)MIN(own, peer);
    const size_t higher = (size_t)MAX(own, peer);
    const size_t pair = higher * (higher - 1) / 2 + lower;
    const size_t pair_bytes = 2 * inboxes->bytes;
    struct pinned *pinned = &inboxes->on_host[peer];
    RETURN_IF_FAILED(
        pinned_open(pinned, setup->file, setup->offset + pair * pair_bytes, pair_bytes));
    const cu_address second = pinned->address + inboxes->bytes;
    inboxes->own[peer] = own < peer ? pinned->address : second;
    inboxes->theirs[peer] = own < peer ? second : pinned->address;
    return RONDO_OK;
}

/* ---- All of them ---- */

rondo_status gpu_inboxes_open(struct gpu_inboxes *inboxes, const struct inbox_setup *setup) {
    const struct gpu_peers *peers = setup->peers;
    inboxes->bytes = setup->inbox_bytes;
    struct peer_access access;
    RETURN_IF_FAILED(
        peer_access_plan(&access, setup->peers, setup->deadline, setup->settings, setup->ordinal));
    RETURN_IF_FAILED(open_on_devices(inboxes, setup, &access));
    peer_access_report(&access);

    /* Device memory of a pair that has failed stays until the close: a free could hold up calls. */
    inboxes->all_have_peer_access = access.is_universal;
    for (int peer = 0; peer < peers->local_count; peer++) {
        inboxes->paths[peer] = access.paths[peer];
        inboxes->causes[peer] = access.causes[peer];
        if (access.paths[peer] == GPU_PATH_HOST) {
            RETURN_IF_FAILED(open_on_host(inboxes, setup, peer));
        }
    }
    return RONDO_OK;
}

void gpu_inboxes_close(struct gpu_inboxes *inboxes, const struct gpu_peers *peers) {
    probe_close(&inboxes->probe);
    shared_memory_free(&inboxes->on_devices, peers);
    for (int peer = 0; peer < GPU_MAX_RANKS; peer++) {
        pinned_close(&inboxes->on_host[peer]);
    }
}

#include "transport/gpu/inboxes.h"

#include "bootstrap/all_gather.h"
#include "gpu/device.h"

#include <stdlib.h>
#include <sys/param.h>

/*
 * All the inboxes that a rank has on its GPU. A mapping keeps those of another process alive.
 * Within a process, the count of users does.
 */
struct shared_allocation {
    cu_context context;
    cu_address address;
    int users;
    TAILQ_ENTRY(shared_allocation) in_all;
};

/* What a rank tells its peers of that allocation. */
struct allocation_info {
    cu_address address;
    size_t bytes;
    size_t shared_bytes; /* at its end */
    cu_ipc_handle handle;
    bool has_handle;
    uint8_t places[GPU_MAX_RANKS]; /* of each peer's inbox, counted in inboxes */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, shared_allocation) allocations = TAILQ_HEAD_INITIALIZER(allocations);

static struct shared_allocation *retain(cu_address address) {
    pthread_mutex_lock(&lock);
    struct shared_allocation *allocation = TAILQ_FIRST(&allocations);
    while (allocation && allocation->address != address) {
        allocation = TAILQ_NEXT(allocation, in_all);
    }
    if (allocation) {
        allocation->users++;
    }
    pthread_mutex_unlock(&lock);
    return allocation;
}

static void release(struct shared_allocation *allocation) {
    pthread_mutex_lock(&lock);
    const bool is_last = --allocation->users == 0;
    if (is_last) {
        TAILQ_REMOVE(&allocations, allocation, in_all);
    }
    pthread_mutex_unlock(&lock);
    if (is_last) {
        const struct saved_context saved = context_enter(allocation->context);
        cuda.free(allocation->address);
        context_leave(saved);
        free(allocation);
    }
}

static rondo_status allocate(struct shared_allocation **made, cu_context context, size_t bytes) {
    struct shared_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation) {
        return fail_no_memory("a communicator");
    }
    const cu_result result = cuda.alloc(&allocation->address, bytes);
    if (result != CU_SUCCESS) {
        free(allocation);
        return fail(RONDO_ERROR_CUDA, "cannot allocate %zu bytes of device memory: %s", bytes,
                    cuda_error_text(result));
    }
    allocation->context = context;
    allocation->users = 1;
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_HEAD(&allocations, allocation, in_all);
    pthread_mutex_unlock(&lock);
    *made = allocation;
    return RONDO_OK;
}

static rondo_status make_own(struct gpu_inboxes *inboxes, const struct inbox_setup *setup,
                             const struct peer_access *access, struct allocation_info *info) {
    const struct gpu_peers *peers = setup->peers;
    uint8_t count = 0;
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (peer_access_holds(access, peer)) {
            info->places[peer] = count++;
        }
    }
    if (count == 0) {
        return RONDO_OK;
    }
    struct shared_allocation **own = &inboxes->in_process[peers->local_index];
    info->shared_bytes = setup->shared_bytes;
    info->bytes = count * setup->inbox_bytes + setup->shared_bytes;
    RETURN_IF_FAILED(allocate(own, setup->peers->context, info->bytes));
    info->address = (*own)->address;
    info->has_handle = cuda.ipc_export(&info->handle, info->address) == CU_SUCCESS;
    return RONDO_OK;
}

/* Returns where this rank's kernels find a peer's allocation, or 0 if they cannot reach it. */
static cu_address reach(struct gpu_inboxes *inboxes, const struct gpu_peers *peers, int peer,
                        const struct allocation_info *info) {
    cu_context context = peers->contexts[peer];
    if (!context) {
        cu_address address = 0;
        if (info->has_handle &&
            cuda.ipc_open(&address, info->handle, CU_IPC_ENABLE_PEER_ACCESS) == CU_SUCCESS) {
            inboxes->imported[peer] = address;
        }
        return inboxes->imported[peer];
    }
    if (context != peers->context) {
        const cu_result result = cuda.context_enable_peer(context, 0);
        if (result != CU_SUCCESS && result != CU_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            return 0;
        }
    }
    inboxes->in_process[peer] = retain(info->address);
    return inboxes->in_process[peer] ? info->address : 0;
}

static cu_address shared_part(cu_address start, const struct allocation_info *info) {
    return info->shared_bytes > 0 ? start + info->bytes - info->shared_bytes : 0;
}

static rondo_status open_on_devices(struct gpu_inboxes *inboxes, const struct inbox_setup *setup,
                                    struct peer_access *access) {
    const struct gpu_peers *peers = setup->peers;
    struct allocation_info own = {0};
    RETURN_IF_FAILED(make_own(inboxes, setup, access, &own));
    inboxes->shared[peers->local_index] = shared_part(own.address, &own);
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, setup->deadline, &own, sizeof own));
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (!peer_access_holds(access, peer)) {
            continue;
        }
        struct allocation_info theirs;
        gpu_peers_read(peers, peer, &theirs, sizeof theirs);
        const cu_address start = reach(inboxes, setup->peers, peer, &theirs);
        if (start) {
            inboxes->shared[peer] = shared_part(start, &theirs);
            inboxes->own[peer] = own.address + own.places[peer] * setup->inbox_bytes;
            inboxes->theirs[peer] = start + theirs.places[peers->local_index] * setup->inbox_bytes;
        } else {
            access->causes[peer] = HOST_CAUSE_NOT_MAPPED;
        }
    }
    RETURN_IF_FAILED(peer_access_agree(access));
    const struct probe_setup probe_setup = {.kernel = setup->probe,
                                            .own = inboxes->own,
                                            .theirs = inboxes->theirs,
                                            .inbox_bytes = setup->inbox_bytes,
                                            .allocation = own.address,
                                            .allocation_bytes = own.bytes};
    return probe_run(&inboxes->probe, &probe_setup, access);
}

/* A pair's two inboxes lie side by side in the file, the lower rank's first. */
static rondo_status open_on_host(struct gpu_inboxes *inboxes, const struct inbox_setup *setup,
                                 int peer) {
    const int own = setup->peers->local_index;
    const size_t lower = (size_t)MIN(own, peer);
    const size_t higher = (size_t)MAX(own, peer);
    const size_t pair = higher * (higher - 1) / 2 + lower;
    const size_t pair_bytes = 2 * setup->inbox_bytes;
    struct pinned *pinned = &inboxes->on_host[peer];
    RETURN_IF_FAILED(
        pinned_open(pinned, setup->file, setup->offset + pair * pair_bytes, pair_bytes));
    const cu_address second = pinned->address + setup->inbox_bytes;
    inboxes->own[peer] = own < peer ? pinned->address : second;
    inboxes->theirs[peer] = own < peer ? second : pinned->address;
    return RONDO_OK;
}

rondo_status gpu_inboxes_open(struct gpu_inboxes *inboxes, const struct inbox_setup *setup) {
    const struct gpu_peers *peers = setup->peers;
    struct peer_access access;
    RETURN_IF_FAILED(
        peer_access_plan(&access, setup->peers, setup->deadline, setup->settings, setup->ordinal));
    RETURN_IF_FAILED(open_on_devices(inboxes, setup, &access));
    peer_access_report(&access);

    /* Device memory of a pair that has failed stays until the close: a free could hold up calls. */
    inboxes->all_have_peer_access = access.is_universal;
    for (int peer = 0; peer < peers->local_count; peer++) {
        inboxes->shared[peer] = access.is_universal ? inboxes->shared[peer] : 0;
        inboxes->paths[peer] = access.paths[peer];
        inboxes->causes[peer] = access.causes[peer];
        if (access.paths[peer] == GPU_PATH_HOST) {
            RETURN_IF_FAILED(open_on_host(inboxes, setup, peer));
        }
    }
    return RONDO_OK;
}

void gpu_inboxes_close(struct gpu_inboxes *inboxes) {
    probe_close(&inboxes->probe);
    for (int peer = 0; peer < GPU_MAX_RANKS; peer++) {
        if (inboxes->imported[peer]) {
            cuda.ipc_close(inboxes->imported[peer]);
        } else if (inboxes->in_process[peer]) {
            release(inboxes->in_process[peer]);
        }
        pinned_close(&inboxes->on_host[peer]);
    }
}

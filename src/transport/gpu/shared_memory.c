#include "transport/gpu/shared_memory.h"

#include "bootstrap/all_gather.h"
#include "gpu/device.h"
#include "transport/gpu/memory.h"

#include <stdlib.h>

/* A mapping keeps another process's allocation alive. Within a process, the count of users does. */
struct counted_allocation {
    cu_context context;
    cu_address address;
    int users;
    TAILQ_ENTRY(counted_allocation) in_all;
};

/* What a rank tells its peers. */
struct allocation_info {
    cu_address address;
    uint64_t writers;
    cu_ipc_handle handle;
    bool has_handle;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, counted_allocation) allocations = TAILQ_HEAD_INITIALIZER(allocations);

static struct counted_allocation *retain(cu_address address) {
    pthread_mutex_lock(&lock);
    struct counted_allocation *allocation = TAILQ_FIRST(&allocations);
    while (allocation && allocation->address != address) {
        allocation = TAILQ_NEXT(allocation, in_all);
    }
    if (allocation) {
        allocation->users++;
    }
    pthread_mutex_unlock(&lock);
    return allocation;
}

static void release(struct counted_allocation *allocation) {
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

rondo_status shared_memory_allocate(struct shared_memory *memory, const struct gpu_peers *peers) {
    if (memory->bytes == 0) {
        return RONDO_OK;
    }
    struct counted_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation) {
        return fail_no_memory("a communicator");
    }
    const rondo_status status = device_memory_alloc(&allocation->address, memory->bytes);
    if (status != RONDO_OK) {
        free(allocation);
        return status;
    }
    allocation->context = peers->context;
    allocation->users = 1;
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_HEAD(&allocations, allocation, in_all);
    pthread_mutex_unlock(&lock);
    memory->in_process[peers->local_index] = allocation;
    memory->starts[peers->local_index] = allocation->address;
    return RONDO_OK;
}

/* Returns where this rank's kernels find a peer's allocation, or 0 if they cannot reach it. */
static cu_address reach(struct shared_memory *memory, const struct gpu_peers *peers, int peer,
                        const struct allocation_info *info) {
    cu_context context = peers->contexts[peer];
    if (!context) {
        cu_address address;
        const bool is_mapped =
            info->has_handle &&
            cuda.ipc_open(&address, info->handle, CU_IPC_ENABLE_PEER_ACCESS) == CU_SUCCESS;
        return is_mapped ? address : 0;
    }
    if (context != peers->context) {
        const cu_result result = cuda.context_enable_peer(context, 0);
        if (result != CU_SUCCESS && result != CU_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            return 0;
        }
    }
    memory->in_process[peer] = retain(info->address);
    return memory->in_process[peer] ? info->address : 0;
}

rondo_status shared_memory_exchange(struct shared_memory *memory, const struct gpu_peers *peers,
                                    struct deadline *deadline) {
    const int self = peers->local_index;
    struct allocation_info own = {.address = memory->starts[self],
                                  .writers = memory->writers[self]};
    own.has_handle = own.address && cuda.ipc_export(&own.handle, own.address) == CU_SUCCESS;
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, deadline, &own, sizeof own));
    for (int peer = 0; peer < peers->local_count; peer++) {
        struct allocation_info theirs;
        gpu_peers_read(peers, peer, &theirs, sizeof theirs);
        memory->writers[peer] = theirs.writers;
        if (peer != self && (theirs.writers >> self & 1)) {
            memory->starts[peer] = reach(memory, peers, peer, &theirs);
        }
    }
    return RONDO_OK;
}

static void let_go(struct shared_memory *memory, int rank) {
    if (memory->in_process[rank]) {
        release(memory->in_process[rank]);
    } else if (memory->starts[rank]) {
        cuda.ipc_close(memory->starts[rank]);
    }
    memory->in_process[rank] = NULL;
    memory->starts[rank] = 0;
}

void shared_memory_unmap_peers(struct shared_memory *memory, const struct gpu_peers *peers) {
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (peer != peers->local_index) {
            let_go(memory, peer);
        }
    }
}

void shared_memory_free(struct shared_memory *memory, const struct gpu_peers *peers) {
    shared_memory_unmap_peers(memory, peers);
    let_go(memory, peers->local_index);
}

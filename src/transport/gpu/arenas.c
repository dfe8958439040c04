#include "transport/gpu/arenas.h"

#include "bootstrap/all_gather.h"
#include "gpu/device.h"
#include "util/log.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A mapping keeps another process's arena alive. Within a process, this count does. */
struct device_arena {
    cu_context context;
    cu_address address;
    int users;
    TAILQ_ENTRY(device_arena) in_all;
};

struct arena_info {
    cu_address address;
    cu_ipc_handle handle;
    bool has_handle;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, device_arena) device_arenas = TAILQ_HEAD_INITIALIZER(device_arenas);

rondo_status pinned_open(struct pinned *pinned, int file, size_t offset, size_t bytes) {
    /* Shared even when fresh, so that a fork cannot move the pages from under the GPU. */
    const int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, file, (off_t)offset);
    if (memory == MAP_FAILED) {
        return fail_errno("cannot map %zu bytes to pin", bytes);
    }
    const cu_result result = cuda.host_register(memory, bytes, CU_HOST_PORTABLE_AND_MAPPED);
    if (result != CU_SUCCESS) {
        munmap(memory, bytes);
        return fail(RONDO_ERROR_CUDA, "cannot pin %zu bytes of host memory: %s", bytes,
                    cuda_error_text(result));
    }
    *pinned = (struct pinned){.memory = memory, .bytes = bytes};
    RETURN_IF_CUDA_FAILED(cuda.host_address(&pinned->address, memory, 0));
    return RONDO_OK;
}

void pinned_close(struct pinned *pinned) {
    if (pinned->memory) {
        cuda.host_unregister(pinned->memory);
        munmap(pinned->memory, pinned->bytes);
        pinned->memory = NULL;
    }
}

rondo_status device_memory_alloc(cu_address *address, size_t bytes, size_t zeroed_bytes) {
    cu_result result = cuda.alloc(address, bytes);
    if (result != CU_SUCCESS) {
        return fail(RONDO_ERROR_CUDA, "cannot allocate %zu bytes of device memory: %s", bytes,
                    cuda_error_text(result));
    }
    cu_stream stream;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&stream, CU_STREAM_NONBLOCKING));
    result = cuda.fill_async(*address, 0, zeroed_bytes, stream);
    if (result == CU_SUCCESS) {
        result = cuda.stream_synchronize(stream);
    }
    cuda.stream_destroy(stream);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot clear device memory");
}

static struct device_arena *retain(cu_address address) {
    pthread_mutex_lock(&lock);
    struct device_arena *arena = TAILQ_FIRST(&device_arenas);
    while (arena && arena->address != address) {
        arena = TAILQ_NEXT(arena, in_all);
    }
    if (arena) {
        arena->users++;
    }
    pthread_mutex_unlock(&lock);
    return arena;
}

static void release(struct device_arena *arena) {
    pthread_mutex_lock(&lock);
    const bool is_last = --arena->users == 0;
    if (is_last) {
        TAILQ_REMOVE(&device_arenas, arena, in_all);
    }
    pthread_mutex_unlock(&lock);
    if (is_last) {
        const struct saved_context saved = context_enter(arena->context);
        cuda.free(arena->address);
        context_leave(saved);
        free(arena);
    }
}

static void close_arenas(struct remains *remains) {
    struct arenas *arenas = (struct arenas *)remains;
    for (int rank = 0; rank < GPU_MAX_RANKS; rank++) {
        if (arenas->imported[rank]) {
            cuda.ipc_close(arenas->imported[rank]);
        } else if (arenas->in_process[rank]) {
            release(arenas->in_process[rank]);
        }
    }
    pinned_close(&arenas->on_host);
    free(arenas);
}

static rondo_status make_empty(struct arenas **arenas, const struct gpu_peers *peers) {
    *arenas = calloc(1, sizeof **arenas);
    if (!*arenas) {
        return fail_no_memory("a communicator");
    }
    (*arenas)->remains.context = peers->context;
    (*arenas)->remains.release = close_arenas;
    return RONDO_OK;
}

static rondo_status allocate_own(struct arenas *arenas, const struct gpu_peers *peers, size_t bytes,
                                 size_t zeroed_bytes) {
    struct device_arena *own = calloc(1, sizeof *own);
    if (!own) {
        return fail_no_memory("a communicator");
    }
    own->context = peers->context;
    own->users = 1;
    arenas->in_process[peers->peer_table->rank] = own;
    const rondo_status status = device_memory_alloc(&own->address, bytes, zeroed_bytes);
    arenas->addresses[peers->peer_table->rank] = own->address;
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_HEAD(&device_arenas, own, in_all);
    pthread_mutex_unlock(&lock);
    return status;
}

static bool reach(struct arenas *arenas, const struct gpu_peers *peers, int rank) {
    struct arena_info info;
    all_gather_read(peers->peer_table, rank, &info, sizeof info);
    cu_context context = peers->contexts[rank];
    if (!context) {
        const bool is_open =
            info.has_handle && cuda.ipc_open(&arenas->addresses[rank], info.handle,
                                             CU_IPC_ENABLE_PEER_ACCESS) == CU_SUCCESS;
        arenas->imported[rank] = is_open ? arenas->addresses[rank] : 0;
        return is_open;
    }
    if (context != peers->context) {
        const cu_result result = cuda.context_enable_peer(context, 0);
        if (result != CU_SUCCESS && result != CU_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            return false;
        }
    }
    arenas->addresses[rank] = info.address;
    arenas->in_process[rank] = retain(info.address);
    return arenas->in_process[rank] != NULL;
}

rondo_status arenas_open_on_device(struct arenas **arenas, const struct gpu_peers *peers,
                                   struct deadline *deadline, size_t bytes, size_t zeroed_bytes) {
    const struct peer_table *peer_table = peers->peer_table;
    RETURN_IF_FAILED(make_empty(arenas, peers));
    RETURN_IF_FAILED(allocate_own(*arenas, peers, bytes, zeroed_bytes));
    struct arena_info own = {.address = (*arenas)->addresses[peer_table->rank]};
    own.has_handle = cuda.ipc_export(&own.handle, own.address) == CU_SUCCESS;
    RETURN_IF_FAILED(all_gather_run(peer_table, deadline, &own, sizeof own));

    bool reached = true;
    for (int rank = 0; reached && rank < peer_table->rank_count; rank++) {
        reached = rank == peer_table->rank || reach(*arenas, peers, rank);
        if (!reached) {
            log_info("rank %d has no peer access to rank %d, so all ranks use pinned host memory",
                     peer_table->rank, rank);
        }
    }
    (*arenas)->are_reachable = reached;
    return gpu_peers_agree(peers, deadline, &(*arenas)->are_reachable);
}

rondo_status arenas_open_on_host(struct arenas **arenas, const struct gpu_peers *peers, int file,
                                 size_t offset, size_t bytes) {
    const size_t rank_count = (size_t)peers->peer_table->rank_count;
    RETURN_IF_FAILED(*arenas ? RONDO_OK : make_empty(arenas, peers));
    RETURN_IF_FAILED(pinned_open(&(*arenas)->on_host, file, offset, rank_count * bytes));
    for (size_t rank = 0; rank < rank_count; rank++) {
        (*arenas)->addresses[rank] = (*arenas)->on_host.address + rank * bytes;
    }
    return RONDO_OK;
}

#include "mem/gpu_heap.h"

#include "util/log.h"
#include "util/timeouts.h"

#include <pthread.h>
#include <stdlib.h>

/*
 * Programs count on a free to wait for their streams, but unmapping waits for nothing, and
 * cuCtxSynchronize would spoil any capture that is under way. So virtual memory comes with one byte
 * of plain memory, and freeing that does the waiting.
 */
struct gpu_allocation {
    struct gpu_device device;
    cu_address plain;
    struct virtual_memory virtual; /* if its address is 0, `plain` is all of the memory */
    int adoptions; /* by windows, if the program has made it; it then has no `plain` */
    TAILQ_ENTRY(gpu_allocation) in_all;
};

/* No driver call is made under this one. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, gpu_allocation) allocations = TAILQ_HEAD_INITIALIZER(allocations);

static pthread_mutex_t watchers_lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, gpu_heap_watcher) watchers = TAILQ_HEAD_INITIALIZER(watchers);

static cu_address address_of(const struct gpu_allocation *allocation) {
    return allocation->virtual.address ? allocation->virtual.address : allocation->plain;
}

static cu_result allocate(struct gpu_allocation *allocation, size_t bytes) {
    const int ordinal = allocation->device.ordinal;
    cu_result result = virtual_memory_create(&allocation->virtual, ordinal, bytes);
    if (result != CU_SUCCESS) {
        log_once(LOG_INFO, "GPU %d gives no virtual memory, so peers cannot map it: %s", ordinal,
                 cuda_error_text(result));
        return cuda.alloc(&allocation->plain, bytes);
    }
    virtual_memory_open_to_peers(&allocation->virtual, ordinal);
    result = cuda.alloc(&allocation->plain, 1);
    if (result != CU_SUCCESS) {
        virtual_memory_destroy(&allocation->virtual);
    }
    return result;
}

rondo_status gpu_heap_alloc(const struct gpu_device *device, size_t bytes, void **memory) {
    struct gpu_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation) {
        return fail_no_memory("an allocation");
    }
    allocation->device = *device;
    const struct saved_context saved = context_enter(device->context);
    const cu_result result = allocate(allocation, bytes);
    context_leave(saved);
    if (result != CU_SUCCESS) {
        free(allocation);
        return fail(RONDO_ERROR_CUDA, "cannot allocate %zu bytes on GPU %d: %s", bytes,
                    device->ordinal, cuda_error_text(result));
    }
    *memory = cuda_pointer(address_of(allocation));
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_HEAD(&allocations, allocation, in_all);
    pthread_mutex_unlock(&lock);
    return RONDO_OK;
}

static struct gpu_allocation *take(cu_address address) {
    pthread_mutex_lock(&lock);
    struct gpu_allocation *allocation = TAILQ_FIRST(&allocations);
    while (allocation && (address_of(allocation) != address || allocation->adoptions > 0)) {
        allocation = TAILQ_NEXT(allocation, in_all);
    }
    if (allocation) {
        TAILQ_REMOVE(&allocations, allocation, in_all);
    }
    pthread_mutex_unlock(&lock);
    return allocation;
}

static void tell_watchers(const struct virtual_memory *memory) {
    const int64_t deadline = clock_now() + GPU_PEERS_UNMAP_WITHIN;
    pthread_mutex_lock(&watchers_lock);
    struct gpu_heap_watcher *watcher;
    TAILQ_FOREACH(watcher, &watchers, in_all) {
        watcher->on_free(watcher, memory, deadline);
    }
    pthread_mutex_unlock(&watchers_lock);
}

rondo_status gpu_heap_free(void *memory) {
    struct gpu_allocation *allocation = take(cuda_address(memory));
    if (!allocation) {
        return fail(RONDO_ERROR_ARGUMENT, "memory (ptr) was not allocated by Rondo");
    }
    const struct saved_context saved = context_enter(allocation->device.context);
    const cu_result result = cuda.free(allocation->plain);
    if (allocation->virtual.address) {
        tell_watchers(&allocation->virtual);
        virtual_memory_destroy(&allocation->virtual);
    }
    context_leave(saved);
    free(allocation);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot free memory (ptr)");
}

static bool holds(const struct virtual_memory *memory, cu_address buffer, size_t bytes) {
    const cu_address offset = buffer - memory->address;
    return offset < memory->bytes && bytes <= memory->bytes - offset;
}

/* It needs the lock. */
static struct gpu_allocation *find(cu_address buffer, size_t bytes, int ordinal) {
    struct gpu_allocation *allocation = TAILQ_FIRST(&allocations);
    while (allocation && !holds(&allocation->virtual, buffer, bytes)) {
        allocation = TAILQ_NEXT(allocation, in_all);
    }
    return allocation && allocation->device.ordinal == ordinal ? allocation : NULL;
}

const struct virtual_memory *gpu_heap_find(cu_address buffer, size_t bytes, int ordinal) {
    pthread_mutex_lock(&lock);
    const struct gpu_allocation *allocation = find(buffer, bytes, ordinal);
    pthread_mutex_unlock(&lock);
    return allocation ? &allocation->virtual : NULL;
}

bool gpu_heap_owns(cu_address address, int ordinal) {
    pthread_mutex_lock(&lock);
    const struct gpu_allocation *allocation = find(address, 1, ordinal);
    const bool owns = allocation && allocation->adoptions == 0;
    pthread_mutex_unlock(&lock);
    return owns;
}

/* ---- Memory that the program has made, for as long as it is in a window ---- */

static const char *retain(int ordinal, cu_address buffer, size_t bytes,
                          struct virtual_memory *memory) {
    struct pointer_info info;
    if (pointer_query(buffer, &info) != CU_SUCCESS || !info.is_on_one_gpu ||
        info.ordinal != ordinal) {
        return "its buffer is not in the memory of its GPU";
    }
    if (cuda.address_range(&memory->address, &memory->bytes, buffer) != CU_SUCCESS ||
        !holds(memory, buffer, bytes)) {
        return "its buffer does not lie in one allocation";
    }
    return cuda.virtual_retain(&memory->handle, cuda_pointer(buffer)) == CU_SUCCESS
               ? NULL
               : "its buffer is not virtual memory, such as that of rondo_mem_alloc (ncclMemAlloc)";
}

const char *gpu_heap_adopt(const struct gpu_device *device, cu_address buffer, size_t bytes,
                           struct virtual_memory *memory, struct gpu_allocation **adopted) {
    pthread_mutex_lock(&lock);
    struct gpu_allocation *allocation = find(buffer, bytes, device->ordinal);
    if (allocation) {
        *memory = allocation->virtual;
        *adopted = allocation->adoptions > 0 ? allocation : NULL;
        allocation->adoptions += allocation->adoptions > 0;
    }
    pthread_mutex_unlock(&lock);
    if (allocation) {
        return NULL;
    }
    allocation = malloc(sizeof *allocation);
    const char *trouble = allocation ? retain(device->ordinal, buffer, bytes, memory)
                                     : "its process is out of memory";
    if (trouble) {
        free(allocation);
        return trouble;
    }
    *allocation = (struct gpu_allocation){.device = *device, .virtual = *memory, .adoptions = 1};
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&allocations, allocation, in_all);
    pthread_mutex_unlock(&lock);
    *adopted = allocation;
    return NULL;
}

bool gpu_heap_disown(struct gpu_allocation *adopted) {
    pthread_mutex_lock(&lock);
    const bool is_last = --adopted->adoptions == 0;
    if (is_last) {
        TAILQ_REMOVE(&allocations, adopted, in_all);
    }
    pthread_mutex_unlock(&lock);
    return is_last;
}

void gpu_heap_release(struct gpu_allocation *adopted) {
    tell_watchers(&adopted->virtual);
    cuda.virtual_release(adopted->virtual.handle);
    free(adopted);
}

/* ---- Watchers ---- */

void gpu_heap_watch(struct gpu_heap_watcher *watcher) {
    pthread_mutex_lock(&watchers_lock);
    TAILQ_INSERT_HEAD(&watchers, watcher, in_all);
    pthread_mutex_unlock(&watchers_lock);
}

void gpu_heap_unwatch(struct gpu_heap_watcher *watcher) {
    pthread_mutex_lock(&watchers_lock);
    TAILQ_REMOVE(&watchers, watcher, in_all);
    pthread_mutex_unlock(&watchers_lock);
}

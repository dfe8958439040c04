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
    while (allocation && address_of(allocation) != address) {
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

const struct virtual_memory *gpu_heap_find(cu_address buffer, size_t bytes, int ordinal) {
    pthread_mutex_lock(&lock);
    const struct gpu_allocation *allocation = TAILQ_FIRST(&allocations);
    while (allocation && !holds(&allocation->virtual, buffer, bytes)) {
        allocation = TAILQ_NEXT(allocation, in_all);
    }
    pthread_mutex_unlock(&lock);
    return allocation && allocation->device.ordinal == ordinal ? &allocation->virtual : NULL;
}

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

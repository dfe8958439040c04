/* Device memory from rondo_mem_alloc. Where the GPU allows, it is virtual, so peers can map it. */
#pragma once

#include "gpu/device.h"
#include "gpu/virtual_memory.h"

#include <sys/queue.h>

rondo_status gpu_heap_alloc(const struct gpu_device *device, size_t bytes, void **memory);
rondo_status gpu_heap_free(void *memory);

/*
 * Finds the virtual memory on that GPU that holds all of a buffer, or gives NULL. It makes no
 * driver call. The result lasts until the watchers have been told that it is freed.
 */
const struct virtual_memory *gpu_heap_find(cu_address buffer, size_t bytes, int ordinal);

/* Whether the address lies in virtual memory from gpu_heap_alloc, which no other continues. */
bool gpu_heap_owns(cu_address address, int ordinal);

struct gpu_allocation;

/*
 * For a window, in the device's context: gives the virtual memory that holds a buffer, or says why
 * there is none. If the program has made that itself, it can be found from now on, and `*adopted`
 * is set.
 */
const char *gpu_heap_adopt(const struct gpu_device *device, cu_address buffer, size_t bytes,
                           struct virtual_memory *memory, struct gpu_allocation **adopted);

/* True for its last window. It can then not be found, and is released once streams have drained. */
bool gpu_heap_disown(struct gpu_allocation *adopted);
void gpu_heap_release(struct gpu_allocation *adopted);

/* Whoever lets peers map the memory has to get it back from them. */
struct gpu_heap_watcher {
    /* On the freeing thread, once the streams have drained. It may wait until `deadline`. */
    void (*on_free)(struct gpu_heap_watcher *watcher, const struct virtual_memory *memory,
                    int64_t deadline);
    TAILQ_ENTRY(gpu_heap_watcher) in_all;
};

/* Both wait for calls of `on_free` that are under way. */
void gpu_heap_watch(struct gpu_heap_watcher *watcher);
void gpu_heap_unwatch(struct gpu_heap_watcher *watcher);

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

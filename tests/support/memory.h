/* Buffers of every kind that a communicator takes. */
#pragma once

#include "rondo.h"

#include <stdbool.h>

enum memory {
    MEMORY_MALLOC,
    MEMORY_SHARED, /* from rondo_mem_alloc, on the host */
    /* The rest are for device communicators. */
    MEMORY_DEVICE,
    MEMORY_POOL,
    MEMORY_VIRTUAL,
    MEMORY_PINNED,
    MEMORY_MANAGED,
    MEMORY_GPU_HEAP,  /* from rondo_mem_alloc */
    MEMORY_EXPORTABLE /* virtual, and other processes can map it */
};

static inline bool memory_is_for_gpu(enum memory memory) {
    return memory >= MEMORY_DEVICE;
}

/* One allocation, handed out in parts. */
struct workspace {
    enum memory memory;
    char *base;
    size_t bytes;
    size_t used;
    rondo_stream stream; /* for its own copies */
};

struct workspace workspace_new(enum memory memory, size_t bytes);
void workspace_free(struct workspace *workspace);

/* Aligned to 256 bytes. Set `used` to 0 to start again. */
char *workspace_take(struct workspace *workspace, size_t bytes);

/* To or from ordinary memory. It is complete on return. */
void workspace_copy(const struct workspace *workspace, void *to, const void *from, size_t bytes);

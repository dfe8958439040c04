#include "support/memory.h"

#include "support/gpu.h"

#include <stdlib.h>
#include <string.h>

enum {
    VIRTUAL_GRANULE = 2 << 20,
    ATTACH_GLOBAL = 1
};

static size_t round_to(size_t bytes, size_t multiple) {
    return (bytes + multiple - 1) / multiple * multiple;
}

/* As PyTorch's expandable segments are made. */
static char *virtual_alloc(size_t bytes, bool is_exportable) {
    int device = 0;
    GPU(cuCtxGetDevice, &device);
    const struct {
        int pinned, handle_types, on_device, ordinal;
        uint64_t reserved[2];
    } properties = {.pinned = 1, .handle_types = is_exportable, .on_device = 1, .ordinal = device};
    const struct {
        int on_device, ordinal, read_and_write;
    } access = {.on_device = 1, .ordinal = device, .read_and_write = 3};
    char *base = NULL;
    uint64_t handle = 0;
    GPU(cuMemAddressReserve, &base, bytes, 0, 0, 0);
    GPU(cuMemCreate, &handle, bytes, &properties, 0);
    GPU(cuMemMap, base, bytes, 0, handle, 0);
    GPU(cuMemRelease, handle);
    GPU(cuMemSetAccess, base, bytes, &access, 1);
    return base;
}

struct workspace workspace_new(enum memory memory, size_t bytes) {
    struct workspace made = {.memory = memory, .bytes = round_to(bytes, VIRTUAL_GRANULE)};
    if (memory_is_for_gpu(memory)) {
        made.stream = gpu_stream_new();
    }
    switch (memory) {
    case MEMORY_MALLOC:
        made.base = aligned_alloc(256, made.bytes);
        break;
    case MEMORY_SHARED:
        CHECK_EQUAL(rondo_mem_alloc((void **)&made.base, made.bytes, RONDO_DEVICE_HOST), RONDO_OK);
        break;
    case MEMORY_GPU_HEAP:
        CHECK_EQUAL(rondo_mem_alloc((void **)&made.base, made.bytes, RONDO_DEVICE_AUTO), RONDO_OK);
        break;
    case MEMORY_DEVICE:
        GPU(cuMemAlloc_v2, &made.base, made.bytes);
        break;
    case MEMORY_POOL:
        GPU(cuMemAllocAsync, &made.base, made.bytes, made.stream);
        GPU(cuStreamSynchronize, made.stream);
        break;
    case MEMORY_VIRTUAL:
    case MEMORY_EXPORTABLE:
        made.base = virtual_alloc(made.bytes, memory == MEMORY_EXPORTABLE);
        break;
    case MEMORY_PINNED:
        GPU(cuMemAllocHost_v2, &made.base, made.bytes);
        break;
    case MEMORY_MANAGED:
        GPU(cuMemAllocManaged, &made.base, made.bytes, ATTACH_GLOBAL);
        break;
    }
    CHECK(made.base);
    return made;
}

void workspace_free(struct workspace *workspace) {
    if (workspace->memory == MEMORY_MALLOC) {
        free(workspace->base);
        return;
    }
    if (workspace->memory == MEMORY_SHARED) {
        CHECK_EQUAL(rondo_mem_free(workspace->base), RONDO_OK);
        return;
    }
    if (workspace->memory == MEMORY_VIRTUAL || workspace->memory == MEMORY_EXPORTABLE) {
        GPU(cuMemUnmap, workspace->base, workspace->bytes);
        GPU(cuMemAddressFree, workspace->base, workspace->bytes);
    } else if (workspace->memory == MEMORY_GPU_HEAP) {
        CHECK_EQUAL(rondo_mem_free(workspace->base), RONDO_OK);
    } else if (workspace->memory == MEMORY_PINNED) {
        GPU(cuMemFreeHost, workspace->base);
    } else {
        GPU(cuMemFree_v2, workspace->base);
    }
    GPU(cuStreamDestroy_v2, workspace->stream);
}

char *workspace_take(struct workspace *workspace, size_t bytes) {
    char *part = workspace->base + workspace->used;
    workspace->used += round_to(bytes, 256);
    CHECK_THAT(workspace->used <= workspace->bytes, "the workspace is too small");
    return part;
}

void workspace_copy(const struct workspace *workspace, void *to, const void *from, size_t bytes) {
    if (!memory_is_for_gpu(workspace->memory)) {
        memcpy(to, from, bytes);
    } else if (bytes > 0) {
        GPU(cuMemcpyAsync, to, from, bytes, workspace->stream);
        GPU(cuStreamSynchronize, workspace->stream);
    }
}

/* The public calls that allocate memory which peers read in place. */
#include "config/settings.h"
#include "gpu/device.h"
#include "mem/heap.h"
#include "util/status.h"

rondo_status rondo_mem_alloc(void **memory, size_t bytes, int device) {
    if (!memory) {
        return fail(RONDO_ERROR_ARGUMENT, "memory (ptr) is NULL");
    }
    if (bytes > PTRDIFF_MAX) {
        return fail(RONDO_ERROR_ARGUMENT, "bytes (size) is %zu, which is too large", bytes);
    }
    struct settings settings;
    struct gpu_device found;
    RETURN_IF_FAILED(settings_load(&settings));
    RETURN_IF_FAILED(gpu_device_find(device, &settings, &found));
    if (bytes == 0) {
        *memory = NULL;
        return RONDO_OK;
    }
    return found.ordinal == RONDO_DEVICE_HOST ? heap_alloc(bytes, memory)
                                              : gpu_memory_alloc(&found, bytes, memory);
}

rondo_status rondo_mem_free(void *memory) {
    if (!memory || heap_free(memory)) {
        return RONDO_OK;
    }
    return gpu_memory_free(memory);
}

/* Which GPU a rank is on. */
#ifndef RONDO_EXEC_CUDA_DEVICE_H
#define RONDO_EXEC_CUDA_DEVICE_H

#include "base/cuda_driver.h"
#include "base/settings.h"

struct gpu_device {
    int ordinal; /* or RONDO_DEVICE_HOST */
    cu_context context;
};

/* Whether RONDO_DEVICE_AUTO means a GPU. */
rondo_status gpu_is_available(const struct settings *settings, bool *available);

/* `requested` is a public `device` argument. Call it on the user's thread. */
rondo_status gpu_device_find(int requested, const struct settings *settings,
                             struct gpu_device *device);

rondo_status gpu_memory_alloc(const struct gpu_device *device, size_t bytes, void **memory);
rondo_status gpu_memory_free(void *memory);

#endif

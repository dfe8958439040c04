/* Which GPU a rank is on. */
#ifndef RONDO_GPU_DEVICE_H
#define RONDO_GPU_DEVICE_H

#include "config/settings.h"
#include "gpu/driver.h"

struct gpu_device {
    int ordinal; /* or RONDO_DEVICE_HOST */
    cu_context context;
};

/* 0 where RONDO_DEVICE_AUTO means the host. */
rondo_status gpu_count(const struct settings *settings, int *count);

/* `requested` is a public `device` argument. Call it on the user's thread. */
rondo_status gpu_device_find(int requested, const struct settings *settings,
                             struct gpu_device *device);

rondo_status gpu_memory_alloc(const struct gpu_device *device, size_t bytes, void **memory);
rondo_status gpu_memory_free(void *memory);

#endif

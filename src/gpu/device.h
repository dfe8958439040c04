/* Which GPU a rank is on, entering its context, and what the driver knows of a buffer. */
#pragma once

#include "config/settings.h"
#include "gpu/driver.h"

#include <stdbool.h>

struct gpu_device {
    int ordinal; /* or RONDO_DEVICE_HOST */
    cu_context context;
};

/* 0 where RONDO_DEVICE_AUTO means the host. */
rondo_status gpu_count(const struct settings *settings, int *count);

/* `requested` is a public `device` argument. Call it on the user's thread. */
rondo_status gpu_device_find(int requested, const struct settings *settings,
                             struct gpu_device *device);

/* What a thread had before context_enter, which surrounds driver calls, and gets back after it. */
struct saved_context {
    cu_context context;
    int capture_mode;
};

/* The relaxed mode keeps our calls from spoiling a graph that any thread is capturing. */
static inline struct saved_context context_enter(cu_context context) {
    struct saved_context saved = {.capture_mode = CU_CAPTURE_MODE_RELAXED};
    cuda.context_current(&saved.context);
    cuda.context_set(context);
    cuda.exchange_capture_mode(&saved.capture_mode);
    return saved;
}

static inline void context_leave(struct saved_context saved) {
    cuda.exchange_capture_mode(&saved.capture_mode);
    cuda.context_set(saved.context);
}

static inline cu_address cuda_address(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *cuda_pointer(cu_address address) {
    return (void *)(uintptr_t)address;
}

/* What the driver knows of a buffer. */
struct pointer_info {
    bool is_known;      /* else it is pageable memory, or none at all */
    bool is_on_one_gpu; /* neither pinned host memory nor managed */
    bool is_plain;      /* from cuMemAlloc, so no other allocation continues it */
    int ordinal;        /* of that GPU */
    cu_address address; /* by which kernels reach it */
    cu_address allocation_start;
    size_t allocation_bytes;
};

cu_result pointer_query(cu_address pointer, struct pointer_info *info);

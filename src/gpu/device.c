#include "gpu/device.h"

#include "gpu/context.h"
#include "util/util.h"

rondo_status gpu_count(const struct settings *settings, int *count) {
    *count = 0;
    return settings->device == DEVICE_CHOICE_HOST ? RONDO_OK : cuda_driver_load(count);
}

rondo_status gpu_device_find(int requested, const struct settings *settings,
                             struct gpu_device *device) {
    *device = (struct gpu_device){.ordinal = RONDO_DEVICE_HOST};
    if (requested == RONDO_DEVICE_HOST) {
        return RONDO_OK;
    }
    int device_count;
    RETURN_IF_FAILED(requested == RONDO_DEVICE_AUTO ? gpu_count(settings, &device_count)
                                                    : cuda_driver_load(&device_count));
    if (requested == RONDO_DEVICE_AUTO && device_count == 0) {
        return RONDO_OK;
    }
    if (requested < RONDO_DEVICE_AUTO || requested >= device_count) {
        return fail(RONDO_ERROR_ARGUMENT, "device is %d, but this process sees %d GPUs", requested,
                    device_count);
    }

    cu_context current = NULL;
    int current_ordinal = 0;
    RETURN_IF_CUDA_FAILED(cuda.context_current(&current));
    if (current) {
        RETURN_IF_CUDA_FAILED(cuda.context_device(&current_ordinal));
    }
    device->ordinal = requested == RONDO_DEVICE_AUTO ? current_ordinal : requested;
    device->context = current;
    if (!current || device->ordinal != current_ordinal) {
        /* Never released, as with CUDA's runtime: the user's memory lives in this context too. */
        RETURN_IF_CUDA_FAILED(cuda.primary_retain(&device->context, device->ordinal));
    }
    return RONDO_OK;
}

rondo_status gpu_memory_alloc(const struct gpu_device *device, size_t bytes, void **memory) {
    const struct context_visit visit = context_enter(device->context);
    cu_address address;
    const cu_result result = cuda.alloc(&address, bytes);
    context_leave(visit);
    if (result != CU_SUCCESS) {
        return fail(RONDO_ERROR_CUDA, "cannot allocate %zu bytes on GPU %d: %s", bytes,
                    device->ordinal, cuda_error_text(result));
    }
    *memory = cuda_pointer(address);
    return RONDO_OK;
}

rondo_status gpu_memory_free(void *memory) {
    cu_context context = NULL;
    if (cuda.pointer_attributes) {
        const int attributes[] = {CU_POINTER_CONTEXT};
        void *values[] = {(void *)&context};
        cuda.pointer_attributes(COUNT_OF(attributes), attributes, values, cuda_address(memory));
    }
    if (!context) {
        return fail(RONDO_ERROR_ARGUMENT, "memory (ptr) was not allocated by Rondo");
    }
    const struct context_visit visit = context_enter(context);
    const cu_result result = cuda.free(cuda_address(memory));
    context_leave(visit);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot free memory (ptr)");
}

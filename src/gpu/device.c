/* The CUDA driver: loading it, finding a rank's GPU, and what it knows of a buffer. */
#include "gpu/device.h"

#include "util/system.h"
#include "util/util.h"

#include <dlfcn.h>
#include <pthread.h>

_Static_assert(sizeof(cu_memory_op) == 48, "the driver's layout");

struct cuda_driver cuda;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static const char *missing_symbol;
static cu_result init_result;
static int found_devices;

#define SYMBOL_ROW(member, symbol, parameters) {#symbol, offsetof(struct cuda_driver, member)},

static const struct symbol symbols[] = {FOR_EACH_CUDA_FUNCTION(SYMBOL_ROW)};

static void load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        init_result = CU_ERROR_NO_DEVICE;
        return;
    }
    missing_symbol = symbols_bind(library, symbols, COUNT_OF(symbols), &cuda);
    if (!cuda.init || !cuda.device_count) {
        return;
    }
    init_result = cuda.init(0);
    if (init_result == CU_SUCCESS) {
        init_result = cuda.device_count(&found_devices);
    }
}

rondo_status cuda_driver_load(int *device_count) {
    pthread_once(&load_once, load);
    if (init_result == CU_ERROR_NO_DEVICE || init_result == CU_ERROR_STUB_LIBRARY) {
        *device_count = 0;
        return RONDO_OK;
    }
    if (missing_symbol) {
        return fail(RONDO_ERROR_CUDA,
                    "the CUDA driver lacks %s: Rondo needs one for CUDA 12 or later",
                    missing_symbol);
    }
    if (init_result != CU_SUCCESS) {
        return fail_cuda(init_result, "the CUDA driver did not start");
    }
    *device_count = found_devices;
    return RONDO_OK;
}

const char *cuda_error_text(cu_result result) {
    const char *text = NULL;
    if (!cuda.error_string || cuda.error_string(result, &text) != CU_SUCCESS) {
        return "unknown CUDA error";
    }
    return text;
}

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

cu_result pointer_query(cu_address pointer, struct pointer_info *info) {
    static const int attributes[] = {CU_POINTER_MEMORY_TYPE,    CU_POINTER_IS_MANAGED,
                                     CU_POINTER_IS_IPC_CAPABLE, CU_POINTER_DEVICE_ORDINAL,
                                     CU_POINTER_DEVICE_POINTER, CU_POINTER_RANGE_START,
                                     CU_POINTER_RANGE_SIZE};
    unsigned type = 0;
    unsigned is_managed = 0;
    unsigned is_ipc_capable = 0;
    *info = (struct pointer_info){0};
    void *values[] = {&type,
                      &is_managed,
                      &is_ipc_capable,
                      &info->ordinal,
                      &info->address,
                      &info->allocation_start,
                      &info->allocation_bytes};
    const cu_result result =
        cuda.pointer_attributes(COUNT_OF(attributes), attributes, values, pointer);
    info->is_known = type != 0;
    info->is_on_one_gpu = type == CU_MEMORY_DEVICE && !is_managed;
    info->is_plain = info->is_on_one_gpu && is_ipc_capable;
    if (type != CU_MEMORY_HOST || !info->address) {
        info->address = pointer;
    }
    return result;
}

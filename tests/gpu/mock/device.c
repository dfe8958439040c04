/* The mock's one device, with its context and its memory. */
#include "mock.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the driver's signatures */

struct allocation {
    cu_address start;
    size_t bytes;
    struct allocation *next;
};

static char the_context;
/* Else libc frees it when it reuses a detached thread's stack, which ThreadSanitizer misreads. */
static _Thread_local cu_context current __attribute__((tls_model("initial-exec")));
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation *allocations;

cu_result cuInit(unsigned flags) {
    return CU_SUCCESS;
}

cu_result cuDeviceGetCount(int *count) {
    *count = 1;
    return CU_SUCCESS;
}

cu_result cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute != CU_DEVICE_MPS_ENABLED || getenv("MOCK_UNDER_MPS");
    return CU_SUCCESS;
}

cu_result cuDeviceGetUuid_v2(cu_uuid *uuid, int device) {
    memset(uuid, 1, sizeof *uuid);
    return CU_SUCCESS;
}

cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device) {
    *context = (cu_context)&the_context;
    return CU_SUCCESS;
}

cu_result cuCtxGetCurrent(cu_context *context) {
    *context = current;
    return CU_SUCCESS;
}

cu_result cuCtxSetCurrent(cu_context context) {
    current = context;
    return CU_SUCCESS;
}

cu_result cuCtxGetDevice(int *device) {
    *device = 0;
    return CU_SUCCESS;
}

cu_result cuCtxGetId(cu_context context, unsigned long long *id) {
    *id = 1;
    return CU_SUCCESS;
}

cu_result cuModuleLoadData(cu_module *module, const void *image) {
    *module = NULL;
    return CU_SUCCESS;
}

/* Only some kernels get handles that can be launched. */
cu_result cuModuleGetFunction(cu_function *function, cu_module module, const char *name) {
    *function = strstr(name, "_ferry") ? (cu_function)&the_context : NULL;
    *function = strstr(name, "_stamp") ? MOCK_STAMP_KERNEL : *function;
    *function = strstr(name, "_reduce") ? MOCK_MEETING_KERNEL : *function;
    *function = strstr(name, "_copy") ? MOCK_COPY_KERNEL : *function;
    return CU_SUCCESS;
}

cu_result cuFuncGetAttribute(int *value, int attribute, cu_function function) {
    *value = 1;
    return CU_SUCCESS;
}

cu_result cuMemAlloc_v2(cu_address *address, size_t bytes) {
    struct allocation *made = malloc(sizeof *made);
    void *memory;
    if (!made || posix_memalign(&memory, 256, bytes) != 0) {
        abort();
    }
    *address = (uintptr_t)memory;
    pthread_mutex_lock(&lock);
    *made = (struct allocation){.start = *address, .bytes = bytes, .next = allocations};
    allocations = made;
    pthread_mutex_unlock(&lock);
    return CU_SUCCESS;
}

/* As in the driver, it waits for every stream. */
cu_result cuMemFree_v2(cu_address address) {
    mock_drain_streams();
    pthread_mutex_lock(&lock);
    struct allocation **place = &allocations;
    while ((*place)->start != address) {
        place = &(*place)->next;
    }
    struct allocation *freed = *place;
    *place = freed->next;
    pthread_mutex_unlock(&lock);
    free(freed);
    free(mock_pointer(address));
    return CU_SUCCESS;
}

cu_result cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    return CU_SUCCESS;
}

cu_result cuMemHostUnregister(void *memory) {
    mock_drain_streams();
    return CU_SUCCESS;
}

cu_result cuMemHostGetDevicePointer_v2(cu_address *address, void *memory, unsigned flags) {
    *address = (uintptr_t)memory;
    return CU_SUCCESS;
}

static void describe(const struct allocation *allocation, int attribute, void *value) {
    switch (attribute) {
    case CU_POINTER_CONTEXT:
        *(cu_context *)value = (cu_context)&the_context;
        break;
    case CU_POINTER_MEMORY_TYPE:
        *(unsigned *)value = CU_MEMORY_DEVICE;
        break;
    case CU_POINTER_IS_IPC_CAPABLE:
        *(unsigned *)value = 1;
        break;
    case CU_POINTER_RANGE_START:
        *(cu_address *)value = allocation->start;
        break;
    case CU_POINTER_RANGE_SIZE:
        *(size_t *)value = allocation->bytes;
        break;
    default:
        break;
    }
}

cu_result cuPointerGetAttributes(unsigned count, const int *attributes, void **values,
                                 cu_address address) {
    pthread_mutex_lock(&lock);
    for (const struct allocation *each = allocations; each; each = each->next) {
        for (unsigned i = 0; address - each->start < each->bytes && i < count; i++) {
            describe(each, attributes[i], values[i]);
        }
    }
    pthread_mutex_unlock(&lock);
    return CU_SUCCESS;
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

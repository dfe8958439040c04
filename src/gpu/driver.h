/*
 * The CUDA driver, loaded at run time. The few parts of its ABI that Rondo uses are declared here,
 * so that host code builds without the toolkit.
 */
#pragma once

#include "util/status.h"

#include <stddef.h>
#include <stdint.h>

typedef int cu_result;
typedef uint64_t cu_address;
typedef struct cu_context_handle *cu_context;
typedef struct cu_stream_handle *cu_stream;
typedef struct cu_event_handle *cu_event;
typedef struct cu_module_handle *cu_module;
typedef struct cu_function_handle *cu_function;
typedef struct cu_graph_handle *cu_graph;
typedef struct cu_graph_exec_handle *cu_graph_exec;

typedef struct {
    char bytes[16];
} cu_uuid;

typedef struct {
    char bytes[64];
} cu_ipc_handle;

/* CUstreamBatchMemOpParams, as a 32-bit wait or write. */
typedef struct {
    unsigned operation;
    cu_address address;
    uint64_t value;
    unsigned flags;
    uint64_t reserved[2];
} cu_memory_op;

/* CUmemLocation. */
struct cu_location {
    int type;
    int ordinal;
};

/* CUmemAllocationProp. */
struct cu_memory_properties {
    int type;
    int handle_types;
    struct cu_location location;
    void *windows_metadata;
    unsigned char compression;
    unsigned char is_rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
};

/* CUmemAccessDesc. */
struct cu_access {
    struct cu_location location;
    int flags;
};

enum {
    CU_SUCCESS = 0,
    CU_ERROR_OUT_OF_MEMORY = 2,
    CU_ERROR_STUB_LIBRARY = 34,
    CU_ERROR_NO_DEVICE = 100,
    CU_ERROR_NOT_READY = 600,
    CU_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    CU_ERROR_NOT_SUPPORTED = 801,

    CU_DEVICE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_PCI_BUS = 33,
    CU_DEVICE_PCI_DEVICE = 34,
    CU_DEVICE_PCI_DOMAIN = 50,
    CU_DEVICE_COMPUTE_MAJOR = 75,
    CU_DEVICE_COMPUTE_MINOR = 76,
    CU_DEVICE_HAS_VIRTUAL_MEMORY = 102,
    CU_DEVICE_EXPORTS_DESCRIPTORS = 103,
    CU_DEVICE_HAS_RDMA_ON_VIRTUAL_MEMORY = 110,
    CU_DEVICE_HAS_RDMA = 116,
    CU_DEVICE_MPS_ENABLED = 133,

    CU_POINTER_CONTEXT = 1,
    CU_POINTER_MEMORY_TYPE = 2,
    CU_POINTER_DEVICE_POINTER = 3,
    CU_POINTER_IS_MANAGED = 8,
    CU_POINTER_DEVICE_ORDINAL = 9,
    CU_POINTER_IS_IPC_CAPABLE = 10,
    CU_POINTER_RANGE_START = 11,
    CU_POINTER_RANGE_SIZE = 12,
    CU_MEMORY_HOST = 1,
    CU_MEMORY_DEVICE = 2,

    CU_ALLOCATION_PINNED = 1,
    CU_HANDLE_DESCRIPTOR = 1,
    CU_LOCATION_DEVICE = 1,
    CU_ACCESS_READ_WRITE = 3,
    CU_GRANULARITY_RECOMMENDED = 1,
    CU_RANGE_DMA_BUFFER = 1,

    CU_HOST_PORTABLE_AND_MAPPED = 3,
    CU_IPC_ENABLE_PEER_ACCESS = 1,
    CU_STREAM_LEGACY = 1,
    CU_STREAM_PER_THREAD = 2,
    CU_STREAM_NONBLOCKING = 1,
    CU_EVENT_NO_TIMING = 2,
    CU_EVENT_EXTERNAL = 1,
    CU_CAPTURE_ACTIVE = 1,
    CU_CAPTURE_MODE_THREAD_LOCAL = 1,
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_USER_OBJECT_NO_SYNC = 1,
    CU_USER_OBJECT_MOVE = 1,
    CU_MEMORY_OP_WAIT_32 = 1,
    CU_MEMORY_OP_WRITE_32 = 2,
    CU_WAIT_AT_LEAST = 0,
    CU_WAIT_EQUAL = 1,
    CU_LAUNCH_BUFFER = 1,
    CU_LAUNCH_BUFFER_BYTES = 2,
    CU_FUNCTION_REGISTER_COUNT = 4
};

/* Columns: member, symbol, parameters. */
#define FOR_EACH_CUDA_FUNCTION(X)                                                                  \
    X(init, cuInit, (unsigned flags))                                                              \
    X(driver_version, cuDriverGetVersion, (int *version))                                          \
    X(error_string, cuGetErrorString, (cu_result result, const char **text))                       \
    X(device_count, cuDeviceGetCount, (int *count))                                                \
    X(device_name, cuDeviceGetName, (char *name, int bytes, int device))                           \
    X(device_uuid, cuDeviceGetUuid_v2, (cu_uuid * uuid, int device))                               \
    X(device_memory, cuDeviceTotalMem_v2, (size_t * bytes, int device))                            \
    X(device_attribute, cuDeviceGetAttribute, (int *value, int attribute, int device))             \
    X(can_access_peer, cuDeviceCanAccessPeer, (int *can_access, int device, int peer))             \
    X(primary_retain, cuDevicePrimaryCtxRetain, (cu_context * context, int device))                \
    X(context_current, cuCtxGetCurrent, (cu_context * context))                                    \
    X(context_set, cuCtxSetCurrent, (cu_context context))                                          \
    X(context_device, cuCtxGetDevice, (int *device))                                               \
    X(context_id, cuCtxGetId, (cu_context context, unsigned long long *id))                        \
    X(context_enable_peer, cuCtxEnablePeerAccess, (cu_context peer, unsigned flags))               \
    X(module_load, cuModuleLoadData, (cu_module * module, const void *image))                      \
    X(module_function, cuModuleGetFunction,                                                        \
      (cu_function * function, cu_module module, const char *name))                                \
    X(function_attribute, cuFuncGetAttribute, (int *value, int attribute, cu_function function))   \
    X(launch, cuLaunchKernel,                                                                      \
      (cu_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,  \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, cu_stream stream,                \
       void **arguments, void **extra))                                                            \
    X(memory_info, cuMemGetInfo_v2, (size_t * free_bytes, size_t * total_bytes))                   \
    X(alloc, cuMemAlloc_v2, (cu_address * address, size_t bytes))                                  \
    X(free, cuMemFree_v2, (cu_address address))                                                    \
    X(alloc_async, cuMemAllocAsync, (cu_address * address, size_t bytes, cu_stream stream))        \
    X(free_async, cuMemFreeAsync, (cu_address address, cu_stream stream))                          \
    X(address_reserve, cuMemAddressReserve,                                                        \
      (cu_address * address, size_t bytes, size_t alignment, cu_address hint,                      \
       unsigned long long flags))                                                                  \
    X(address_free, cuMemAddressFree, (cu_address address, size_t bytes))                          \
    X(virtual_granularity, cuMemGetAllocationGranularity,                                          \
      (size_t * bytes, const struct cu_memory_properties *properties, int option))                 \
    X(virtual_create, cuMemCreate,                                                                 \
      (uint64_t * handle, size_t bytes, const struct cu_memory_properties *properties,             \
       unsigned long long flags))                                                                  \
    X(address_range, cuMemGetAddressRange_v2,                                                      \
      (cu_address * start, size_t * bytes, cu_address address))                                    \
    X(virtual_retain, cuMemRetainAllocationHandle, (uint64_t * handle, void *address))             \
    X(virtual_release, cuMemRelease, (uint64_t handle))                                            \
    X(virtual_map, cuMemMap,                                                                       \
      (cu_address address, size_t bytes, size_t offset, uint64_t handle,                           \
       unsigned long long flags))                                                                  \
    X(virtual_unmap, cuMemUnmap, (cu_address address, size_t bytes))                               \
    X(virtual_set_access, cuMemSetAccess,                                                          \
      (cu_address address, size_t bytes, const struct cu_access *access, size_t count))            \
    X(virtual_export, cuMemExportToShareableHandle,                                                \
      (void *shareable, uint64_t handle, int handle_type, unsigned long long flags))               \
    X(virtual_import, cuMemImportFromShareableHandle,                                              \
      (uint64_t * handle, void *shareable, int handle_type))                                       \
    X(range_export, cuMemGetHandleForAddressRange,                                                 \
      (void *handle, cu_address address, size_t bytes, int handle_type, unsigned long long flags)) \
    X(copy_async, cuMemcpyAsync, (cu_address to, cu_address from, size_t bytes, cu_stream stream)) \
    X(fill_async, cuMemsetD8Async,                                                                 \
      (cu_address to, unsigned char value, size_t bytes, cu_stream stream))                        \
    X(host_register, cuMemHostRegister_v2, (void *memory, size_t bytes, unsigned flags))           \
    X(host_unregister, cuMemHostUnregister, (void *memory))                                        \
    X(host_address, cuMemHostGetDevicePointer_v2,                                                  \
      (cu_address * address, void *memory, unsigned flags))                                        \
    X(pointer_attributes, cuPointerGetAttributes,                                                  \
      (unsigned count, const int *attributes, void **values, cu_address address))                  \
    X(ipc_export, cuIpcGetMemHandle, (cu_ipc_handle * handle, cu_address address))                 \
    X(ipc_open, cuIpcOpenMemHandle_v2,                                                             \
      (cu_address * address, cu_ipc_handle handle, unsigned flags))                                \
    X(ipc_close, cuIpcCloseMemHandle, (cu_address address))                                        \
    X(stream_create, cuStreamCreate, (cu_stream * stream, unsigned flags))                         \
    X(stream_destroy, cuStreamDestroy_v2, (cu_stream stream))                                      \
    X(stream_id, cuStreamGetId, (cu_stream stream, unsigned long long *id))                        \
    X(stream_query, cuStreamQuery, (cu_stream stream))                                             \
    X(stream_synchronize, cuStreamSynchronize, (cu_stream stream))                                 \
    X(stream_wait_event, cuStreamWaitEvent, (cu_stream stream, cu_event event, unsigned flags))    \
    X(stream_memory_ops, cuStreamBatchMemOp_v2,                                                    \
      (cu_stream stream, unsigned count, cu_memory_op *operations, unsigned flags))                \
    X(stream_capture_info, cuStreamGetCaptureInfo_v2,                                              \
      (cu_stream stream, int *state, uint64_t *id, void *graph, void *nodes, size_t *node_count))  \
    X(capture_begin, cuStreamBeginCapture_v2, (cu_stream stream, int mode))                        \
    X(capture_end, cuStreamEndCapture, (cu_stream stream, cu_graph * graph))                       \
    X(graph_instantiate, cuGraphInstantiateWithFlags,                                              \
      (cu_graph_exec * exec, cu_graph graph, unsigned long long flags))                            \
    X(graph_launch, cuGraphLaunch, (cu_graph_exec exec, cu_stream stream))                         \
    X(graph_exec_destroy, cuGraphExecDestroy, (cu_graph_exec exec))                                \
    X(graph_destroy, cuGraphDestroy, (cu_graph graph))                                             \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int *mode))                       \
    X(user_object_create, cuUserObjectCreate,                                                      \
      (void **object, void *data, void (*destroy)(void *), unsigned references, unsigned flags))   \
    X(graph_retain, cuGraphRetainUserObject,                                                       \
      (void *graph, void *object, unsigned references, unsigned flags))                            \
    X(event_create, cuEventCreate, (cu_event * event, unsigned flags))                             \
    X(event_destroy, cuEventDestroy_v2, (cu_event event))                                          \
    X(event_query, cuEventQuery, (cu_event event))                                                 \
    X(event_record, cuEventRecordWithFlags, (cu_event event, cu_stream stream, unsigned flags))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration */
#define CUDA_MEMBER(member, symbol, parameters) cu_result(*member) parameters;

struct cuda_driver {
    FOR_EACH_CUDA_FUNCTION(CUDA_MEMBER)
};

/* Usable once cuda_driver_load has found a device. */
extern struct cuda_driver cuda;

/* No driver, or no device, is not an error: the count is then 0. Any other failure is. */
rondo_status cuda_driver_load(int *device_count);

const char *cuda_error_text(cu_result result);

#define fail_cuda(result, what) fail(RONDO_ERROR_CUDA, "%s: %s", (what), cuda_error_text(result))

#define RETURN_IF_CUDA_FAILED(call)                                                                \
    do {                                                                                           \
        const cu_result result_of_call = (call);                                                   \
        if (result_of_call != CU_SUCCESS) {                                                        \
            return fail_cuda(result_of_call, #call);                                               \
        }                                                                                          \
    } while (0)

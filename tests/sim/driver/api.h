/* The functions and results of libcuda.so.1 that the simulator has. */
#pragma once

#include "gpu/driver.h"

enum {
    CU_ERROR_INVALID_VALUE = 1,
    CU_ERROR_NOT_INITIALIZED = 3,
    CU_ERROR_INVALID_DEVICE = 101,
    CU_ERROR_INVALID_IMAGE = 200,
    CU_ERROR_INVALID_CONTEXT = 201,
    CU_ERROR_PEER_ACCESS_UNSUPPORTED = 217,
    CU_ERROR_INVALID_HANDLE = 400,
    CU_ERROR_ILLEGAL_STATE = 401,
    CU_ERROR_NOT_FOUND = 500,
    CU_ERROR_ASSERT = 710,
    CU_ERROR_ALREADY_REGISTERED = 712,
    CU_ERROR_NOT_REGISTERED = 713,
    CU_ERROR_CAPTURE_UNSUPPORTED = 900,
    CU_ERROR_CAPTURE_INVALIDATED = 901,
    CU_ERROR_CAPTURE_ISOLATION = 905,
    CU_ERROR_CAPTURED_EVENT = 907
};

#pragma GCC visibility push(default)

/* Those that the library calls. */
#define DECLARE_CUDA_FUNCTION(member, symbol, parameters) cu_result symbol parameters;
FOR_EACH_CUDA_FUNCTION(DECLARE_CUDA_FUNCTION)

/* Those that only tests call. */
cu_result cuCtxSynchronize(void);
cu_result cuEventElapsedTime(float *milliseconds, cu_event start, cu_event end);
cu_result cuEventRecord(cu_event event, cu_stream stream);
cu_result cuEventSynchronize(cu_event event);
cu_result cuLaunchHostFunc(cu_stream stream, void (*function)(void *), void *data);
cu_result cuMemAllocHost_v2(void **memory, size_t bytes);
cu_result cuMemAllocManaged(cu_address *address, size_t bytes, unsigned flags);
cu_result cuMemFreeHost(void *memory);
cu_result cuMemsetD32Async(cu_address to, unsigned value, size_t count, cu_stream stream);

#pragma GCC visibility pop

#define RETURN_IF_ERROR(call)                                                                      \
    do {                                                                                           \
        const cu_result error_of_call = (call);                                                    \
        if (error_of_call != CU_SUCCESS) {                                                         \
            return error_of_call;                                                                  \
        }                                                                                          \
    } while (0)

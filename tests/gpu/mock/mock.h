/*
 * A stand-in for the CUDA driver, with just enough to run the ferry's tests without a GPU. Device
 * memory is host memory, a stream is a thread, and the kernels are C twins of the ferry's and the
 * stamp's. Those for one host only meet, and move no data.
 */
#pragma once

#include "gpu/driver.h"

enum {
    MOCK_ASSERTION_FAILED = 710,
    MOCK_NOT_SUPPORTED = 801
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration */
#define MOCK_DECLARATION(member, symbol, parameters) cu_result symbol parameters;
FOR_EACH_CUDA_FUNCTION(MOCK_DECLARATION)

/* Only tests call this. */
cu_result cuMemsetD32Async(cu_address to, unsigned value, size_t count, cu_stream stream);

static inline char *mock_pointer(cu_address address) {
    return (char *)(uintptr_t)address;
}

#define MOCK_STAMP_KERNEL ((cu_function)1)
#define MOCK_MEETING_KERNEL ((cu_function)2)
#define MOCK_COPY_KERNEL ((cu_function)3)

/* streams.c */
void mock_drain_streams(void);

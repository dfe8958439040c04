#include "support/gpu.h"

#include <dlfcn.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

enum {
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    NON_BLOCKING = 1,
    CAPTURE_GLOBAL = 0,
    MAPPED = 2,
    WAIT_FOR_VALUE = 1,
    PAGE_BYTES = 4096
};

driver_function *gpu_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) {
        test_skip("no GPU driver");
    }
    void *symbol = dlsym(driver, name);
    CHECK_THAT(symbol, "the driver lacks %s", name);
    driver_function *function;
    memcpy((void *)&function, (void *)&symbol, sizeof function);
    return function;
}

int count_gpus(void) {
    const int result = GPU_RESULT(cuInit, 0);
    if ((result == NO_DEVICE || result == STUB_LIBRARY) && !gpu_is_simulated()) {
        test_skip("no GPU");
    }
    CHECK_EQUAL(result, 0);
    int count = 0;
    GPU(cuDeviceGetCount, &count);
    return count;
}

int gpu_enter(int rank) {
    const int device = rank % count_gpus();
    void *context = NULL;
    GPU(cuDevicePrimaryCtxRetain, &context, device);
    GPU(cuCtxSetCurrent, context);
    return device;
}

bool gpu_is_simulated(void) {
    return getenv("SIM_MACHINE") != NULL;
}

bool is_full_run(void) {
    return !gpu_is_simulated() || getenv("TEST_LONG");
}

size_t full_or_brief(size_t full, size_t brief) {
    return is_full_run() ? full : brief;
}

rondo_stream gpu_stream_new(void) {
    /* Tests never destroy theirs, and LeakSanitizer is to report only the library's streams. */
    static _Atomic(rondo_stream) kept[1024];
    static atomic_size_t count;
    rondo_stream stream = NULL;
    GPU(cuStreamCreate, &stream, NON_BLOCKING);
    kept[count++ % LENGTH(kept)] = stream;
    return stream;
}

atomic_uint *gpu_stream_hold(rondo_stream stream) {
    static alignas(PAGE_BYTES) atomic_uint pages[16][PAGE_BYTES / sizeof(atomic_uint)];
    static atomic_size_t used;
    const size_t page = atomic_fetch_add(&used, 1);
    CHECK(page < sizeof pages / PAGE_BYTES);
    atomic_uint *flag = pages[page];
    struct {
        unsigned operation;
        uint64_t address;
        uint64_t value;
        uint64_t rest[3];
    } wait = {.operation = WAIT_FOR_VALUE, .value = 1};
    GPU(cuMemHostRegister_v2, flag, PAGE_BYTES, MAPPED);
    GPU(cuMemHostGetDevicePointer_v2, &wait.address, flag, 0);
    GPU(cuStreamBatchMemOp_v2, stream, 1, &wait, 0);
    return flag;
}

int gpu_attribute(enum gpu_attribute attribute) {
    int device = 0;
    int value = 0;
    GPU(cuCtxGetDevice, &device);
    GPU(cuDeviceGetAttribute, &value, attribute, device);
    return value;
}

size_t gpu_free_bytes(void) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    GPU(cuMemGetInfo_v2, &free_bytes, &total_bytes);
    return free_bytes;
}

void gpu_capture_begin(rondo_stream stream) {
    GPU(cuStreamBeginCapture_v2, stream, CAPTURE_GLOBAL);
}

void *gpu_capture_end(rondo_stream stream) {
    void *graph = NULL;
    void *executable = NULL;
    GPU(cuStreamEndCapture, stream, &graph);
    GPU(cuGraphInstantiateWithFlags, &executable, graph, 0);
    GPU(cuGraphDestroy, graph);
    return executable;
}

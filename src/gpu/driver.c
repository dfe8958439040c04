#include "gpu/driver.h"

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

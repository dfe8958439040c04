/* Launches a kernel of test_kernels.cu on the current GPU. One thread at a time may do so on each.
 */
#pragma once

#include "sim/machine.h"
#include "support/gpu.h"

static inline void launch_test_kernel(const char *name, unsigned blocks, unsigned threads,
                                      rondo_stream stream, void **arguments) {
    static void *modules[SIM_MOST_GPUS];
    int device = 0;
    void *kernel = NULL;
    GPU(cuCtxGetDevice, &device);
    if (!modules[device]) {
        GPU(cuModuleLoadData, &modules[device], "test_kernels.so");
    }
    GPU(cuModuleGetFunction, &kernel, modules[device], name);
    typedef int function(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                         unsigned, void *, void **, void **);
    function *launch_kernel = (function *)(void (*)(void))gpu_function("cuLaunchKernel");
    CHECK_EQUAL(launch_kernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, NULL), 0);
}

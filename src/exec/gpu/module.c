#include "exec/gpu/module.h"

#include "exec/gpu/kernels/kernel_image.h"
#include "transport/gpu/memory.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* It stays for as long as its context: unloading blocks, and graphs may hold its kernels. */
struct loaded_module {
    unsigned long long context_id;
    struct gpu_kernels kernels;
    struct loaded_module *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct loaded_module *modules;

static rondo_status find_kernel(cu_module module, const char *name, cu_function *function) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "ncclDevKernel_Rondo_%s", name);
    RETURN_IF_CUDA_FAILED(cuda.module_function(function, module, symbol));
    int registers; /* asking for it makes a lazy driver finish loading the kernel */
    RETURN_IF_CUDA_FAILED(
        cuda.function_attribute(&registers, CU_FUNCTION_REGISTER_COUNT, *function));
    return RONDO_OK;
}

static rondo_status load(struct gpu_kernels *kernels) {
    if (!gpu_kernel_image.data) {
        return fail(RONDO_ERROR_CUDA,
                    "this Rondo was built without nvcc, so it has no GPU kernels; "
                    "rebuild it, or set RONDO_DEVICE=host for host memory");
    }
    cu_module module;
    const cu_result result = cuda.module_load(&module, gpu_kernel_image.data);
    int version;
    if (result != CU_SUCCESS && cuda.driver_version(&version) == CU_SUCCESS &&
        version / 1000 < gpu_kernel_image.cuda_major_version) {
        return fail(
            RONDO_ERROR_CUDA,
            "the driver is too old: it is for CUDA %d.%d, and the kernels need one for CUDA "
            "%d. Upgrade it, or rebuild Rondo with an nvcc of the driver's version",
            version / 1000, version % 1000 / 10, gpu_kernel_image.cuda_major_version);
    }
    if (result != CU_SUCCESS) {
        return fail(RONDO_ERROR_CUDA, "cannot load the kernels, which were built for %s: %s",
                    gpu_kernel_image.architectures, cuda_error_text(result));
    }
    RETURN_IF_FAILED(find_kernel(module, "run", &kernels->run));
    RETURN_IF_FAILED(find_kernel(module, "upload", &kernels->upload));
    RETURN_IF_FAILED(find_kernel(module, "probe", &kernels->probe));
    RETURN_IF_FAILED(find_kernel(module, "stamp", &kernels->stamp));
    RETURN_IF_FAILED(find_kernel(module, "put", &kernels->put));
    RETURN_IF_FAILED(find_kernel(module, "wait", &kernels->wait));
    RETURN_IF_FAILED(find_kernel(module, "land", &kernels->land));
    const size_t two_words = 2 * sizeof(uint32_t);
    RETURN_IF_FAILED(device_memory_alloc(&kernels->failures, two_words));
    kernels->landing_lock = kernels->failures + sizeof(uint32_t);
    return device_memory_clear(kernels->failures, two_words);
}

static rondo_status find_or_load(unsigned long long context_id, struct gpu_kernels *kernels) {
    for (const struct loaded_module *module = modules; module; module = module->next) {
        if (module->context_id == context_id) {
            *kernels = module->kernels;
            return RONDO_OK;
        }
    }
    RETURN_IF_FAILED(load(kernels));
    struct loaded_module *module = malloc(sizeof *module);
    if (!module) {
        return fail_no_memory("the kernels");
    }
    *module =
        (struct loaded_module){.context_id = context_id, .kernels = *kernels, .next = modules};
    modules = module;
    return RONDO_OK;
}

rondo_status gpu_kernels_load(cu_context context, struct gpu_kernels *kernels) {
    unsigned long long context_id;
    RETURN_IF_CUDA_FAILED(cuda.context_id(context, &context_id));
    pthread_mutex_lock(&lock);
    const rondo_status status = find_or_load(context_id, kernels);
    pthread_mutex_unlock(&lock);
    return status;
}

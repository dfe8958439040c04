/*
 * Loading kernels and launching them. A module is a shared library beside this one. An image that
 * ends in ".so" names it, and any other, such as the library's fat binary, stands for Rondo's own.
 */
#include "sim/call_counts.h"
#include "sim/driver/graphs.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum {
    MOST_ARGUMENT_BYTES = 4096,
    ARGUMENT_ALIGNMENT = 16,
    REGISTERS_PER_THREAD = 64
};

static cu_module modules;

static void *open_library(const char *image) {
    Dl_info own;
    dladdr((void *)&modules, &own);
    const char *suffix = strrchr(image, '.');
    const char *name = suffix && strcmp(suffix, ".so") == 0 ? image : "rondo_kernels.so";
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(own.dli_fname, '/') - own.dli_fname),
             own.dli_fname, name);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        sim_fail("%s", dlerror());
    }
    return library;
}

static int measure(struct dl_phdr_info *info, size_t info_bytes, void *argument) {
    (void)info_bytes;
    cu_module module = argument;
    for (int i = 0; info->dlpi_addr == module->start && i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &info->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD) {
            module->bytes = MAX(module->bytes, segment->p_vaddr + segment->p_memsz);
        } else if (segment->p_type == PT_TLS) {
            module->shared_bytes = segment->p_memsz;
        }
    }
    return 0;
}

/* As in CUDA, it waits for every stream. */
cu_result cuModuleLoadData(cu_module *module, const void *image) {
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    if (description->driver_version < 1000 * SIM_CUDA_MAJOR) {
        return CU_ERROR_INVALID_IMAGE;
    }
    cu_module made = allocate(sizeof *made);
    made->context = context;
    made->library = open_library(image);
    const struct sim_kernel *kernels = dlsym(made->library, "sim_kernels");
    Dl_info info;
    dladdr(kernels, &info);
    made->start = (uintptr_t)info.dli_fbase;
    dl_iterate_phdr(measure, made);

    size_t count = 0;
    while (kernels[count].name) {
        count++;
    }
    made->functions = allocate((count + 1) * sizeof *made->functions);
    for (size_t i = 0; i < count; i++) {
        made->functions[i] = (struct cu_function_handle){made, &kernels[i]};
    }
    LOCK_DRIVER();
    made->next = modules;
    modules = made;
    *module = made;
    return await_all_streams(context);
}

cu_result cuModuleGetFunction(cu_function *function, cu_module module, const char *name) {
    for (*function = module->functions; (*function)->kernel; ++*function) {
        if (strcmp((*function)->kernel->name, name) == 0) {
            return CU_SUCCESS;
        }
    }
    return CU_ERROR_NOT_FOUND;
}

cu_result cuFuncGetAttribute(int *value, int attribute, cu_function function) {
    *value = REGISTERS_PER_THREAD;
    return function && attribute == CU_FUNCTION_REGISTER_COUNT ? CU_SUCCESS
                                                               : CU_ERROR_NOT_SUPPORTED;
}

/* Blocks have one dimension, and no dynamic shared memory. */
cu_result cuLaunchKernel(cu_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_bytes, cu_stream stream, void **arguments, void **extra) {
    if (!grid_x || !grid_y || !grid_z || !block_x || block_x > SIM_THREADS_PER_SM) {
        return CU_ERROR_INVALID_VALUE;
    }
    if (block_y != 1 || block_z != 1 || shared_bytes != 0) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    struct work work = {.kind = COMMAND_KERNEL,
                        .launch = {function, {grid_x, grid_y, grid_z}, block_x, {0}}};
    char payload[MOST_ARGUMENT_BYTES];
    const size_t *sizes = function->kernel->parameter_bytes;
    /* A buffer may leave out the end of a kernel's only argument, which it then cannot read. */
    if (extra) {
        if (arguments || extra[0] != (void *)CU_LAUNCH_BUFFER ||
            extra[2] != (void *)CU_LAUNCH_BUFFER_BYTES || extra[4] || sizes[1] > 0 ||
            *(size_t *)extra[3] > sizes[0]) {
            return CU_ERROR_INVALID_VALUE;
        }
        work.payload_bytes = *(size_t *)extra[3];
        memcpy(payload, extra[1], work.payload_bytes);
    }
    for (int i = 0; !extra && i < SIM_MOST_PARAMETERS && sizes[i] > 0; i++) {
        const size_t offset = roundup(work.payload_bytes, ARGUMENT_ALIGNMENT);
        if (offset + sizes[i] > sizeof payload) {
            return CU_ERROR_INVALID_VALUE;
        }
        memcpy(payload + offset, arguments[i], sizes[i]);
        work.launch.argument_offsets[i] = offset;
        work.payload_bytes = offset + sizes[i];
    }
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    RETURN_IF_ERROR(stream_find(&stream));
    if (function->module->context != context || stream->context != context) {
        return CU_ERROR_INVALID_HANDLE;
    }
    count_launch(grid_x * grid_y * grid_z);
    return enqueue(stream, &work, payload);
}

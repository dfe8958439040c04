#include "transport/gpu/memory.h"

#include <sys/mman.h>

static rondo_status map_and_pin(struct pinned *pinned, int file, size_t offset, size_t bytes,
                                const struct locality *locality) {
    /* Shared even when fresh, so that a fork cannot move the pages from under the GPU. */
    const int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, file, (off_t)offset);
    if (memory == MAP_FAILED) {
        return fail_errno("cannot map %zu bytes to pin", bytes);
    }
    if (locality) {
        locality_place_memory(locality, memory, bytes);
    }
    const cu_result result = cuda.host_register(memory, bytes, CU_HOST_PORTABLE_AND_MAPPED);
    if (result != CU_SUCCESS) {
        munmap(memory, bytes);
        return fail(RONDO_ERROR_CUDA, "cannot pin %zu bytes of host memory: %s", bytes,
                    cuda_error_text(result));
    }
    *pinned = (struct pinned){.memory = memory, .bytes = bytes};
    RETURN_IF_CUDA_FAILED(cuda.host_address(&pinned->address, memory, 0));
    return RONDO_OK;
}

rondo_status pinned_open(struct pinned *pinned, int file, size_t offset, size_t bytes) {
    return map_and_pin(pinned, file, offset, bytes, NULL);
}

rondo_status pinned_open_near(struct pinned *pinned, const struct locality *locality,
                              size_t bytes) {
    return map_and_pin(pinned, -1, 0, bytes, locality);
}

void pinned_close(struct pinned *pinned) {
    if (pinned->memory) {
        cuda.host_unregister(pinned->memory);
        munmap(pinned->memory, pinned->bytes);
        pinned->memory = NULL;
    }
}

rondo_status device_memory_alloc(cu_address *address, size_t bytes) {
    const cu_result result = cuda.alloc(address, bytes);
    if (result != CU_SUCCESS) {
        *address = 0;
        return fail(RONDO_ERROR_CUDA, "cannot allocate %zu bytes of device memory: %s", bytes,
                    cuda_error_text(result));
    }
    return RONDO_OK;
}

/* Waits for what was enqueued with that result, and destroys the stream. */
static rondo_status finish(cu_stream stream, cu_result result, const char *what) {
    if (result == CU_SUCCESS) {
        result = cuda.stream_synchronize(stream);
    }
    cuda.stream_destroy(stream);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, what);
}

rondo_status device_memory_clear(cu_address address, size_t bytes) {
    cu_stream stream;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&stream, CU_STREAM_NONBLOCKING));
    return finish(stream, cuda.fill_async(address, 0, bytes, stream), "cannot clear device memory");
}

rondo_status device_memory_copy(cu_address to, cu_address from, size_t bytes) {
    cu_stream stream;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&stream, CU_STREAM_NONBLOCKING));
    return finish(stream, cuda.copy_async(to, from, bytes, stream), "cannot copy device memory");
}

#include "rondo/check/buffers.h"

#include "gpu/device.h"
#include "util/util.h"

#include <string.h>

static rondo_status allocate(const struct buffers *buffers, size_t bytes, char **buffer) {
    if (buffers->is_rondo_memory) {
        return rondo_mem_alloc((void **)buffer, bytes, buffers->device);
    }
    if (buffers->device == RONDO_DEVICE_HOST) {
        *buffer = malloc(bytes);
        return *buffer ? RONDO_OK : fail_no_memory("a buffer; --max-bytes makes it smaller");
    }
    cu_address address = 0;
    const cu_result result = cuda.alloc(&address, bytes);
    *buffer = cuda_pointer(address);
    return result == CU_SUCCESS ? RONDO_OK
                                : fail_cuda(result, "cannot allocate a buffer (see --max-bytes)");
}

static rondo_status release(const struct buffers *buffers, char **buffer) {
    char *memory = *buffer;
    *buffer = NULL;
    if (memory && buffers->is_rondo_memory) {
        return rondo_mem_free(memory);
    }
    if (buffers->device == RONDO_DEVICE_HOST) {
        free(memory);
    } else if (memory) {
        RETURN_IF_CUDA_FAILED(cuda.free(cuda_address(memory)));
    }
    return RONDO_OK;
}

rondo_status buffers_reserve(struct buffers *buffers, size_t bytes) {
    if (bytes <= buffers->capacity) {
        return RONDO_OK;
    }
    buffers->capacity = 0;
    RETURN_IF_FAILED(release(buffers, &buffers->input));
    RETURN_IF_FAILED(release(buffers, &buffers->output));
    RETURN_IF_FAILED(allocate(buffers, bytes, &buffers->input));
    RETURN_IF_FAILED(allocate(buffers, bytes, &buffers->output));
    buffers->capacity = bytes;
    return RONDO_OK;
}

static rondo_status begin_copy(const struct buffers *buffers, void *to, const void *from,
                               size_t bytes) {
    if (buffers->device == RONDO_DEVICE_HOST) {
        memcpy(to, from, bytes);
    } else {
        RETURN_IF_CUDA_FAILED(
            cuda.copy_async(cuda_address(to), cuda_address(from), bytes, buffers->stream));
    }
    return RONDO_OK;
}

static rondo_status finish_copies(const struct buffers *buffers) {
    if (buffers->device != RONDO_DEVICE_HOST) {
        RETURN_IF_CUDA_FAILED(cuda.stream_synchronize(buffers->stream));
    }
    return RONDO_OK;
}

rondo_status buffers_copy(const struct buffers *buffers, void *to, const void *from, size_t bytes) {
    RETURN_IF_FAILED(begin_copy(buffers, to, from, bytes));
    return finish_copies(buffers);
}

rondo_status buffers_fill(const struct buffers *buffers, char *buffer, size_t bytes,
                          const void *pattern, size_t period) {
    RETURN_IF_FAILED(begin_copy(buffers, buffer, pattern, min_size(bytes, period)));
    for (size_t done = period; done < bytes; done *= 2) {
        RETURN_IF_FAILED(begin_copy(buffers, buffer + done, buffer, min_size(done, bytes - done)));
    }
    return finish_copies(buffers);
}

static size_t first_difference(const char *found, size_t bytes, const char *pattern,
                               size_t period) {
    size_t offset = 0;
    while (offset + period <= bytes && memcmp(found + offset, pattern, period) == 0) {
        offset += period;
    }
    while (offset < bytes && found[offset] == pattern[offset % period]) {
        offset++;
    }
    return offset;
}

rondo_status buffers_compare(const struct buffers *buffers, const char *buffer, size_t bytes,
                             const void *pattern, size_t period, size_t *offset) {
    static char piece[4 * MIB];
    for (*offset = 0; *offset < bytes;) {
        const size_t length = min_size(round_down(sizeof piece, period), bytes - *offset);
        RETURN_IF_FAILED(buffers_copy(buffers, piece, buffer + *offset, length));
        const size_t equal_bytes = first_difference(piece, length, pattern, period);
        *offset += equal_bytes;
        if (equal_bytes < length) {
            break;
        }
    }
    return RONDO_OK;
}

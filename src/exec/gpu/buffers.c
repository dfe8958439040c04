/* The checks of a call's stream and buffers that only the driver can make. */
#include "exec/gpu/state.h"
#include "mem/gpu_heap.h"

#include <errno.h>
#include <unistd.h>

static rondo_status check_stream(const char *call, rondo_stream stream, bool *is_capturing) {
    int state = 0;
    const cu_result result = cuda.stream_capture_info(stream, &state, NULL, NULL, NULL, NULL);
    if (result != CU_SUCCESS || state > CU_CAPTURE_ACTIVE) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: stream cannot be used: %s", call,
                    result == CU_SUCCESS ? "its capture has failed" : cuda_error_text(result));
    }
    *is_capturing = state == CU_CAPTURE_ACTIVE;
    return RONDO_OK;
}

/* The kernel reads the "path" for us, and reports a bad address instead of faulting. */
static bool cpu_can_read(const void *memory) {
    return access(memory, F_OK) == 0 || errno != EFAULT;
}

static rondo_status check(const struct gpu_executor *executor, const char *call, const char *name,
                          const void *buffer, size_t bytes, bool is_capturing,
                          struct pointer_info *facts) {
    if (bytes == 0) {
        return RONDO_OK;
    }
    RETURN_IF_CUDA_FAILED(pointer_query(cuda_address(buffer), facts));
    /* Memory that a graph allocates does not exist until the graph runs. */
    if (!facts->is_known && !(is_capturing && !cpu_can_read(buffer))) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "%s: %s is pageable host memory, or not allocated. A device communicator needs "
                    "device, pinned or managed memory",
                    call, name);
    }
    if (facts->is_on_one_gpu && facts->ordinal != executor->ordinal) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s is on GPU %d, but comm is on GPU %d", call, name,
                    facts->ordinal, executor->ordinal);
    }
    const size_t room = facts->allocation_start + facts->allocation_bytes - facts->address;
    if (bytes > room && (facts->is_plain || gpu_heap_owns(facts->address, executor->ordinal))) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "%s: count needs %zu bytes of %s, but its allocation ends after %zu", call,
                    bytes, name, room);
    }
    return RONDO_OK;
}

static rondo_status check_operation(const struct gpu_executor *executor,
                                    struct operation *operation) {
    const char *call = operation_name(operation);
    bool is_capturing = false;
    RETURN_IF_FAILED(check_stream(call, operation->stream, &is_capturing));
    if (is_capturing) {
        peers_set_captured(executor->peer_table);
    }
    struct pointer_info input = {.address = cuda_address(operation->input)};
    struct pointer_info output = {.address = cuda_address(operation->output)};
    RETURN_IF_FAILED(check(executor, call, "input (sendbuff)", operation->input,
                           operation->input_bytes, is_capturing, &input));
    RETURN_IF_FAILED(check(executor, call, "output (recvbuff)", operation->output,
                           operation->output_bytes, is_capturing, &output));
    operation->input = cuda_pointer(input.address);
    operation->output = cuda_pointer(output.address);
    operation->is_uncaptured = !is_capturing;
    return RONDO_OK;
}

rondo_status gpu_check_operation(const struct gpu_executor *executor, struct operation *operation) {
    cu_context previous = context_switch(executor->peers.context);
    const rondo_status status = check_operation(executor, operation);
    context_switch_back(executor->peers.context, previous);
    return status;
}

rondo_status gpu_check_scalar(const struct gpu_executor *executor, const void *scalar,
                              rondo_type type, uint64_t *address) {
    const struct saved_context saved = context_enter(executor->peers.context);
    struct pointer_info facts = {0};
    const rondo_status status =
        check(executor, "premul_sum", "scalar", scalar, type_table[type].bytes, false, &facts);
    context_leave(saved);
    *address = facts.address;
    return status;
}

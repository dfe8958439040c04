/*
 * Users' buffers: whether kernels can use them, and whether peers read them in place or staged.
 * None is ever mapped into another context: its owner may free it unannounced, and the mapping
 * would keep the memory allocated.
 */
#include "exec/gpu/state.h"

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
    if (facts->is_plain && bytes > room) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "%s: count needs %zu bytes of %s, but its allocation ends after %zu", call,
                    bytes, name, room);
    }
    return RONDO_OK;
}

rondo_status gpu_check_operation(const struct gpu_executor *executor,
                                 const struct operation *operation) {
    const char *call = kind_table[operation->kind].name;
    const struct saved_context saved = context_enter(executor->peers.context);
    struct pointer_info facts;
    bool is_capturing = false;
    rondo_status status = check_stream(call, operation->stream, &is_capturing);
    if (status == RONDO_OK) {
        status = check(executor, call, "input (sendbuff)", operation->input, operation->input_bytes,
                       is_capturing, &facts);
    }
    if (status == RONDO_OK) {
        status = check(executor, call, "output (recvbuff)", operation->output,
                       operation->output_bytes, is_capturing, &facts);
    }
    if (is_capturing && !executor->ferry) {
        peers_set_captured(executor->peer_table);
    }
    context_leave(saved);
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

/* A collective is staged in its in-place form, except all-to-all, which has none. */
static size_t collective_room(const struct arena_layout *layout, enum kind kind) {
    return layout->collective_staging_bytes / (kind == KIND_ALL_TO_ALL ? 2 : 1);
}

static size_t collective_staging_offset(const struct gpu_executor *executor, enum kind kind,
                                        bool is_output, size_t chunk_stride) {
    const struct arena_layout *layout = &executor->layout;
    if (kind == KIND_ALL_TO_ALL) {
        return layout->collective_staging + is_output * collective_room(layout, kind);
    }
    const enum extent other = is_output ? kind_table[kind].input : kind_table[kind].output;
    const size_t first_chunk = other == EXTENT_COUNT_PER_RANK ? (size_t)executor->rank : 0;
    return layout->collective_staging + first_chunk * chunk_stride;
}

static size_t transfer_staging_offset(const struct gpu_executor *executor, int peer,
                                      bool is_output) {
    const struct arena_layout *layout = &executor->layout;
    const size_t other = (size_t)(peer - (peer > executor->rank));
    return layout->transfer_staging + (2 * other + is_output) * layout->transfer_staging_bytes;
}

static rondo_status place(const struct gpu_executor *executor, int lane, struct gpu_task *task,
                          bool is_output) {
    const struct operation *operation = task->operation;
    struct gpu_placement *placement = is_output ? &task->output : &task->input;
    *placement = (struct gpu_placement){0};
    if ((is_output ? operation->output_bytes : operation->input_bytes) == 0) {
        return RONDO_OK;
    }
    struct pointer_info facts;
    const void *buffer = is_output ? operation->output : operation->input;
    RETURN_IF_CUDA_FAILED(pointer_query(cuda_address(buffer), &facts));

    const size_t element_bytes = type_table[operation->type].bytes;
    const int peer = peer_of_lane(lane);
    struct gpu_buffer *shared = &placement->shared;
    placement->address = facts.address;
    shared->offset = facts.address;
    shared->chunk_stride = task->tiling.chunk_length * element_bytes;
    if (executor->staging == STAGING_NONE || task->is_eager || task->uses_trays ||
        peer == executor->rank) {
        return RONDO_OK;
    }
    shared->owner = (uint32_t)executor->rank;
    shared->chunk_stride = round_up(task->tiling.tile_length * element_bytes, CACHE_LINE);
    shared->offset = task->plan ? collective_staging_offset(executor, operation->kind, is_output,
                                                            shared->chunk_stride)
                                : transfer_staging_offset(executor, peer, is_output);
    shared->is_staged = true;
    return RONDO_OK;
}

/* A tile is what fits the staging space. */
rondo_status task_place(const struct gpu_executor *executor, int lane, struct gpu_task *task) {
    const struct operation *operation = task->operation;
    const struct arena_layout *layout = &executor->layout;
    const int chunk_count = task->plan ? task->plan->chunk_count : 1;
    const bool is_with_self = peer_of_lane(lane) == executor->rank;
    size_t longest_tile = SIZE_MAX;
    if (executor->staging != STAGING_NONE && !is_with_self) {
        const size_t room =
            task->plan ? collective_room(layout, operation->kind) : layout->transfer_staging_bytes;
        longest_tile = room / (size_t)chunk_count / type_table[operation->type].bytes;
    }
    task->tiling =
        tiling_for(operation->kind, operation->count, operation->type, chunk_count, longest_tile);
    task->is_eager = operation->kind == KIND_SEND && !is_with_self &&
                     operation->input_bytes <= layout->eager_slot_bytes;
    task->uses_trays = task_suits_trays(executor, task);
    RETURN_IF_FAILED(place(executor, lane, task, false));
    return place(executor, lane, task, true);
}

/* The driver's calls on streams and events, and those that put anything but kernels on a stream. */
#include "sim/driver/address_space.h"
#include "sim/driver/graphs.h"

enum {
    LARGEST_BUFFERED_COPY = 64 << 10
};

/* ---- Streams ---- */

/* Streams that wait for the legacy stream are not simulated. */
cu_result cuStreamCreate(cu_stream *stream, unsigned flags) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    if (flags != CU_STREAM_NONBLOCKING) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    *stream = stream_new(context);
    return CU_SUCCESS;
}

cu_result cuStreamDestroy_v2(cu_stream stream) {
    if ((uintptr_t)stream <= CU_STREAM_LEGACY) {
        return CU_ERROR_INVALID_HANDLE;
    }
    LOCK_DRIVER();
    RETURN_IF_ERROR(check_not_captured(stream));
    stream_destroy(stream);
    return CU_SUCCESS;
}

cu_result cuStreamGetId(cu_stream stream, unsigned long long *id) {
    RETURN_IF_ERROR(stream_find(&stream));
    *id = stream->id;
    return CU_SUCCESS;
}

cu_result cuStreamQuery(cu_stream stream) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    RETURN_IF_ERROR(check_not_captured(stream));
    RETURN_IF_ERROR(check_allowed_during_capture());
    RETURN_IF_ERROR(stream->context->error);
    return TAILQ_EMPTY(&stream->commands) ? CU_SUCCESS : CU_ERROR_NOT_READY;
}

cu_result cuStreamSynchronize(cu_stream stream) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    RETURN_IF_ERROR(check_not_captured(stream));
    RETURN_IF_ERROR(check_allowed_during_capture());
    return await_stream(stream);
}

cu_result cuCtxSynchronize(void) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    RETURN_IF_ERROR(check_allowed_during_capture());
    return await_all_streams(context);
}

/* ---- Events ---- */

cu_result cuEventCreate(cu_event *event, unsigned flags) {
    (void)flags;
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    *event = allocate(sizeof **event);
    (*event)->context = context;
    (*event)->references = 1;
    return CU_SUCCESS;
}

cu_result cuEventDestroy_v2(cu_event event) {
    LOCK_DRIVER();
    event_release(event);
    return CU_SUCCESS;
}

cu_result cuEventRecordWithFlags(cu_event event, cu_stream stream, unsigned flags) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    RETURN_IF_ERROR(stream->context->error);
    if (event->context != stream->context) {
        return CU_ERROR_INVALID_HANDLE;
    }
    if (stream->capture) {
        return capture_event_record(event, stream, flags == CU_EVENT_EXTERNAL);
    }
    if (flags != 0) {
        return CU_ERROR_ILLEGAL_STATE;
    }
    event_record(event, stream);
    return CU_SUCCESS;
}

cu_result cuEventRecord(cu_event event, cu_stream stream) {
    return cuEventRecordWithFlags(event, stream, 0);
}

cu_result cuStreamWaitEvent(cu_stream stream, cu_event event, unsigned flags) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    RETURN_IF_ERROR(stream->context->error);
    if (stream->capture || event->capture_id != 0) {
        return capture_event_wait(stream, event, flags == CU_EVENT_EXTERNAL);
    }
    if (flags != 0) {
        return CU_ERROR_ILLEGAL_STATE;
    }
    stream_wait_for_event(stream, event);
    return CU_SUCCESS;
}

static cu_result find_time(cu_event event, int64_t *time) {
    RETURN_IF_ERROR(event->context->error);
    if (event->capture_id != 0) {
        return CU_ERROR_CAPTURED_EVENT;
    }
    if (event->after && !event->after->is_finished) {
        return CU_ERROR_NOT_READY;
    }
    *time = event->after ? event->after->finished_at : event->recorded_at;
    return CU_SUCCESS;
}

cu_result cuEventQuery(cu_event event) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(check_allowed_during_capture());
    int64_t time;
    return find_time(event, &time);
}

cu_result cuEventSynchronize(cu_event event) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(check_allowed_during_capture());
    return event->capture_id != 0 ? CU_ERROR_CAPTURED_EVENT : await_event(event);
}

cu_result cuEventElapsedTime(float *milliseconds, cu_event start, cu_event end) {
    LOCK_DRIVER();
    int64_t started;
    int64_t ended;
    RETURN_IF_ERROR(find_time(start, &started));
    RETURN_IF_ERROR(find_time(end, &ended));
    *milliseconds = (float)(ended - started) / 1e6F;
    return CU_SUCCESS;
}

/* ---- Work ---- */

/* One mapping of virtual memory may continue another. */
static bool is_mapped(cu_address start, size_t bytes) {
    for (;;) {
        const struct region *region = region_at(start);
        const size_t room = region ? region->start + region->bytes - start : 0;
        if (bytes <= room || !region || region->kind != MEMORY_VIRTUAL) {
            return bytes <= room;
        }
        start += room;
        bytes -= room;
    }
}

/* As in CUDA, the call is done with pageable memory when it returns. */
cu_result cuMemcpyAsync(cu_address to, cu_address from, size_t bytes, cu_stream stream) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    const bool is_to_pageable = !region_at(to);
    const bool is_from_pageable = !region_at(from);
    if (!(is_to_pageable || is_mapped(to, bytes)) ||
        !(is_from_pageable || is_mapped(from, bytes))) {
        return CU_ERROR_INVALID_VALUE;
    }
    struct work copy = {.kind = COMMAND_COPY, .to = to, .from = from, .bytes = bytes};
    if (stream->capture || !(is_to_pageable || is_from_pageable)) {
        return enqueue(stream, &copy, NULL);
    }
    if (!is_to_pageable && bytes <= LARGEST_BUFFERED_COPY) {
        copy.from = 0;
        copy.payload_bytes = bytes;
        return enqueue(stream, &copy, cuda_pointer(from));
    }
    RETURN_IF_ERROR(enqueue(stream, &copy, NULL));
    return await_stream(stream);
}

static cu_result enqueue_on_memory(cu_stream stream, struct work work) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    if (!is_mapped(work.to, work.bytes) || work.to % work.value_bytes != 0) {
        return CU_ERROR_INVALID_VALUE;
    }
    return enqueue(stream, &work, NULL);
}

static struct work on_values(enum command_kind kind, cu_address to, uint32_t value,
                             size_t value_bytes, size_t count) {
    return (struct work){.kind = kind,
                         .to = to,
                         .value = value,
                         .value_bytes = value_bytes,
                         .bytes = count * value_bytes};
}

cu_result cuMemsetD8Async(cu_address to, unsigned char value, size_t bytes, cu_stream stream) {
    return enqueue_on_memory(stream, on_values(COMMAND_FILL, to, value, 1, bytes));
}

cu_result cuMemsetD32Async(cu_address to, unsigned value, size_t count, cu_stream stream) {
    return enqueue_on_memory(stream, on_values(COMMAND_FILL, to, value, sizeof value, count));
}

cu_result cuStreamBatchMemOp_v2(cu_stream stream, unsigned count, cu_memory_op *operations,
                                unsigned flags) {
    for (const cu_memory_op *op = operations; op < operations + count; op++) {
        const bool waits = op->operation == CU_MEMORY_OP_WAIT_32;
        const bool wants_equal = waits && op->flags == CU_WAIT_EQUAL;
        if (flags != 0 || (op->flags != 0 && !wants_equal) ||
            !(waits || op->operation == CU_MEMORY_OP_WRITE_32)) {
            return CU_ERROR_NOT_SUPPORTED;
        }
        const enum command_kind kind = wants_equal ? COMMAND_WAIT_FOR_EQUAL
                                       : waits     ? COMMAND_WAIT_FOR_VALUE
                                                   : COMMAND_WRITE_VALUE;
        RETURN_IF_ERROR(enqueue_on_memory(
            stream, on_values(kind, op->address, (uint32_t)op->value, sizeof(uint32_t), 1)));
    }
    return CU_SUCCESS;
}

cu_result cuLaunchHostFunc(cu_stream stream, void (*function)(void *), void *data) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    const struct work call = {.kind = COMMAND_HOST_FUNCTION, .function = function, .data = data};
    return enqueue(stream, &call, NULL);
}

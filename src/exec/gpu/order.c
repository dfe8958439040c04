/*
 * Each call or group waits for an event that the one before it recorded. In a graph the wait and
 * the record are nodes of their own, so replays take their turn among direct calls.
 */
#include "exec/gpu/state.h"

struct capture {
    uint64_t id; /* 0 if the stream is not being captured */
    void *graph;
};

static rondo_status find_capture(cu_stream stream, struct capture *capture) {
    int state = 0;
    *capture = (struct capture){0};
    const cu_result result =
        cuda.stream_capture_info(stream, &state, &capture->id, (void *)&capture->graph, NULL, NULL);
    if (result != CU_SUCCESS) {
        return fail_cuda(result, "stream cannot be used");
    }
    capture->id = state == CU_CAPTURE_ACTIVE ? capture->id + 1 : 0;
    return RONDO_OK;
}

rondo_status gpu_check_same_capture(const struct gpu_executor *executor, rondo_stream a,
                                    rondo_stream b) {
    if (a == b) {
        return RONDO_OK;
    }
    struct capture captures[2];
    const struct saved_context saved = context_enter(executor->peers.context);
    rondo_status status = find_capture(a, &captures[0]);
    if (status == RONDO_OK) {
        status = find_capture(b, &captures[1]);
    }
    context_leave(saved);
    if (status == RONDO_OK && captures[0].id != captures[1].id) {
        return fail(RONDO_ERROR_USAGE, "a communicator's streams in one group must all be captured "
                                       "into one graph, or none of them");
    }
    return status;
}

static void forget_graph(void *remains) {
    atomic_fetch_sub(&((struct remains *)remains)->users, 1);
}

static rondo_status keep_for_graph(struct remains *remains, const struct capture *capture) {
    void *object;
    RETURN_IF_CUDA_FAILED(
        cuda.user_object_create(&object, remains, forget_graph, 1, CU_USER_OBJECT_NO_SYNC));
    atomic_fetch_add(&remains->users, 1);
    RETURN_IF_CUDA_FAILED(cuda.graph_retain(capture->graph, object, 1, CU_USER_OBJECT_MOVE));
    return RONDO_OK;
}

rondo_status order_keep_for_graph(const struct gpu_executor *executor, struct remains *remains) {
    if (!executor->is_capturing) {
        return RONDO_OK;
    }
    struct capture capture;
    RETURN_IF_FAILED(find_capture(executor->main_stream, &capture));
    return keep_for_graph(remains, &capture);
}

/* The graph's kernels use the executor's memory, which must therefore outlive the graph. */
static rondo_status remember_graph(struct gpu_executor *executor, const struct capture *capture) {
    if (capture->id == 0 || capture->id == executor->remembered_capture) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(keep_for_graph(&executor->remains, capture));
    executor->remembered_capture = capture->id;
    return RONDO_OK;
}

rondo_status order_outlive_graph(struct gpu_executor *executor, cu_stream stream,
                                 bool *is_capturing) {
    struct capture capture;
    RETURN_IF_FAILED(find_capture(stream, &capture));
    *is_capturing = capture.id != 0;
    return remember_graph(executor, &capture);
}

/* Unlike its handle, a stream's id is never reused. A graph records the event unseen by us. */
static bool continues_stream(struct gpu_executor *executor, cu_stream stream) {
    const uint64_t previous = executor->latest_stream;
    unsigned long long id = 0;
    const bool is_known =
        executor->latest_capture == 0 && cuda.stream_id(stream, &id) == CU_SUCCESS;
    executor->latest_stream = is_known ? id + 1 : 0;
    return is_known && executor->latest_stream == previous;
}

rondo_status order_enter(struct gpu_executor *executor, const struct operation *operation) {
    cu_stream stream = operation->stream;
    struct capture capture = {0};
    if (!operation->is_uncaptured || operation->is_queued) {
        RETURN_IF_FAILED(find_capture(stream, &capture));
    }
    executor->main_stream = stream;
    executor->is_capturing = capture.id != 0;
    executor->earlier_work = executor->latest_work.event;
    if (!executor->is_capturing) {
        executor->earlier_work = continues_stream(executor, stream) ? NULL : executor->earlier_work;
    } else if (capture.id == executor->latest_capture) {
        executor->earlier_work = executor->latest_captured;
    } else {
        RETURN_IF_FAILED(remember_graph(executor, &capture));
        executor->latest_capture = capture.id;
    }
    return RONDO_OK;
}

rondo_status order_wait_for_earlier(struct gpu_executor *executor) {
    cu_event event = executor->earlier_work;
    executor->earlier_work = NULL;
    if (event) {
        const bool is_outside = executor->is_capturing && event != executor->latest_captured;
        RETURN_IF_CUDA_FAILED(cuda.stream_wait_event(executor->main_stream, event,
                                                     is_outside ? CU_EVENT_EXTERNAL : 0));
    }
    return RONDO_OK;
}

/* A query would spoil the capture of a blocking stream, during which the first call fails. */
static bool default_stream_is_busy(cu_context context) {
    const struct saved_context saved = context_enter(context);
    int state = 0;
    const bool is_busy =
        cuda.stream_capture_info(NULL, &state, NULL, NULL, NULL, NULL) == CU_SUCCESS &&
        cuda.stream_query(NULL) == CU_ERROR_NOT_READY;
    context_leave(saved);
    return is_busy;
}

/*
 * A process whose stream waits at a gate hands the GPU to the next, unless another of its streams
 * waits for that one: it then idles through its whole turn. That does not happen if the stream ends
 * in a copy to the host, which costs two more switches. Who waits for a stream cannot be seen, but
 * a program that computes on the default stream, and communicates on another, is sure to join them.
 */
static rondo_status yield_while_awaited(struct gpu_executor *executor) {
    cu_stream stream = executor->main_stream;
    if (executor->is_capturing || stream_is_legacy(stream)) {
        return RONDO_OK;
    }
    if (executor->may_come_to_yield && !executor->yields) {
        executor->yields = default_stream_is_busy(executor->peers.context);
    }
    if (executor->yields) {
        uint32_t *spare = &own_signals(executor)->spare;
        RETURN_IF_CUDA_FAILED(
            cuda.copy_async(cuda_address(spare), executor->state, sizeof *spare, stream));
    }
    return RONDO_OK;
}

rondo_status order_leave(struct gpu_executor *executor) {
    RETURN_IF_FAILED(yield_while_awaited(executor));
    cu_stream stream = executor->main_stream;
    const unsigned flags = executor->is_capturing ? CU_EVENT_EXTERNAL : 0;
    RETURN_IF_CUDA_FAILED(cuda.event_record(executor->latest_work.event, stream, flags));
    if (executor->is_capturing) {
        RETURN_IF_CUDA_FAILED(cuda.event_record(executor->latest_captured, stream, 0));
    }
    return RONDO_OK;
}

rondo_status order_after(struct gpu_executor *executor, cu_stream later, cu_stream earlier) {
    if (later != earlier) {
        RETURN_IF_CUDA_FAILED(cuda.event_record(executor->handoff, earlier, 0));
        RETURN_IF_CUDA_FAILED(cuda.stream_wait_event(later, executor->handoff, 0));
    }
    return RONDO_OK;
}

rondo_status order_fork(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    cu_stream *side = &executor->side_stream;
    if (!*side) {
        const struct saved_context saved = context_enter(executor->peers.context);
        const cu_result result = cuda.stream_create(side, CU_STREAM_NONBLOCKING);
        context_leave(saved);
        if (result != CU_SUCCESS) {
            return fail_cuda(result, "cannot create a stream");
        }
    }
    queue->stream = *side;
    return order_after(executor, queue->stream, executor->main_stream);
}

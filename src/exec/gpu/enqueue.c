/*
 * Puts a call or a group on its streams: one kernel for each communicator. Where streams wait, that
 * kernel is launched once for each piece. Every communicator's piece goes in before any wait, so
 * those that share a stream or a hardware queue do not block each other.
 */
#include "exec/gpu/state.h"
#include "util/timeouts.h"

#include <string.h>

typedef rondo_status queue_action(struct gpu_queue *queue);

/* `action` sees the queues that are due, each in its own context. */
static rondo_status queues_do(struct gpu_queue *queues, size_t queue_count, queue_action *action) {
    cu_context first = queues->executor->peers.context;
    cu_context current = first;
    rondo_status status = RONDO_OK;
    for (size_t i = 0; i < queue_count && status == RONDO_OK; i++) {
        if (!queues[i].is_due) {
            continue;
        }
        if (queues[i].executor->peers.context != current) {
            current = queues[i].executor->peers.context;
            RETURN_IF_CUDA_FAILED(cuda.context_set(current));
        }
        status = action(&queues[i]);
    }
    if (current != first) {
        cuda.context_set(first);
    }
    return status;
}

static void queues_choose_all(struct gpu_queue *queues, size_t queue_count) {
    for (size_t i = 0; i < queue_count; i++) {
        queues[i].is_due = true;
    }
}

static rondo_status join(struct gpu_queue *queue) {
    return order_after(queue->executor, queue->executor->main_stream, queue->stream);
}

static rondo_status leave(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    if (executor->is_entered) {
        executor->is_entered = false;
        RETURN_IF_FAILED(order_leave(executor));
    }
    for (struct gpu_task *task = queue->tasks; task < queue->tasks + queue->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, task->operation->stream, executor->main_stream));
    }
    return RONDO_OK;
}

static rondo_status queues_leave(struct gpu_queue *queues, size_t queue_count) {
    queues_choose_all(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, join));
    return queues_do(queues, queue_count, leave);
}

static int number_for_kernel(const struct gpu_queue *queue) {
    if (queue->peer < 0) {
        return GPU_QUEUE_COLLECTIVE;
    }
    const bool receives = queue->kind == KIND_RECV;
    const int index = gpu_peers_find(&queue->executor->peers, queue->peer);
    return index < 0 ? GPU_QUEUE_PROXIED + 2 * queue->peer + receives
                     : (receives ? GPU_QUEUE_RECV : GPU_QUEUE_SEND) + index;
}

/* A communicator's work goes on the first of its streams, after what is on all the others. */
static rondo_status enter(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    const struct operation *operation = queue->tasks->operation;
    queue->launches = !executor->is_entered;
    if (queue->launches) {
        RETURN_IF_FAILED(order_enter(executor, operation));
        executor->is_entered = true;
    }
    queue->stream = executor->main_stream;
    queue->kind = operation->kind;
    queue->peer = kind_is_transfer(operation->kind) ? operation->root : -1;
    queue->number = number_for_kernel(queue);
    for (struct gpu_task *task = queue->tasks; task < queue->tasks + queue->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, executor->main_stream, task->operation->stream));
    }
    return RONDO_OK;
}

/* ---- What the queue that `launches` does for its communicator ---- */

rondo_status launch_kernel(cu_function kernel, unsigned blocks, unsigned threads, cu_stream stream,
                           void *argument, size_t bytes) {
    void *extra[] = {(void *)CU_LAUNCH_BUFFER, argument, (void *)CU_LAUNCH_BUFFER_BYTES, &bytes,
                     NULL};
    const cu_result result =
        cuda.launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, NULL, extra);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

rondo_status upload(const struct gpu_executor *executor, cu_stream stream, cu_address to,
                    const void *data, size_t bytes) {
    struct gpu_upload part;
    for (size_t done = 0; done < bytes; done += part.bytes) {
        part.to = to + done;
        part.bytes = min_size(bytes - done, sizeof part.data);
        memcpy(part.data, (const char *)data + done, part.bytes);
        RETURN_IF_FAILED(launch_kernel(executor->kernels.upload, 1, GPU_BLOCK_THREADS, stream,
                                       &part, offsetof(struct gpu_upload, data) + part.bytes));
    }
    return RONDO_OK;
}

static rondo_status store_large_work(struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const struct work *work = &executor->work;
    const cu_address stored = executor->state + executor->state_layout.stored_work;
    for (const struct program *each = work->programs_to_store; each; each = each->next_to_store) {
        RETURN_IF_FAILED(
            upload(executor, queue->stream, stored + each->work_offset, each->stages, each->bytes));
    }
    return work->bytes > GPU_INLINE_WORK_BYTES
               ? upload(executor, queue->stream, stored, work->data, work->bytes)
               : RONDO_OK;
}

static uint16_t *pause_of(const struct gpu_executor *executor) {
    return &own_signals(executor)->pauses[executor->work.pause_tag % GPU_PAUSES];
}

static rondo_status launch_piece(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    struct work *work = &executor->work;
    struct gpu_launch argument;
    work_describe_launch(executor, &argument);
    argument.piece = (uint32_t)work->launched_pieces++;
    argument.is_last_piece = work->launched_pieces == work->piece_count;
    /* The tags wrap, so an old request must not be taken for a new one. */
    if (work->pause_tag != 0) {
        __atomic_store_n(pause_of(executor), 0, __ATOMIC_SEQ_CST);
    }
    return launch_kernel(executor->kernels.run, work->block_count, work->threads, queue->stream,
                         &argument, offsetof(struct gpu_launch, work) + argument.work_bytes);
}

static rondo_status resume(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    const struct work *work = &executor->work;
    struct gpu_launch argument;
    work_describe_launch(executor, &argument);
    argument.resumes = argument.is_last_piece = true;
    argument.has_shortcut = false;
    argument.pause_tag = work->is_pausing ? work->pause_tag : 0;
    return launch_kernel(executor->kernels.run, work->block_count, work->threads, queue->stream,
                         &argument, offsetof(struct gpu_launch, work) + argument.work_bytes);
}

rondo_status stream_wait_at_gates(cu_stream stream, const cu_address *gates, size_t count) {
    cu_memory_op waits[GPU_MAX_RANKS];
    for (size_t done = 0; done < count; done += COUNT_OF(waits)) {
        const size_t part = min_size(count - done, COUNT_OF(waits));
        memset(waits, 0, part * sizeof *waits);
        for (size_t i = 0; i < part; i++) {
            waits[i].operation = CU_MEMORY_OP_WAIT_32;
            waits[i].address = gates[done + i];
            waits[i].flags = CU_WAIT_EQUAL;
        }
        RETURN_IF_CUDA_FAILED(cuda.stream_memory_ops(stream, (unsigned)part, waits, 0));
    }
    return RONDO_OK;
}

static rondo_status wait_at_gates(struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const struct work *work = &executor->work;
    const cu_address first = executor->signals.address +
                             (size_t)executor->peers.local_index * sizeof(struct gpu_signals) +
                             offsetof(struct gpu_signals, alerts.gates);
    cu_address gates[GPU_MAX_RANKS];
    size_t count = 0;
    for (uint64_t peers = work->local_peers; peers; peers &= peers - 1) {
        gates[count++] = first + (size_t)__builtin_ctzll(peers) * sizeof(struct gpu_gate);
    }
    RETURN_IF_FAILED(stream_wait_at_gates(queue->stream, gates, count));
    return stream_wait_at_gates(queue->stream, work->proxy_gates, work->proxy_gate_count);
}

static rondo_status take_side_stream(struct gpu_queue *queue) {
    return queue->stream == queue->executor->main_stream ? order_fork(queue) : RONDO_OK;
}

static rondo_status wait_for_earlier(struct gpu_queue *queue) {
    return order_wait_for_earlier(queue->executor);
}

/* ---- The order ---- */

/* Returns whether any communicator has a piece left to launch. */
static bool choose_launchers(struct gpu_queue *queues, size_t queue_count) {
    bool any = false;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        const struct work *work = &queue->executor->work;
        queue->is_due = queue->launches && work->launched_pieces < work->piece_count;
        any |= queue->is_due;
    }
    return any;
}

static bool shares_stream_in_group(const struct gpu_queue *queues, size_t queue_count,
                                   const struct gpu_executor *executor) {
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        const struct gpu_executor *other = queue->executor;
        if (queue->launches && other != executor &&
            other->peers.context == executor->peers.context &&
            streams_take_turns(other->main_stream, executor->main_stream)) {
            return true;
        }
    }
    return false;
}

/*
 * A kernel that waits must not stand before one that it may be waiting for. Pieces can keep to one
 * stream, and in a graph they do, since it may run its branches one after another.
 */
static void choose_side_streams(struct gpu_queue *queues, size_t queue_count) {
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        struct gpu_executor *executor = queue->executor;
        queue->is_due = queue->launches &&
                        !(executor->peers.streams_wait && executor->is_capturing) &&
                        (siblings_share_the_stream(executor, queues, queue_count) ||
                         shares_stream_in_group(queues, queue_count, executor));
    }
}

static bool has_tasks_left(const struct gpu_queue *queues, size_t queue_count) {
    for (size_t i = 0; i < queue_count; i++) {
        if (queues[i].end_task < queues[i].task_count) {
            return true;
        }
    }
    return false;
}

/* The record of an event holds up no hardware queue, but a wait for one, or a copy, does. */
static bool may_block_siblings(const struct gpu_queue *queues, size_t queue_count) {
    const struct gpu_executor *executor = queues->executor;
    return queue_count > 1 || queues->task_count > 1 || executor->peers.streams_wait ||
           siblings_must_be_awaited(executor);
}

/* It chooses the queues whose kernels are concerned. */
static void tell_to_pause(struct gpu_queue *queues, size_t queue_count, bool pauses) {
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        struct work *work = &queue->executor->work;
        queue->is_due = queue->launches && work->pause_tag != 0;
        if (queue->is_due) {
            work->is_pausing = pauses;
            __atomic_store_n(pause_of(queue->executor), work->pause_tag, __ATOMIC_SEQ_CST);
        }
    }
}

/* Now and then the kernels run again, for peers that a late sibling may be waiting for. */
static rondo_status pause_for_siblings(struct gpu_queue *queues, size_t queue_count) {
    tell_to_pause(queues, queue_count, true);
    rondo_status status = RONDO_OK;
    int64_t waited = 0;
    while (status == RONDO_OK && waited < PAUSES_END_AFTER) {
        const int64_t period = waited + FIRST_PAUSE;
        if (siblings_launch_within(queues, queue_count, period, waited < SIBLINGS_COURTESY)) {
            break;
        }
        waited += period;
        status = queues_do(queues, queue_count, resume);
    }
    tell_to_pause(queues, queue_count, false);
    return status == RONDO_OK ? queues_do(queues, queue_count, resume) : status;
}

/*
 * A sibling that is late may be synchronizing the context, freeing memory or loading a kernel, and
 * would then wait for this rank's kernel for ever. So that pauses until the sibling has launched.
 */
static rondo_status await_siblings(struct gpu_queue *queues, size_t queue_count, bool *has_paused) {
    rondo_status status = RONDO_OK;
    *has_paused = false;
    if (!siblings_launch_within(queues, queue_count, SIBLINGS_ARE_PROMPT, true)) {
        siblings_note_pause(queues, queue_count, LAUNCH_PAUSED);
        *has_paused = !siblings_launch_within(queues, queue_count, 0, true);
        status = *has_paused ? pause_for_siblings(queues, queue_count) : RONDO_OK;
        siblings_note_pause(queues, queue_count, LAUNCH_RESUMED);
    }
    if (status == RONDO_OK) {
        siblings_await_launches(queues, queue_count);
    }
    return status;
}

static rondo_status enqueue_kernels(struct gpu_queue *queues, size_t queue_count) {
    for (size_t i = 0; i < queue_count; i++) {
        if (queues[i].launches) {
            RETURN_IF_FAILED(work_write(queues[i].executor, queues, queue_count));
        }
    }
    siblings_announce(queues, queue_count);
    siblings_await_replays(queues, queue_count);
    queues_choose_all(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, wait_for_earlier));
    choose_side_streams(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, take_side_stream));
    bool has_pieces = choose_launchers(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, store_large_work));
    while (has_pieces) {
        RETURN_IF_FAILED(queues_do(queues, queue_count, launch_piece));
        siblings_note_launches(queues, queue_count);
        if (has_tasks_left(queues, queue_count) || may_block_siblings(queues, queue_count)) {
            bool has_paused;
            RETURN_IF_FAILED(await_siblings(queues, queue_count, &has_paused));
        }
        has_pieces = choose_launchers(queues, queue_count);
        RETURN_IF_FAILED(queues_do(queues, queue_count, wait_at_gates));
    }
    return RONDO_OK;
}

/* Some kernels may be in. The event must follow them, or their memory could be freed too soon. */
static rondo_status leave_after_error(struct gpu_queue *queues, size_t queue_count,
                                      rondo_status status) {
    struct text reason = {0};
    text_add(&reason, "%s", rondo_last_error());
    queues_choose_all(queues, queue_count);
    if (queues_do(queues, queue_count, wait_for_earlier) == RONDO_OK) {
        queues_leave(queues, queue_count);
    }
    status_remember(reason.string);
    return status;
}

rondo_status enqueue_queues(struct gpu_queue *queues, size_t queue_count) {
    queues_choose_all(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, enter));
    while (has_tasks_left(queues, queue_count)) {
        const rondo_status status = enqueue_kernels(queues, queue_count);
        if (status != RONDO_OK) {
            return leave_after_error(queues, queue_count, status);
        }
    }
    RETURN_IF_FAILED(queues_leave(queues, queue_count));
    bool has_paused = false;
    if (!may_block_siblings(queues, queue_count)) {
        RETURN_IF_FAILED(await_siblings(queues, queue_count, &has_paused));
    }
    if (has_paused) {
        RETURN_IF_FAILED(order_leave(queues->executor)); /* its record was too early */
    }
    siblings_note_record(queues, queue_count);
    siblings_await_records(queues, queue_count);
    return RONDO_OK;
}

#include "comm/saved_inputs.h"

#include "comm/comm.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A copy lies as its original does modulo this, so that kernels can use the same wide loads. */
    ALIGNMENT = 128
};

/* The ranges of one rank on a device, or of all those on the host. They are in order, and apart. */
struct batch {
    struct executor *executor;
    struct saved_range *ranges;
    size_t count;
    const struct task_queue *queues; /* of the whole group */
    size_t queue_count;
};

/* ---- Ranges ---- */

static int compare_ranges(const void *left, const void *right) {
    const struct saved_range *a = left;
    const struct saved_range *b = right;
    if (a->executor != b->executor) {
        return (uintptr_t)a->executor > (uintptr_t)b->executor ? 1 : -1;
    }
    return (a->start > b->start) - (a->start < b->start);
}

/* Returns how many are left. */
static size_t sort_and_merge(struct saved_range *ranges, size_t count) {
    qsort(ranges, count, sizeof *ranges, compare_ranges);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        struct saved_range *last = kept > 0 ? &ranges[kept - 1] : NULL;
        if (last && last->executor == ranges[i].executor && ranges[i].start < last->end) {
            last->end = max_size(last->end, ranges[i].end);
        } else {
            ranges[kept++] = ranges[i];
        }
    }
    return kept;
}

static size_t bytes_of(const struct saved_range *range) {
    return range->end - range->start;
}

static size_t bytes_for(const struct batch *batch) {
    size_t bytes = 0;
    for (size_t i = 0; i < batch->count; i++) {
        bytes += bytes_of(&batch->ranges[i]) + ALIGNMENT;
    }
    return bytes;
}

static void place_copies(const struct batch *batch, char *memory) {
    for (size_t i = 0; i < batch->count; i++) {
        struct saved_range *range = &batch->ranges[i];
        range->copy = memory + (range->start - (uintptr_t)memory) % ALIGNMENT;
        memory = range->copy + bytes_of(range);
    }
}

/* ---- Tasks ---- */

/* NULL if the queue is of another batch. */
static struct task *first_task(const struct batch *batch, size_t queue) {
    struct task *task = queue_first(&batch->queues[queue]);
    const bool is_in_batch = batch->executor ? task->executor == batch->executor
                                             : !executor_is_on_device(task->executor);
    return is_in_batch ? task : NULL;
}

static int locate_input(const void *operation, const void *saved) {
    const uintptr_t input = (uintptr_t)((const struct operation *)operation)->input;
    const struct saved_range *range = saved;
    return (input >= range->end) - (input < range->start);
}

static void redirect_send(const struct batch *batch, struct operation *send) {
    const struct saved_range *range =
        bsearch(send, batch->ranges, batch->count, sizeof *range, locate_input);
    const uintptr_t input = (uintptr_t)send->input;
    if (range && send->input != send->output && input + send->input_bytes <= range->end) {
        send->input = range->copy + (input - range->start);
    }
}

static void redirect_sends(const struct batch *batch) {
    for (size_t queue = 0; queue < batch->queue_count; queue++) {
        struct task *task = first_task(batch, queue);
        for (; task && task->operation.kind == KIND_SEND; task = TAILQ_NEXT(task, link)) {
            redirect_send(batch, &task->operation);
        }
    }
}

/* ---- On the host ---- */

static rondo_status copy_on_host(const struct batch *batch, struct saved_inputs *saved) {
    saved->on_host = malloc(bytes_for(batch));
    if (!saved->on_host) {
        return fail_no_memory("a copy of what a group sends and also overwrites");
    }
    place_copies(batch, saved->on_host);
    for (size_t i = 0; i < batch->count; i++) {
        const struct saved_range *range = &batch->ranges[i];
        memcpy(range->copy, (const void *)range->start, bytes_of(range));
    }
    return RONDO_OK;
}

/* ---- On a device ---- */

static rondo_stream first_stream(const struct batch *batch) {
    size_t queue = 0;
    while (!first_task(batch, queue)) {
        queue++;
    }
    return first_task(batch, queue)->operation.stream;
}

/* Makes `stream` wait for the rank's other streams in the group, or else them for it. */
static rondo_status order_other_streams(const struct batch *batch, rondo_stream stream,
                                        bool stream_waits) {
    for (size_t queue = 0; queue < batch->queue_count; queue++) {
        const struct task *task = first_task(batch, queue);
        for (; task; task = TAILQ_NEXT(task, link)) {
            rondo_stream other = task->operation.stream;
            if (other != stream) {
                RETURN_IF_FAILED(stream_waits
                                     ? executor_order_streams(batch->executor, stream, other)
                                     : executor_order_streams(batch->executor, other, stream));
            }
        }
    }
    return RONDO_OK;
}

/* The copies come after all that the group itself would wait for, and before all of its streams. */
static rondo_status enqueue_copies(const struct batch *batch, struct device_copy *copy) {
    RETURN_IF_FAILED(executor_order_streams(batch->executor, copy->stream, copy->stream));
    RETURN_IF_FAILED(order_other_streams(batch, copy->stream, true));
    const size_t bytes = bytes_for(batch);
    cu_address address;
    const cu_result result = cuda.alloc_async(&address, bytes, copy->stream);
    if (result != CU_SUCCESS) {
        return fail(
            RONDO_ERROR_CUDA,
            "cannot allocate %zu bytes on the GPU for a copy of what a group sends and also "
            "overwrites: %s. Separate buffers need no copy",
            bytes, cuda_error_text(result));
    }
    copy->address = address;
    place_copies(batch, cuda_pointer(address));
    for (size_t i = 0; i < batch->count; i++) {
        const struct saved_range *range = &batch->ranges[i];
        RETURN_IF_CUDA_FAILED(cuda.copy_async(cuda_address(range->copy), range->start,
                                              bytes_of(range), copy->stream));
    }
    return order_other_streams(batch, copy->stream, false);
}

static rondo_status copy_on_device(const struct batch *batch, struct saved_inputs *saved) {
    struct device_copy *copy = malloc(sizeof *copy);
    if (!copy) {
        return fail_no_memory("a group");
    }
    const rondo_comm *comm = batch->executor->owner;
    *copy = (struct device_copy){.context = comm->options.device.context,
                                 .stream = first_stream(batch)};
    TAILQ_INSERT_TAIL(&saved->on_devices, copy, in_all);
    const struct saved_context context = context_enter(copy->context);
    const rondo_status status = enqueue_copies(batch, copy);
    context_leave(context);
    return status;
}

/* ---- A whole group ---- */

rondo_status saved_inputs_make(struct saved_inputs *saved, struct saved_range *ranges,
                               size_t range_count, const struct task_queue *queues,
                               size_t queue_count) {
    const struct saved_range *end = ranges + sort_and_merge(ranges, range_count);
    while (ranges < end) {
        struct batch batch = {.executor = ranges->executor,
                              .ranges = ranges,
                              .queues = queues,
                              .queue_count = queue_count};
        do {
            batch.count++;
        } while (++ranges < end && ranges->executor == batch.executor);
        RETURN_IF_FAILED(batch.executor ? copy_on_device(&batch, saved)
                                        : copy_on_host(&batch, saved));
        redirect_sends(&batch);
    }
    return RONDO_OK;
}

/* Each of a group's streams waits for all of its communicator's part, so the free comes last. */
void saved_inputs_free(struct saved_inputs *saved) {
    free(saved->on_host);
    FOR_EACH_REMOVABLE(struct device_copy, copy, &saved->on_devices, in_all) {
        if (copy->address) {
            const struct saved_context context = context_enter(copy->context);
            cuda.free_async(copy->address, copy->stream);
            context_leave(context);
        }
        free(copy);
    }
}

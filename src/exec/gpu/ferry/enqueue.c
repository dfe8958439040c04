/*
 * Puts a call or a group on its streams, as loads for the ferry.
 *
 * Queues may end up on one stream or hardware queue, so a wait must never stand before a post that
 * the peers need in order to end it. Every rank therefore goes through a group in the same order:
 * the queues' first tasks, then their second ones, and so on; among those, every queue's first
 * loads, then the transfers' later loads in step, and then the collective's.
 */
#include "exec/gpu/ferry/state.h"

#include <string.h>

#define NO_LOAD SIZE_MAX

enum {
    BLOCKS_TO_FILL_THE_BUS = 8,
    NO_QUEUE = -1 /* for a transfer with oneself, which needs no berth */
};

static struct ferry *ferry_of(const struct gpu_queue *queue) {
    return queue->executor->ferry;
}

static bool is_per_rank(enum extent extent) {
    return extent == EXTENT_COUNT_PER_RANK;
}

/* Whether either buffer has a block for each rank. */
static bool has_blocks(const struct gpu_task *task) {
    const struct kind_info *kind = &kind_table[task->operation->kind];
    return is_per_rank(kind->input) || is_per_rank(kind->output);
}

/* ---- Where loads lie ---- */

/* A transfer's two ends may differ in this. Both cut between messages, so neither can tell. */
static size_t berth_bytes(const struct gpu_queue *queue) {
    const struct ferry *ferry = ferry_of(queue);
    if (queue->number == FERRY_COLLECTIVE_QUEUE) {
        return FERRY_LARGEST_LOAD;
    }
    const size_t share =
        ferry->transfer_space_bytes / ferry->transfer_queue_count / FERRY_BERTHS_PER_QUEUE;
    return round_down(min_size(share, FERRY_LARGEST_LOAD), ferry->message_bytes);
}

/*
 * A kernel empties and fills a berth at once, so a collective's berth has two places. Where the
 * output can replace the input, which spares the proxy's cache, its loads use the two in turn.
 */
static size_t cargo_offset(const struct gpu_queue *queue, const struct gpu_task *task, size_t load,
                           bool is_output) {
    const struct ferry *ferry = ferry_of(queue);
    const size_t berth = load % FERRY_BERTHS_PER_QUEUE;
    if (queue->number == FERRY_COLLECTIVE_QUEUE) {
        const size_t half = has_blocks(task) ? is_output : load / FERRY_BERTHS_PER_QUEUE % 2;
        return ferry->collective_space + (2 * berth + half) * FERRY_LARGEST_LOAD;
    }
    const size_t place = (size_t)(queue->number - 1) * FERRY_BERTHS_PER_QUEUE + berth;
    return ferry->transfer_space + place * berth_bytes(queue);
}

static cu_address berth_address(const struct gpu_queue *queue, size_t load) {
    return ferry_of(queue)->pinned.address +
           ferry_berth_offset((size_t)queue->number, load % FERRY_BERTHS_PER_QUEUE);
}

/* Each tile of the task is a load. */
static void cut_into_loads(const struct gpu_queue *queue, struct gpu_task *task) {
    const struct operation *operation = task->operation;
    const int blocks = has_blocks(task) ? queue->executor->rank_count : 1;
    size_t longest = SIZE_MAX;
    if (queue->number != NO_QUEUE) {
        longest = berth_bytes(queue) / (size_t)blocks / type_table[operation->type].bytes;
    }
    task->tiling = tiling_for(operation->kind, operation->count, operation->type, blocks, longest);
}

/* ---- One load ---- */

static struct ferry_copy plan_copy(const struct gpu_queue *queue, const struct gpu_task *task,
                                   size_t load, bool is_output) {
    const struct operation *operation = task->operation;
    if (load == NO_LOAD || (is_output ? operation->output_bytes : operation->input_bytes) == 0) {
        return (struct ferry_copy){0};
    }
    const struct kind_info *kind = &kind_table[operation->kind];
    const size_t element_bytes = type_table[operation->type].bytes;
    const size_t row_bytes = tiling_piece_length(&task->tiling, 0, load) * element_bytes;
    const size_t block_bytes = operation->count * element_bytes;
    const cu_address cargo =
        ferry_of(queue)->pinned.address + cargo_offset(queue, task, load, is_output);
    const cu_address buffer = cuda_address(is_output ? operation->output : operation->input) +
                              load * task->tiling.tile_length * element_bytes;
    const bool has_rows = is_per_rank(is_output ? kind->output : kind->input);
    return (struct ferry_copy){.from = is_output ? cargo : buffer,
                               .from_stride = is_output ? row_bytes : block_bytes,
                               .to = is_output ? buffer : cargo,
                               .to_stride = is_output ? block_bytes : row_bytes,
                               .row_bytes = row_bytes,
                               .row_count = has_rows ? (size_t)queue->executor->rank_count : 1};
}

static size_t bytes_of(const struct ferry_copy *copy) {
    return copy->row_bytes * copy->row_count;
}

static void write_ticket(const struct gpu_queue *queue, const struct gpu_task *task, size_t load,
                         struct ferry_job *job) {
    const struct operation *operation = task->operation;
    const struct ferry_copy unload = plan_copy(queue, task, load, true);
    const bool ends_operation = load + 1 == task->tiling.tile_count;
    job->has_ticket = true;
    job->ticket = (struct ferry_ticket){
        .whole_count = operation->count,
        .count = tiling_piece_length(&task->tiling, 0, load),
        .scalar = operation->scalar_on_device ? 0 : operation->scalar,
        .input = (uint32_t)cargo_offset(queue, task, load, false),
        .input_bytes = (uint32_t)bytes_of(&job->load),
        .output = (uint32_t)cargo_offset(queue, task, load, true),
        .output_bytes = (uint32_t)bytes_of(&unload),
        .root = (uint32_t)operation->root,
        .queue_count = (uint32_t)ferry_of(queue)->queue_count,
        .kind = (uint8_t)operation->kind,
        .type = (uint8_t)operation->type,
        .op = (uint8_t)operation->op,
        .starts_operation = load == 0,
        .ends_operation = ends_operation,
        .ends_queue = ends_operation && task + 1 == queue->tasks + queue->task_count,
        .is_captured = queue->executor->is_capturing};
    if (operation->scalar_on_device && load == 0) {
        job->scalar_address = operation->scalar;
        job->scalar_bytes = (uint32_t)type_table[operation->type].bytes;
    }
}

static rondo_status launch(const struct gpu_queue *queue, struct ferry_job *job) {
    const struct gpu_executor *executor = queue->executor;
    const size_t bytes = max_size(bytes_of(&job->load), bytes_of(&job->unload));
    size_t blocks = min_size(divide_up(bytes, FERRY_SMALLEST_SLICE), executor->max_blocks);
    if (queue->number != NO_QUEUE) {
        blocks = min_size(blocks, BLOCKS_TO_FILL_THE_BUS);
    }
    void *arguments[] = {job};
    const cu_result result =
        cuda.launch(executor->kernels.ferry, (unsigned)max_size(blocks, 1), 1, 1,
                    FERRY_BLOCK_THREADS, 1, 1, 0, queue->stream, arguments, NULL);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

/* With the value 1: a write of it, or a wait for at least it. */
static rondo_status enqueue_memory_op(const struct gpu_queue *queue, unsigned operation,
                                      cu_address address) {
    cu_memory_op op;
    memset(&op, 0, sizeof op);
    op.operation = operation;
    op.address = address;
    op.value = 1;
    RETURN_IF_CUDA_FAILED(cuda.stream_memory_ops(queue->stream, 1, &op, 0));
    return RONDO_OK;
}

static rondo_status await_load(const struct gpu_queue *queue, size_t load) {
    ferry_siblings_before_wait(queue, load);
    return enqueue_memory_op(queue, CU_MEMORY_OP_WAIT_32,
                             berth_address(queue, load) + offsetof(struct ferry_berth, gate));
}

/* It first unloads the berth's previous load, which has been awaited. */
static rondo_status post_load(const struct gpu_queue *queue, const struct gpu_task *task,
                              size_t load) {
    const size_t previous = load < FERRY_BERTHS_PER_QUEUE ? NO_LOAD : load - FERRY_BERTHS_PER_QUEUE;
    struct ferry_job job = {.unload = plan_copy(queue, task, previous, true),
                            .load = plan_copy(queue, task, load, false),
                            .berth = berth_address(queue, load)};
    write_ticket(queue, task, load, &job);
    RETURN_IF_FAILED(launch(queue, &job));
    RETURN_IF_FAILED(enqueue_memory_op(queue, CU_MEMORY_OP_WRITE_32,
                                       job.berth + offsetof(struct ferry_berth, is_posted)));
    ferry_siblings_after_post(queue, load,
                              max_size(job.ticket.input_bytes, job.ticket.output_bytes));
    return RONDO_OK;
}

static rondo_status copy_to_self(const struct gpu_queue *queue, const struct gpu_task *task) {
    if (task->operation->input_bytes == 0 || task->operation->input == task->operation->output) {
        return RONDO_OK;
    }
    struct ferry_job job = {.load = {.from = cuda_address(task->operation->input),
                                     .to = cuda_address(task->operation->output),
                                     .row_bytes = task->operation->input_bytes,
                                     .row_count = 1},
                            .berth = ferry_of(queue)->pinned.address};
    return launch(queue, &job);
}

/* ---- What is done for each queue. `task` and `phase` say which task and load are in hand. ---- */

static rondo_status number_queue(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    struct ferry *ferry = executor->ferry;
    const struct operation *operation = queue->tasks->operation;
    if (!executor->is_entered) {
        RETURN_IF_FAILED(order_enter(executor, operation));
        RETURN_IF_FAILED(order_wait_for_earlier(executor));
        executor->is_entered = true;
        ferry->queue_count = 0;
        ferry->transfer_queue_count = 0;
    }
    queue->stream = executor->main_stream;
    queue->number = FERRY_COLLECTIVE_QUEUE;
    if (kind_is_transfer(operation->kind)) {
        queue->number =
            operation->root == executor->rank ? NO_QUEUE : (int)++ferry->transfer_queue_count;
    }
    ferry->queue_count += queue->number != NO_QUEUE;
    return RONDO_OK;
}

/* The proxy must know now, since enqueueing blocks once the driver's queue is full. */
static rondo_status announce(struct gpu_queue *queue) {
    struct gpu_executor *executor = queue->executor;
    struct ferry *ferry = executor->ferry;
    for (struct gpu_task *task = queue->tasks; task < queue->tasks + queue->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, executor->main_stream, task->operation->stream));
        cut_into_loads(queue, task);
    }
    if (queue->number == NO_QUEUE) {
        return RONDO_OK;
    }
    const size_t in_use = atomic_load(&ferry->queues_in_use);
    atomic_store(&ferry->queues_in_use, max_size(in_use, (size_t)queue->number + 1));
    atomic_fetch_add(&ferry->called_queues, !executor->is_capturing);
    return RONDO_OK;
}

/* A graph keeps to one stream: it may run its branches one after another, which would deadlock. */
static rondo_status fork_if_long(struct gpu_queue *queue) {
    const bool is_long =
        queue->task_count > 1 || queue->tasks->tiling.tile_count > FERRY_BERTHS_PER_QUEUE;
    if (!is_long || queue->number == NO_QUEUE || queue->executor->is_capturing) {
        return RONDO_OK;
    }
    return order_fork(queue, queue->number % GPU_QUEUES);
}

static rondo_status stamp(const struct gpu_queue *queue, const struct gpu_task *task, bool is_end) {
    const cu_address berth = berth_address(queue, 0);
    return stamp_task(queue, task, is_end, is_end ? berth + offsetof(struct ferry_berth, call) : 0,
                      berth + offsetof(struct ferry_berth, arrived));
}

static rondo_status post_first_loads(struct gpu_queue *queue) {
    const struct gpu_task *task = &queue->tasks[queue->task];
    if (queue->number == NO_QUEUE) {
        return copy_to_self(queue, task);
    }
    if (task->is_traced) {
        RETURN_IF_FAILED(stamp(queue, task, false));
    }
    for (queue->phase = 0; queue->phase < min_size(task->tiling.tile_count, FERRY_BERTHS_PER_QUEUE);
         queue->phase++) {
        RETURN_IF_FAILED(post_load(queue, task, queue->phase));
    }
    return RONDO_OK;
}

static rondo_status await_berth(struct gpu_queue *queue) {
    return await_load(queue, queue->phase - FERRY_BERTHS_PER_QUEUE);
}

static rondo_status post_next_load(struct gpu_queue *queue) {
    return post_load(queue, &queue->tasks[queue->task], queue->phase++);
}

/* A kernel follows each wait even if there is no output, since it also checks the gate. */
static rondo_status finish_task(struct gpu_queue *queue) {
    const struct gpu_task *task = &queue->tasks[queue->task++];
    const size_t count = queue->number == NO_QUEUE ? 0 : task->tiling.tile_count;
    for (size_t load = count - min_size(count, FERRY_BERTHS_PER_QUEUE); load < count; load++) {
        struct ferry_job job = {.unload = plan_copy(queue, task, load, true),
                                .berth = berth_address(queue, load)};
        if (load + 1 == count) {
            job.output = cuda_address(task->operation->output);
            job.output_bytes = task->operation->output_bytes;
            job.left_blocks =
                ferry_of(queue)->left_blocks + (size_t)queue->number * sizeof(uint32_t);
            job.failures = queue->executor->kernels.failures;
        }
        RETURN_IF_FAILED(await_load(queue, load));
        RETURN_IF_FAILED(launch(queue, &job));
    }
    return task->is_traced ? stamp(queue, task, true) : RONDO_OK;
}

/* ---- The order ---- */

static bool has_another_task(const struct gpu_queue *queue) {
    return queue->task + 1 < queue->task_count;
}

static bool has_another_load(const struct gpu_queue *queue) {
    return queue->number != NO_QUEUE && queue->phase < queue->tasks[queue->task].tiling.tile_count;
}

static bool has_another_transfer_load(const struct gpu_queue *queue) {
    return queue->number != FERRY_COLLECTIVE_QUEUE && has_another_load(queue);
}

/* Returns whether any is due. */
static bool choose(struct gpu_queue *queues, size_t queue_count,
                   bool (*is_due)(const struct gpu_queue *)) {
    bool any = false;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        queue->is_due = is_due(queue);
        any |= queue->is_due;
    }
    return any;
}

static rondo_status post_tasks(struct gpu_queue *queues, size_t queue_count) {
    RETURN_IF_FAILED(queues_do(queues, queue_count, post_first_loads));
    while (choose(queues, queue_count, has_another_transfer_load) ||
           choose(queues, queue_count, has_another_load)) {
        RETURN_IF_FAILED(queues_do(queues, queue_count, await_berth));
        RETURN_IF_FAILED(queues_do(queues, queue_count, post_next_load));
    }
    return RONDO_OK;
}

static rondo_status enqueue_in_order(struct gpu_queue *queues, size_t queue_count) {
    queues_choose_all(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, number_queue));
    RETURN_IF_FAILED(queues_do(queues, queue_count, announce));
    if (queue_count > 1) {
        RETURN_IF_FAILED(queues_do(queues, queue_count, fork_if_long));
    }
    RETURN_IF_FAILED(post_tasks(queues, queue_count));
    while (choose(queues, queue_count, has_another_task)) {
        RETURN_IF_FAILED(queues_do(queues, queue_count, finish_task));
        RETURN_IF_FAILED(post_tasks(queues, queue_count));
    }
    queues_choose_all(queues, queue_count);
    RETURN_IF_FAILED(queues_do(queues, queue_count, finish_task));
    return queues_leave(queues, queue_count);
}

static void mark_group(const struct gpu_queue *queues, size_t queue_count, const void *group) {
    for (size_t i = 0; i < queue_count; i++) {
        atomic_store(&ferry_of(&queues[i])->group, group);
    }
}

rondo_status ferry_enqueue(struct gpu_queue *queues, size_t queue_count) {
    mark_group(queues, queue_count, queues);
    const rondo_status status = enqueue_in_order(queues, queue_count);
    mark_group(queues, queue_count, NULL);
    return status;
}

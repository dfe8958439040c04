/*
 * Puts a call or a group on its streams, as loads for the ferry.
 *
 * Lanes may end up on one stream or hardware queue, so a wait must never stand before a post that
 * the peers need in order to end it. Every rank therefore goes through a group in the same order:
 * the lanes' first tasks, then their second ones, and so on; among those, every lane's first loads,
 * then the transfers' later loads in step, and then the collective's.
 */
#include "exec/gpu/ferry_state.h"

#include <string.h>

#define NO_LOAD SIZE_MAX

enum {
    BLOCKS_TO_FILL_THE_BUS = 8,
    NO_LANE = -1 /* for a transfer with oneself, which needs no berth */
};

static struct ferry *ferry_of(const struct gpu_lane *lane) {
    return lane->executor->ferry;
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
static size_t berth_bytes(const struct gpu_lane *lane) {
    const struct ferry *ferry = ferry_of(lane);
    if (lane->number == FERRY_COLLECTIVE_LANE) {
        return FERRY_LARGEST_LOAD;
    }
    const size_t share =
        ferry->transfer_space_bytes / ferry->transfer_lane_count / FERRY_BERTHS_PER_LANE;
    return round_down(min_size(share, FERRY_LARGEST_LOAD), ferry->message_bytes);
}

/*
 * A kernel empties and fills a berth at once, so a collective's berth has two places. Where the
 * output can replace the input, which spares the proxy's cache, its loads use the two in turn.
 */
static size_t cargo_offset(const struct gpu_lane *lane, const struct gpu_task *task, size_t load,
                           bool is_output) {
    const struct ferry *ferry = ferry_of(lane);
    const size_t berth = load % FERRY_BERTHS_PER_LANE;
    if (lane->number == FERRY_COLLECTIVE_LANE) {
        const size_t half = has_blocks(task) ? is_output : load / FERRY_BERTHS_PER_LANE % 2;
        return ferry->collective_space + (2 * berth + half) * FERRY_LARGEST_LOAD;
    }
    const size_t place = (size_t)(lane->number - 1) * FERRY_BERTHS_PER_LANE + berth;
    return ferry->transfer_space + place * berth_bytes(lane);
}

static cu_address berth_address(const struct gpu_lane *lane, size_t load) {
    return ferry_of(lane)->pinned.address +
           ferry_berth_offset((size_t)lane->number, load % FERRY_BERTHS_PER_LANE);
}

static rondo_status find_address(const void *buffer, size_t bytes, cu_address *address) {
    struct pointer_info facts = {0};
    if (bytes > 0) {
        RETURN_IF_CUDA_FAILED(pointer_query(cuda_address(buffer), &facts));
    }
    *address = facts.address;
    return RONDO_OK;
}

/* Each tile of the task is a load. */
static rondo_status cut_into_loads(const struct gpu_lane *lane, struct gpu_task *task) {
    const struct operation *operation = task->operation;
    const int blocks = has_blocks(task) ? lane->executor->rank_count : 1;
    size_t longest = SIZE_MAX;
    if (lane->number != NO_LANE) {
        longest = berth_bytes(lane) / (size_t)blocks / type_table[operation->type].bytes;
    }
    task->tiling = tiling_for(operation->kind, operation->count, operation->type, blocks, longest);
    RETURN_IF_FAILED(find_address(operation->input, operation->input_bytes, &task->input.address));
    return find_address(operation->output, operation->output_bytes, &task->output.address);
}

/* ---- One load ---- */

static struct ferry_copy plan_copy(const struct gpu_lane *lane, const struct gpu_task *task,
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
        ferry_of(lane)->pinned.address + cargo_offset(lane, task, load, is_output);
    const cu_address buffer = (is_output ? task->output.address : task->input.address) +
                              load * task->tiling.tile_length * element_bytes;
    const bool has_rows = is_per_rank(is_output ? kind->output : kind->input);
    return (struct ferry_copy){.from = is_output ? cargo : buffer,
                               .from_stride = is_output ? row_bytes : block_bytes,
                               .to = is_output ? buffer : cargo,
                               .to_stride = is_output ? block_bytes : row_bytes,
                               .row_bytes = row_bytes,
                               .row_count = has_rows ? (size_t)lane->executor->rank_count : 1};
}

static size_t bytes_of(const struct ferry_copy *copy) {
    return copy->row_bytes * copy->row_count;
}

static void write_ticket(const struct gpu_lane *lane, const struct gpu_task *task, size_t load,
                         struct ferry_job *job) {
    const struct operation *operation = task->operation;
    const struct ferry_copy unload = plan_copy(lane, task, load, true);
    const bool ends_operation = load + 1 == task->tiling.tile_count;
    job->has_ticket = true;
    job->ticket = (struct ferry_ticket){
        .whole_count = operation->count,
        .count = tiling_piece_length(&task->tiling, 0, load),
        .scalar = operation->scalar_on_device ? 0 : operation->scalar,
        .input = (uint32_t)cargo_offset(lane, task, load, false),
        .input_bytes = (uint32_t)bytes_of(&job->load),
        .output = (uint32_t)cargo_offset(lane, task, load, true),
        .output_bytes = (uint32_t)bytes_of(&unload),
        .root = (uint32_t)operation->root,
        .lane_count = (uint32_t)ferry_of(lane)->lane_count,
        .kind = (uint8_t)operation->kind,
        .type = (uint8_t)operation->type,
        .op = (uint8_t)operation->op,
        .starts_operation = load == 0,
        .ends_operation = ends_operation,
        .ends_lane = ends_operation && task + 1 == lane->tasks + lane->task_count,
        .is_captured = lane->executor->is_capturing};
    if (operation->scalar_on_device && load == 0) {
        job->scalar_address = operation->scalar;
        job->scalar_bytes = (uint32_t)type_table[operation->type].bytes;
    }
}

static rondo_status launch(const struct gpu_lane *lane, struct ferry_job *job) {
    const struct gpu_executor *executor = lane->executor;
    const size_t bytes = max_size(bytes_of(&job->load), bytes_of(&job->unload));
    size_t blocks = min_size(divide_up(bytes, GPU_SMALLEST_SLICE), executor->max_blocks);
    if (lane->number != NO_LANE) {
        blocks = min_size(blocks, BLOCKS_TO_FILL_THE_BUS);
    }
    void *arguments[] = {job};
    const cu_result result =
        cuda.launch(executor->kernels.ferry, (unsigned)max_size(blocks, 1), 1, 1, GPU_BLOCK_THREADS,
                    1, 1, 0, lane->stream, arguments, NULL);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

/* With the value 1: a write of it, or a wait for at least it. */
static rondo_status enqueue_memory_op(const struct gpu_lane *lane, unsigned operation,
                                      cu_address address) {
    cu_memory_op op;
    memset(&op, 0, sizeof op);
    op.operation = operation;
    op.address = address;
    op.value = 1;
    RETURN_IF_CUDA_FAILED(cuda.stream_memory_ops(lane->stream, 1, &op, 0));
    return RONDO_OK;
}

static rondo_status await_load(const struct gpu_lane *lane, size_t load) {
    ferry_siblings_before_wait(lane, load);
    return enqueue_memory_op(lane, CU_MEMORY_OP_WAIT_32,
                             berth_address(lane, load) + offsetof(struct ferry_berth, gate));
}

/* It first unloads the berth's previous load, which has been awaited. */
static rondo_status post_load(const struct gpu_lane *lane, const struct gpu_task *task,
                              size_t load) {
    const size_t previous = load < FERRY_BERTHS_PER_LANE ? NO_LOAD : load - FERRY_BERTHS_PER_LANE;
    struct ferry_job job = {.unload = plan_copy(lane, task, previous, true),
                            .load = plan_copy(lane, task, load, false),
                            .berth = berth_address(lane, load)};
    write_ticket(lane, task, load, &job);
    RETURN_IF_FAILED(launch(lane, &job));
    RETURN_IF_FAILED(enqueue_memory_op(lane, CU_MEMORY_OP_WRITE_32,
                                       job.berth + offsetof(struct ferry_berth, is_posted)));
    ferry_siblings_after_post(lane, load,
                              max_size(job.ticket.input_bytes, job.ticket.output_bytes));
    return RONDO_OK;
}

static rondo_status copy_to_self(const struct gpu_lane *lane, const struct gpu_task *task) {
    if (task->operation->input_bytes == 0 || task->input.address == task->output.address) {
        return RONDO_OK;
    }
    struct ferry_job job = {.load = {.from = task->input.address,
                                     .to = task->output.address,
                                     .row_bytes = task->operation->input_bytes,
                                     .row_count = 1},
                            .berth = ferry_of(lane)->pinned.address};
    return launch(lane, &job);
}

/* ---- What is done for each lane. `task` and `phase` say which task and load are in hand. ---- */

static rondo_status number_lane(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    struct ferry *ferry = executor->ferry;
    const struct operation *operation = lane->tasks->operation;
    if (!executor->is_entered) {
        RETURN_IF_FAILED(order_enter(executor, operation->stream));
        executor->is_entered = true;
        ferry->lane_count = 0;
        ferry->transfer_lane_count = 0;
    }
    lane->stream = executor->main_stream;
    lane->number = FERRY_COLLECTIVE_LANE;
    if (kind_is_transfer(operation->kind)) {
        lane->number =
            operation->root == executor->rank ? NO_LANE : (int)++ferry->transfer_lane_count;
    }
    ferry->lane_count += lane->number != NO_LANE;
    return RONDO_OK;
}

/* The proxy must know now, since enqueueing blocks once the driver's queue is full. */
static rondo_status announce(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    struct ferry *ferry = executor->ferry;
    for (struct gpu_task *task = lane->tasks; task < lane->tasks + lane->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, executor->main_stream, task->operation->stream));
        RETURN_IF_FAILED(cut_into_loads(lane, task));
    }
    if (lane->number == NO_LANE) {
        return RONDO_OK;
    }
    const size_t in_use = atomic_load(&ferry->lanes_in_use);
    atomic_store(&ferry->lanes_in_use, max_size(in_use, (size_t)lane->number + 1));
    atomic_fetch_add(&ferry->called_lanes, !executor->is_capturing);
    return RONDO_OK;
}

static rondo_status fork_if_long(struct gpu_lane *lane) {
    const bool is_long =
        lane->task_count > 1 || lane->tasks->tiling.tile_count > FERRY_BERTHS_PER_LANE;
    if (!is_long || lane->number == NO_LANE) {
        return RONDO_OK;
    }
    return order_fork(lane, lane->number % GPU_LANES);
}

static rondo_status stamp(const struct gpu_lane *lane, const struct gpu_task *task, bool is_end) {
    const cu_address berth = berth_address(lane, 0);
    return stamp_task(lane, task, is_end, is_end ? berth + offsetof(struct ferry_berth, call) : 0,
                      berth + offsetof(struct ferry_berth, arrived));
}

static rondo_status post_first_loads(struct gpu_lane *lane) {
    const struct gpu_task *task = &lane->tasks[lane->task];
    if (lane->number == NO_LANE) {
        return copy_to_self(lane, task);
    }
    if (task->is_traced) {
        RETURN_IF_FAILED(stamp(lane, task, false));
    }
    for (lane->phase = 0; lane->phase < min_size(task->tiling.tile_count, FERRY_BERTHS_PER_LANE);
         lane->phase++) {
        RETURN_IF_FAILED(post_load(lane, task, lane->phase));
    }
    return RONDO_OK;
}

static rondo_status await_berth(struct gpu_lane *lane) {
    return await_load(lane, lane->phase - FERRY_BERTHS_PER_LANE);
}

static rondo_status post_next_load(struct gpu_lane *lane) {
    return post_load(lane, &lane->tasks[lane->task], lane->phase++);
}

/* A kernel follows each wait even if there is no output, since it also checks the gate. */
static rondo_status finish_task(struct gpu_lane *lane) {
    const struct gpu_task *task = &lane->tasks[lane->task++];
    const size_t count = lane->number == NO_LANE ? 0 : task->tiling.tile_count;
    for (size_t load = count - min_size(count, FERRY_BERTHS_PER_LANE); load < count; load++) {
        struct ferry_job job = {.unload = plan_copy(lane, task, load, true),
                                .berth = berth_address(lane, load)};
        RETURN_IF_FAILED(await_load(lane, load));
        RETURN_IF_FAILED(launch(lane, &job));
    }
    return task->is_traced ? stamp(lane, task, true) : RONDO_OK;
}

/* ---- The order ---- */

static bool has_another_task(const struct gpu_lane *lane) {
    return lane->task + 1 < lane->task_count;
}

static bool has_another_load(const struct gpu_lane *lane) {
    return lane->number != NO_LANE && lane->phase < lane->tasks[lane->task].tiling.tile_count;
}

static bool has_another_transfer_load(const struct gpu_lane *lane) {
    return lane->number != FERRY_COLLECTIVE_LANE && has_another_load(lane);
}

/* Returns whether any is due. */
static bool choose(struct gpu_lane *lanes, size_t lane_count,
                   bool (*is_due)(const struct gpu_lane *)) {
    bool any = false;
    for (struct gpu_lane *lane = lanes; lane < lanes + lane_count; lane++) {
        lane->is_due = is_due(lane);
        any |= lane->is_due;
    }
    return any;
}

static rondo_status post_tasks(struct gpu_lane *lanes, size_t lane_count) {
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, post_first_loads));
    while (choose(lanes, lane_count, has_another_transfer_load) ||
           choose(lanes, lane_count, has_another_load)) {
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, await_berth));
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, post_next_load));
    }
    return RONDO_OK;
}

static rondo_status enqueue_in_order(struct gpu_lane *lanes, size_t lane_count) {
    lanes_choose_all(lanes, lane_count);
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, number_lane));
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, announce));
    if (lane_count > 1) {
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, fork_if_long));
    }
    RETURN_IF_FAILED(post_tasks(lanes, lane_count));
    while (choose(lanes, lane_count, has_another_task)) {
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, finish_task));
        RETURN_IF_FAILED(post_tasks(lanes, lane_count));
    }
    lanes_choose_all(lanes, lane_count);
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, finish_task));
    return lanes_leave(lanes, lane_count);
}

static void mark_group(const struct gpu_lane *lanes, size_t lane_count, const void *group) {
    for (size_t i = 0; i < lane_count; i++) {
        atomic_store(&ferry_of(&lanes[i])->group, group);
    }
}

rondo_status ferry_enqueue(struct gpu_lane *lanes, size_t lane_count) {
    mark_group(lanes, lane_count, lanes);
    const rondo_status status = enqueue_in_order(lanes, lane_count);
    mark_group(lanes, lane_count, NULL);
    return status;
}

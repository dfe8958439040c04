/*
 * What a task puts on its stream. For each tile: copy the input to staging, meet, wait, and copy
 * the output back. A task that stages nothing meets at the first tile and waits at the last. A
 * collective across GPUs has two phases a tile: one to arrive, and one to work.
 */
#include "exec/cuda/state.h"

#include <string.h>

static bool is_with_self(const struct gpu_lane *lane) {
    return peer_of_lane(lane->number) == lane->executor->rank;
}

static bool is_shared_out(const struct gpu_lane *lane) {
    return lane->number == GPU_LANE_COLLECTIVE && lane->executor->across_gpus;
}

static size_t phases_per_tile(const struct gpu_lane *lane) {
    return is_shared_out(lane) ? 2 : 1;
}

size_t task_phase_count(const struct gpu_lane *lane, const struct gpu_task *task) {
    return task->tiling.tile_count * phases_per_tile(lane);
}

size_t task_wait_count(const struct gpu_lane *lane, const struct gpu_task *task) {
    if (is_with_self(lane)) {
        return 0;
    }
    return task->is_staged || is_shared_out(lane) ? task_phase_count(lane, task) : 1;
}

static rondo_status launch(const struct gpu_lane *lane, cu_function kernel, size_t bytes_per_row,
                           unsigned rows, void *argument) {
    const size_t most_blocks = max_size(lane->executor->max_blocks / rows, 1);
    const size_t blocks = min_size(divide_up(bytes_per_row, GPU_SMALLEST_SLICE), most_blocks);
    void *arguments[] = {argument};
    const cu_result result = cuda.launch(kernel, (unsigned)max_size(blocks, 1), rows, 1,
                                         GPU_BLOCK_THREADS, 1, 1, 0, lane->stream, arguments, NULL);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

static rondo_status launch_copy(const struct gpu_lane *lane, struct gpu_copy *copy,
                                unsigned chunk_count) {
    const size_t piece_bytes = copy->tiling.tile_length * copy->element_bytes;
    return launch(lane, lane->executor->kernels.copy, piece_bytes, chunk_count, copy);
}

static rondo_status copy_staging(const struct gpu_lane *lane, const struct gpu_task *task,
                                 size_t tile, bool is_output) {
    const struct gpu_placement *placement = is_output ? &task->output : &task->input;
    if (!placement->shared.is_staged) {
        return RONDO_OK;
    }
    const struct operation *operation = task->operation;
    const size_t element_bytes = type_table[operation->type].bytes;
    const size_t chunk_bytes = task->tiling.chunk_length * element_bytes;
    const cu_address buffer = placement->address + tile * task->tiling.tile_length * element_bytes;
    const cu_address staging =
        lane->executor->arenas->addresses[lane->executor->rank] + placement->shared.offset;
    const size_t staging_stride = placement->shared.chunk_stride;
    struct gpu_copy copy = {.from = is_output ? staging : buffer,
                            .from_stride = is_output ? staging_stride : chunk_bytes,
                            .to = is_output ? buffer : staging,
                            .to_stride = is_output ? chunk_bytes : staging_stride,
                            .tiling = task->tiling,
                            .tile = tile,
                            .element_bytes = element_bytes};
    const size_t bytes = is_output ? operation->output_bytes : operation->input_bytes;
    return launch_copy(lane, &copy, (unsigned)divide_up(bytes, chunk_bytes));
}

static rondo_status copy_to_self(const struct gpu_lane *lane, const struct gpu_task *task) {
    if (task->operation->input_bytes == 0 || task->input.address == task->output.address) {
        return RONDO_OK;
    }
    struct gpu_copy copy = {.from = task->input.address,
                            .to = task->output.address,
                            .tiling = task->tiling,
                            .element_bytes = type_table[task->operation->type].bytes};
    return launch_copy(lane, &copy, 1);
}

static void describe_collective(const struct gpu_executor *executor, const struct plan *plan,
                                struct gpu_job *job) {
    job->venues = executor->arenas->addresses[0];
    job->venue_bytes = (uint32_t)executor->layout.collective_venue_bytes;
    job->venue_count = 1;
    job->member = executor->rank;
    job->member_count = executor->rank_count;
    job->steps_per_member = plan->step_count > 1 ? plan->step_count : 1;
    job->seat.heading.step_count = (uint16_t)plan->step_count;
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const struct plan_operand *source = plan_sources(plan, step);
        const struct plan_operand *destination = plan_destinations(plan, step);
        job->seat.steps[i] =
            (struct gpu_step){.chunk = (uint8_t)step->chunk,
                              .first_source = (uint8_t)source->peer,
                              .source_count = (uint8_t)step->source_count,
                              .source_chunk = (uint8_t)source->chunk,
                              .first_destination = (uint8_t)destination->peer,
                              .destination_count = (uint8_t)step->destination_count,
                              .destination_chunk = (uint8_t)destination->chunk};
    }
}

static void describe_transfer(const struct gpu_executor *executor, const struct gpu_task *task,
                              struct gpu_job *job) {
    const struct arena_layout *layout = &executor->layout;
    const bool is_send = task->operation->kind == KIND_SEND;
    const int receiver = is_send ? job->peer : executor->rank;
    const size_t first_venue = (size_t)(is_send ? executor->rank : job->peer) * GPU_TRANSFER_VENUES;
    const cu_address arena = executor->arenas->addresses[receiver];
    job->venues = arena + layout->transfer_venues + first_venue * layout->transfer_venue_bytes;
    job->venue_bytes = (uint32_t)layout->transfer_venue_bytes;
    job->venue_count = GPU_TRANSFER_VENUES;
    job->member = !is_send;
    job->member_count = 2;
    job->steps_per_member = 1;
    job->seat.heading.step_count = is_send;
    job->seat.steps[0] =
        (struct gpu_step){.source_count = 1, .first_destination = 1, .destination_count = 1};
    if (task->is_eager) {
        const size_t slots = layout->eager_slots + first_venue * layout->eager_slot_bytes;
        job->eager_source = task->input.address;
        job->eager_slots = arena + slots;
        job->eager_slot_bytes = (uint32_t)layout->eager_slot_bytes;
        job->seat.heading.input = (struct gpu_buffer){
            .offset = slots, .owner = (uint16_t)receiver, .mapping = GPU_ARENA_MAPPING};
    }
}

static void describe(const struct gpu_lane *lane, const struct gpu_task *task, size_t tile,
                     struct gpu_job *job) {
    const struct gpu_executor *executor = lane->executor;
    const struct operation *operation = task->operation;
    *job =
        (struct gpu_job){.desk = executor->desks + (size_t)lane->number * sizeof(struct gpu_desk),
                         .signals = executor->signals.address,
                         .table = executor->table.address,
                         .scalar_address = operation->scalar_on_device ? operation->scalar : 0,
                         .tiling = task->tiling,
                         .rank = executor->rank,
                         .peer = peer_of_lane(lane->number),
                         .lane = lane->number,
                         .op = operation->op,
                         .element_bytes = (int32_t)type_table[operation->type].bytes,
                         .across_gpus = executor->across_gpus,
                         .settles = lane == executor->settling_lane,
                         .is_traced = task->is_traced,
                         .seat.heading = {.signed_as = operation->signature,
                                          .input = task->input.shared,
                                          .output = task->output.shared,
                                          .scalar = operation->scalar,
                                          .tile = (uint32_t)tile,
                                          .is_staged = task->is_staged,
                                          .waits = true}};
    if (task->plan) {
        describe_collective(executor, task->plan, job);
    } else {
        describe_transfer(executor, task, job);
    }
}

static rondo_status launch_work(const struct gpu_lane *lane, const struct gpu_task *task,
                                struct gpu_job *job) {
    const struct gpu_kernels *kernels = &lane->executor->kernels;
    const struct operation *operation = task->operation;
    const bool is_tiled = task->is_staged || is_shared_out(lane);
    const size_t piece_length = is_tiled ? task->tiling.tile_length : task->tiling.chunk_length;
    const size_t piece_bytes = piece_length * (size_t)job->element_bytes;
    const size_t members = task->plan && !is_shared_out(lane) ? (size_t)job->member_count : 1;
    const size_t bytes =
        round_up(piece_bytes, GPU_SMALLEST_SLICE) * members * (size_t)job->steps_per_member;
    cu_function kernel =
        operation->op == OP_COPY ? kernels->move : kernels->reduce[operation->type];
    return launch(lane, kernel, bytes, 1, job);
}

static rondo_status stamp(const struct gpu_lane *lane, const struct gpu_task *task, bool is_end) {
    const struct gpu_executor *executor = lane->executor;
    const size_t number = (size_t)lane->number;
    const cu_address own =
        executor->signals.address + (size_t)executor->rank * sizeof(struct gpu_signals);
    return stamp_task(lane, task, is_end,
                      own + offsetof(struct gpu_signals, meetings) + number * sizeof(uint32_t),
                      own + offsetof(struct gpu_signals, met_at) + number * sizeof(int64_t));
}

rondo_status phase_launch(const struct gpu_lane *lane) {
    const struct gpu_task *task = &lane->tasks[lane->task];
    const size_t tile = lane->phase / phases_per_tile(lane);
    const bool begins_tile = lane->phase % phases_per_tile(lane) == 0;
    if (is_with_self(lane)) {
        return copy_to_self(lane, task);
    }
    if (tile > 0 && task_wait_count(lane, task) == 1) {
        return RONDO_OK;
    }
    if (task->is_traced && lane->phase == 0) {
        RETURN_IF_FAILED(stamp(lane, task, false));
    }
    if (begins_tile) {
        RETURN_IF_FAILED(copy_staging(lane, task, tile, false));
    }
    struct gpu_job job;
    describe(lane, task, tile, &job);
    if (is_shared_out(lane) && begins_tile) {
        return launch(lane, lane->executor->kernels.arrive, 0, 1, &job);
    }
    return launch_work(lane, task, &job);
}

static rondo_status wait_at_gates(const struct gpu_lane *lane, int first_gate, int gate_count) {
    const struct gpu_executor *executor = lane->executor;
    const cu_address gates = executor->signals.address +
                             (size_t)executor->rank * sizeof(struct gpu_signals) +
                             offsetof(struct gpu_signals, gates);
    cu_memory_op waits[GPU_MAX_RANKS];
    for (int i = 0; i < gate_count; i++) {
        memset(&waits[i], 0, sizeof waits[i]);
        waits[i].operation = CU_MEMORY_OP_WAIT_32;
        waits[i].address = gates + (size_t)(first_gate + i) * sizeof(struct gpu_gate);
        waits[i].value = 1;
        waits[i].flags = CU_WAIT_AT_LEAST;
    }
    RETURN_IF_CUDA_FAILED(cuda.stream_memory_ops(lane->stream, (unsigned)gate_count, waits, 0));
    return RONDO_OK;
}

rondo_status phase_wait(const struct gpu_lane *lane) {
    const struct gpu_task *task = &lane->tasks[lane->task];
    const size_t wait_count = task_wait_count(lane, task);
    const bool is_last = lane->phase + 1 == task_phase_count(lane, task);
    if (wait_count == 0 || (wait_count == 1 && !is_last)) {
        return RONDO_OK;
    }
    const int rank_count = lane->executor->rank_count;
    if (!is_shared_out(lane)) {
        RETURN_IF_FAILED(wait_at_gates(lane, lane->number, 1));
    } else if (lane->phase % 2 == 0) {
        return wait_at_gates(lane, GPU_GATE_ARRIVED, rank_count);
    } else {
        RETURN_IF_FAILED(wait_at_gates(lane, GPU_GATE_FINISHED, rank_count));
    }
    RETURN_IF_FAILED(copy_staging(lane, task, lane->phase / phases_per_tile(lane), true));
    return task->is_traced && is_last ? stamp(lane, task, true) : RONDO_OK;
}

/* The arguments and grid of each kernel that a task launches. */
#include "exec/gpu/state.h"

struct grid {
    size_t blocks;
    unsigned rows;
    size_t threads;
};

static rondo_status launch(const struct gpu_lane *lane, cu_function kernel, struct grid grid,
                           void **arguments) {
    const cu_result result =
        cuda.launch(kernel, (unsigned)max_size(grid.blocks, 1), grid.rows, 1,
                    (unsigned)grid.threads, 1, 1, 0, lane->stream, arguments, NULL);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

static rondo_status launch_copy(const struct gpu_lane *lane, struct gpu_copy *copy,
                                unsigned chunk_count) {
    const size_t piece_bytes = copy->tiling.tile_length * copy->element_bytes;
    const size_t blocks = min_size(divide_up(piece_bytes, GPU_SMALLEST_SLICE),
                                   lane->executor->max_blocks / chunk_count);
    return launch(lane, lane->executor->kernels.copy,
                  (struct grid){blocks, chunk_count, GPU_BLOCK_THREADS}, (void *[]){copy});
}

/* With no output to copy, an empty copy still checks the gate after the task's last wait. */
rondo_status launch_staging_copy(const struct gpu_lane *lane, const struct gpu_task *task,
                                 size_t tile, bool is_output) {
    const struct gpu_placement *placement = is_output ? &task->output : &task->input;
    const bool follows_wait = is_output && !task->waits_in_kernel && !task->uses_trays;
    const cu_address gate = follows_wait ? lane_gate(lane) : 0;
    if (!placement->shared.is_staged) {
        const bool must_check = gate && tile + 1 == task->tiling.tile_count;
        return must_check ? launch_copy(lane, &(struct gpu_copy){.gate = gate}, 1) : RONDO_OK;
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
                            .element_bytes = element_bytes,
                            .gate = gate};
    const size_t bytes = is_output ? operation->output_bytes : operation->input_bytes;
    return launch_copy(lane, &copy, (unsigned)divide_up(bytes, chunk_bytes));
}

rondo_status launch_copy_to_self(const struct gpu_lane *lane, const struct gpu_task *task) {
    if (task->operation->input_bytes == 0 || task->input.address == task->output.address) {
        return RONDO_OK;
    }
    struct gpu_copy copy = {.from = task->input.address,
                            .to = task->output.address,
                            .tiling = task->tiling,
                            .element_bytes = type_table[task->operation->type].bytes};
    return launch_copy(lane, &copy, 1);
}

static void describe_steps(const struct plan *plan, struct gpu_step *steps) {
    if (!plan) {
        steps[0] =
            (struct gpu_step){.source_count = 1, .first_destination = 1, .destination_count = 1};
        return;
    }
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const struct plan_operand *source = plan_sources(plan, step);
        const struct plan_operand *destination = plan_destinations(plan, step);
        steps[i] = (struct gpu_step){.chunk = (uint8_t)step->chunk,
                                     .first_source = (uint8_t)source->peer,
                                     .source_count = (uint8_t)step->source_count,
                                     .source_chunk = (uint8_t)source->chunk,
                                     .first_destination = (uint8_t)destination->peer,
                                     .destination_count = (uint8_t)step->destination_count,
                                     .destination_chunk = (uint8_t)destination->chunk};
    }
}

static void describe_collective(const struct gpu_executor *executor, const struct plan *plan,
                                struct gpu_job *job) {
    job->venues = executor->arenas->addresses[0];
    job->member = executor->rank;
    job->member_count = executor->rank_count;
    job->heading.step_count = (uint32_t)plan->step_count;
}

static void describe_transfer(const struct gpu_executor *executor, const struct gpu_task *task,
                              struct gpu_job *job) {
    const struct arena_layout *layout = &executor->layout;
    const bool is_send = task->operation->kind == KIND_SEND;
    const int receiver = is_send ? job->peer : executor->rank;
    const size_t first_venue = (size_t)(is_send ? executor->rank : job->peer) * GPU_TRANSFER_VENUES;
    const cu_address arena = executor->arenas->addresses[receiver];
    job->venues = arena + layout->transfer_venues + first_venue * layout->transfer_venue_bytes;
    job->venue_stride = (uint32_t)layout->transfer_venue_bytes;
    job->member = !is_send;
    job->member_count = 2;
    job->heading.step_count = is_send;
    if (task->is_eager) {
        const size_t slots = layout->eager_slots + first_venue * layout->eager_slot_bytes;
        job->eager_source = task->input.address;
        job->eager_slots = arena + slots;
        job->eager_slot_bytes = (uint32_t)layout->eager_slot_bytes;
        job->heading.input =
            (struct gpu_buffer){.offset = slots, .owner = (uint32_t)receiver, .is_staged = true};
    }
}

static void describe(const struct gpu_lane *lane, const struct gpu_task *task,
                     struct gpu_job *job) {
    const struct gpu_executor *executor = lane->executor;
    const struct operation *operation = task->operation;
    *job = (struct gpu_job){
        .desk = executor->desks + (size_t)lane->number * sizeof(struct gpu_desk),
        .signals = executor->signals.address,
        .table = executor->table.address,
        .scalar_address = operation->scalar_on_device ? operation->scalar : 0,
        .tiling = task->tiling,
        .rank = executor->rank,
        .peer = peer_of_lane(lane->number),
        .lane = lane->number,
        .type = operation->type,
        .op = operation->op,
        .element_bytes = (int32_t)type_table[operation->type].bytes,
        .round = (uint32_t)lane->phase,
        .tile = (uint32_t)phase_tile(lane),
        .is_muster = phase_is_muster(lane),
        .linger_cycles = task->linger_cycles,
        .waits_at_gate = task->waits_in_kernel,
        .across_gpus = !executor->peers.on_one_gpu || executor->staging == STAGING_ON_HOST,
        .settles = lane == executor->settling_lane,
        .is_traced = task->is_traced,
        .heading = {.signed_as = operation->signature,
                    .input = task->input.shared,
                    .output = task->output.shared,
                    .scalar = operation->scalar,
                    .waits = true}};
    if (task->plan) {
        describe_collective(executor, task->plan, job);
    } else {
        describe_transfer(executor, task, job);
    }
}

/*
 * Cuts the steps into about one slice for each block, and returns the number of blocks. A kernel
 * that lingers expects to run only its own steps, and leaves room for the others.
 */
static size_t cut_into_slices(const struct gpu_executor *executor, const struct gpu_task *task,
                              struct gpu_job *job) {
    size_t step_count = max_size(job->heading.step_count, 1);
    size_t most_blocks = executor->max_blocks;
    if (task->plan && task->linger_cycles == 0) {
        step_count *= (size_t)job->member_count;
    } else if (task->plan && !executor->peers.take_turns) {
        const size_t room = executor->resident_blocks / (size_t)executor->peers.ranks_on_gpu;
        most_blocks = min_size(most_blocks, max_size(room, 1));
    }
    const size_t bytes = max_size(task->tiling.tile_length * (size_t)job->element_bytes, 1);
    const size_t even_slice = divide_up(bytes, max_size(most_blocks / step_count, 1));
    const size_t slice = min_size(round_up(even_slice, GPU_SMALLEST_SLICE), GPU_LARGEST_SLICE);
    const size_t slices_per_step = divide_up(bytes, slice);
    const size_t blocks = min_size(slices_per_step * step_count, most_blocks);
    job->slice_bytes = (uint32_t)slice;
    job->blocks_per_step = (uint32_t)(slices_per_step % blocks);
    return blocks;
}

rondo_status launch_meeting(const struct gpu_lane *lane, const struct gpu_task *task) {
    const struct gpu_kernels *kernels = &lane->executor->kernels;
    const struct operation *operation = task->operation;
    struct gpu_job job;
    struct gpu_step steps[GPU_MAX_RANKS] = {0};
    describe(lane, task, &job);
    describe_steps(task->plan, steps);
    cu_function kernel = operation->op == OP_COPY ? kernels->move : kernels->reduce;
    const size_t blocks = job.is_muster ? 1 : cut_into_slices(lane->executor, task, &job);
    return launch(lane, kernel, (struct grid){blocks, 1, GPU_BLOCK_THREADS},
                  (void *[]){&job, steps});
}

/* Blocks that wait hold their SMs, so half of those are left for the ranks that are late. */
rondo_status launch_at_trays(const struct gpu_lane *lane, const struct gpu_task *task, bool lays,
                             bool collects) {
    const struct gpu_executor *executor = lane->executor;
    struct gpu_job job;
    describe(lane, task, &job);
    job.heading.step_count = 0;
    job.settles |= !lays && executor->settling_lane; /* it follows every lane's launch */
    struct gpu_tray_job tray_job = {.input = task->input.address,
                                    .output = task->output.address,
                                    .lays = lays,
                                    .collects = collects};
    for (int rank = 0; rank < executor->rank_count; rank++) {
        tray_job.trays[rank] = executor->arenas->addresses[rank] + executor->layout.trays;
    }
    const size_t bytes = task->operation->input_bytes;
    const size_t sm_count = executor->resident_blocks / GPU_BLOCKS_PER_SM;
    const size_t room = sm_count / 2 / (size_t)executor->peers.ranks_on_gpu;
    const size_t most_blocks = min_size(executor->max_blocks, room);
    const struct grid grid = {.blocks = min_size(divide_up(bytes, GPU_TRAY_SLICE), most_blocks),
                              .rows = 1,
                              .threads = bytes <= GPU_SMALLEST_SLICE ? GPU_BLOCK_THREADS
                                                                     : GPU_TRAY_THREADS};
    return launch(lane, executor->kernels.trays, grid, (void *[]){&job, &tray_job});
}

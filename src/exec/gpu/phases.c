/*
 * What a task puts on its stream. For each tile: copy the input to staging, meet, wait, and copy
 * the output back. A task that stages nothing has one tile. A muster is a phase of its own, before
 * these.
 */
#include "exec/gpu/state.h"

#include <string.h>

static bool is_with_self(const struct gpu_lane *lane) {
    return peer_of_lane(lane->number) == lane->executor->rank;
}

size_t task_phase_count(const struct gpu_task *task) {
    return task->musters + task->tiling.tile_count;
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
    const size_t tile = phase_tile(lane);
    if (is_with_self(lane)) {
        return launch_copy_to_self(lane, task);
    }
    if (task->is_traced && lane->phase == 0) {
        RETURN_IF_FAILED(stamp(lane, task, false));
    }
    if (task->uses_trays) {
        return launch_at_trays(lane, task, true, task->waits_in_kernel);
    }
    if (!phase_is_muster(lane)) {
        RETURN_IF_FAILED(launch_staging_copy(lane, task, tile, false));
    }
    return launch_meeting(lane, task);
}

static rondo_status wait_at_gate(const struct gpu_lane *lane) {
    cu_memory_op wait;
    memset(&wait, 0, sizeof wait);
    wait.operation = CU_MEMORY_OP_WAIT_32;
    wait.address = lane_gate(lane);
    wait.value = 1;
    wait.flags = CU_WAIT_AT_LEAST;
    RETURN_IF_CUDA_FAILED(cuda.stream_memory_ops(lane->stream, 1, &wait, 0));
    return RONDO_OK;
}

rondo_status phase_wait(const struct gpu_lane *lane) {
    const struct gpu_task *task = &lane->tasks[lane->task];
    const bool is_last = lane->phase + 1 == task_phase_count(task);
    if (phase_is_muster(lane)) {
        return wait_at_gate(lane);
    }
    if (is_with_self(lane)) {
        return RONDO_OK;
    }
    if (!task->waits_in_kernel) {
        RETURN_IF_FAILED(task->uses_trays ? launch_at_trays(lane, task, false, true)
                                          : wait_at_gate(lane));
    }
    RETURN_IF_FAILED(launch_staging_copy(lane, task, phase_tile(lane), true));
    return task->is_traced && is_last ? stamp(lane, task, true) : RONDO_OK;
}

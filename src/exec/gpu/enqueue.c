/*
 * Puts a call or a group on its streams. The lanes advance in step: every lane's kernels go in
 * before any lane's wait, so lanes that share a stream or a hardware queue do not block each other.
 */
#include "exec/gpu/state.h"
#include "util/backoff.h"
#include "util/timeouts.h"

rondo_status lanes_do(struct gpu_lane *lanes, size_t lane_count, lane_action *action) {
    for (struct gpu_lane *lane = lanes; lane < lanes + lane_count; lane++) {
        if (!lane->is_due) {
            continue;
        }
        if (lane_count > 1) {
            RETURN_IF_CUDA_FAILED(cuda.context_set(lane->executor->peers.context));
        }
        RETURN_IF_FAILED(action(lane));
    }
    return RONDO_OK;
}

static int lane_number(const struct operation *operation) {
    if (!kind_is_transfer(operation->kind)) {
        return GPU_LANE_COLLECTIVE;
    }
    return (operation->kind == KIND_SEND ? GPU_LANE_SEND : GPU_LANE_RECV) + operation->root;
}

/* A communicator's work goes on the first of its streams, after what is on all the others. */
static rondo_status enter(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    if (!executor->is_entered) {
        RETURN_IF_FAILED(order_enter(executor, lane->tasks->operation->stream));
        executor->is_entered = true;
    }
    lane->number = lane_number(lane->tasks->operation);
    lane->stream = executor->main_stream;
    if (peer_of_lane(lane->number) != executor->rank) {
        executor->settling_lane = lane;
    }
    for (struct gpu_task *task = lane->tasks; task < lane->tasks + lane->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, executor->main_stream, task->operation->stream));
        RETURN_IF_FAILED(task_place(executor, lane->number, task));
        task_choose_attendance(lane, task);
    }
    return RONDO_OK;
}

/* A lane that launches again after a wait must not be held up by the other lanes' waits. */
static rondo_status fork_if_long(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    if (lane->task_count == 1 && task_phase_count(lane->tasks) == 1) {
        return RONDO_OK;
    }
    executor->settling_lane = NULL;
    return order_fork(lane, lane->number);
}

static rondo_status launch(struct gpu_lane *lane) {
    siblings_before_launch(lane);
    RETURN_IF_FAILED(phase_launch(lane));
    siblings_after_launch(lane);
    return RONDO_OK;
}

static bool is_last_phase(const struct gpu_lane *lane) {
    return lane->task + 1 == lane->task_count &&
           lane->phase + 1 == task_phase_count(&lane->tasks[lane->task]);
}

static rondo_status wait_for_peers(struct gpu_lane *lane) {
    return phase_wait(lane);
}

static rondo_status launch_next(struct gpu_lane *lane) {
    if (++lane->phase == task_phase_count(&lane->tasks[lane->task])) {
        lane->phase = 0;
        lane->task++;
    }
    return launch(lane);
}

static rondo_status join(struct gpu_lane *lane) {
    return order_after(lane->executor, lane->executor->main_stream, lane->stream);
}

static rondo_status leave(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    if (executor->is_entered) {
        executor->is_entered = false;
        RETURN_IF_FAILED(order_leave(executor));
    }
    for (struct gpu_task *task = lane->tasks; task < lane->tasks + lane->task_count; task++) {
        RETURN_IF_FAILED(order_after(executor, task->operation->stream, executor->main_stream));
    }
    return RONDO_OK;
}

/*
 * Marks the lanes that can go on to another phase. When there is none, the last waits are due, all
 * together and after every launch, and it returns false.
 */
static bool choose_lanes(struct gpu_lane *lanes, size_t lane_count) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    for (;;) {
        bool some_can_go_on = false;
        bool some_are_held = false;
        for (struct gpu_lane *lane = lanes; lane < lanes + lane_count; lane++) {
            const bool may_wait = siblings_allow_wait(lane, backoff.waited);
            lane->is_due = may_wait && !is_last_phase(lane);
            some_can_go_on |= lane->is_due;
            some_are_held |= !may_wait;
        }
        if (some_can_go_on || !some_are_held) {
            return some_can_go_on;
        }
        backoff_pause(&backoff);
    }
}

void lanes_choose_all(struct gpu_lane *lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        lanes[i].is_due = true;
    }
}

rondo_status lanes_leave(struct gpu_lane *lanes, size_t lane_count) {
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, join));
    return lanes_do(lanes, lane_count, leave);
}

rondo_status enqueue_phases(struct gpu_lane *lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        lanes[i].executor->lane_count = lane_count;
    }
    lanes_choose_all(lanes, lane_count);
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, enter));
    if (lane_count > 1) {
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, fork_if_long));
    }
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, launch));
    while (choose_lanes(lanes, lane_count)) {
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, wait_for_peers));
        RETURN_IF_FAILED(lanes_do(lanes, lane_count, launch_next));
    }
    lanes_choose_all(lanes, lane_count);
    RETURN_IF_FAILED(lanes_do(lanes, lane_count, wait_for_peers));
    return lanes_leave(lanes, lane_count);
}

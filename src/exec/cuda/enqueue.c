/*
 * Puts a call or a group on its streams. The lanes advance in step: every lane's kernels go in
 * before any lane's wait, so lanes that share a stream or a hardware queue do not block each other.
 */
#include "exec/cuda/state.h"

typedef rondo_status lane_action(struct gpu_lane *lane);

/* `action` sees the lanes that have tasks left, each in its own context. */
static rondo_status for_each_lane(struct gpu_lane *lanes, size_t lane_count, lane_action *action) {
    for (struct gpu_lane *lane = lanes; lane < lanes + lane_count; lane++) {
        if (lane->task == lane->task_count) {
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
    if (!operation_is_transfer(operation)) {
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
    }
    return RONDO_OK;
}

/*
 * A lane that launches again after a wait must not be held up by the other lanes' waits. A graph
 * keeps them on one stream: it may run its branches one after another, which would deadlock.
 */
static rondo_status fork_if_long(struct gpu_lane *lane) {
    struct gpu_executor *executor = lane->executor;
    if (lane->task_count == 1 && task_wait_count(lane, lane->tasks) <= 1) {
        return RONDO_OK;
    }
    executor->settling_lane = NULL;
    if (executor->is_capturing) {
        return RONDO_OK;
    }
    cu_stream *side = &executor->side_streams[lane->number];
    if (!*side) {
        RETURN_IF_CUDA_FAILED(cuda.stream_create(side, CU_STREAM_NONBLOCKING));
    }
    lane->stream = *side;
    return order_after(executor, lane->stream, executor->main_stream);
}

static rondo_status launch(struct gpu_lane *lane) {
    siblings_await_room(lane);
    RETURN_IF_FAILED(phase_launch(lane));
    siblings_announce(lane);
    return RONDO_OK;
}

static bool is_last_phase(const struct gpu_lane *lane) {
    return lane->task + 1 == lane->task_count &&
           lane->phase + 1 == task_phase_count(lane, &lane->tasks[lane->task]);
}

/* A lane's last wait is put off until all lanes have launched everything. */
static rondo_status wait_and_advance(struct gpu_lane *lane) {
    if (!is_last_phase(lane)) {
        siblings_await(lane);
        RETURN_IF_FAILED(phase_wait(lane));
    }
    if (++lane->phase == task_phase_count(lane, &lane->tasks[lane->task])) {
        lane->phase = 0;
        lane->task++;
    }
    return RONDO_OK;
}

static void return_to_last_phase(struct gpu_lane *lane) {
    lane->task = lane->task_count - 1;
    lane->phase = task_phase_count(lane, &lane->tasks[lane->task]) - 1;
    lane->may_block = true;
}

static rondo_status await_siblings(struct gpu_lane *lane) {
    siblings_await(lane);
    return RONDO_OK;
}

static rondo_status wait_for_the_end(struct gpu_lane *lane) {
    return phase_wait(lane);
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

static size_t longest_phase_count(const struct gpu_lane *lanes, size_t lane_count) {
    size_t longest = 0;
    for (const struct gpu_lane *lane = lanes; lane < lanes + lane_count; lane++) {
        size_t phase_count = 0;
        for (size_t i = 0; i < lane->task_count; i++) {
            phase_count += task_phase_count(lane, &lane->tasks[i]);
        }
        longest = max_size(longest, phase_count);
    }
    return longest;
}

static rondo_status enqueue_phases(struct gpu_lane *lanes, size_t lane_count) {
    RETURN_IF_FAILED(for_each_lane(lanes, lane_count, enter));
    if (lane_count > 1) {
        RETURN_IF_FAILED(for_each_lane(lanes, lane_count, fork_if_long));
    }
    const size_t phase_count = longest_phase_count(lanes, lane_count);
    /* A sibling may need a later phase of one lane before it comes to this phase of another. */
    for (size_t i = 0; i < lane_count; i++) {
        lanes[i].may_block =
            lane_count == 1 || phase_count == 1 || lanes[i].number == GPU_LANE_COLLECTIVE;
    }
    for (size_t phase = 0; phase < phase_count; phase++) {
        RETURN_IF_FAILED(for_each_lane(lanes, lane_count, launch));
        RETURN_IF_FAILED(for_each_lane(lanes, lane_count, wait_and_advance));
    }
    for (size_t i = 0; i < lane_count; i++) {
        return_to_last_phase(&lanes[i]);
    }
    RETURN_IF_FAILED(for_each_lane(lanes, lane_count, await_siblings));
    RETURN_IF_FAILED(for_each_lane(lanes, lane_count, wait_for_the_end));
    RETURN_IF_FAILED(for_each_lane(lanes, lane_count, join));
    return for_each_lane(lanes, lane_count, leave);
}

rondo_status gpu_enqueue(struct gpu_lane *lanes, size_t lane_count) {
    const struct context_visit visit = context_enter(lanes->executor->peers.context);
    reaper_hold();
    const rondo_status status = enqueue_phases(lanes, lane_count);
    reaper_resume();
    context_leave(visit);
    return status;
}

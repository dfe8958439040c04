/* Hands device operations to the GPU executor. */
#include "comm/ferry_driver.h"
#include "comm/health.h"
#include "comm/task.h"

#include <stdlib.h>

static rondo_status prepare(rondo_comm *comm, struct operation *operation, struct gpu_task *task) {
    *task = (struct gpu_task){.operation = operation};
    if (comm->is_ferried) {
        return ferry_driver_start(comm); /* which plans and signs when the operation runs */
    }
    if (!operation_is_transfer(operation)) {
        const struct host_schedule *schedule;
        RETURN_IF_FAILED(recipes_find(&comm->recipes, comm, operation, &schedule));
        task->plan = schedule->plan;
    }
    task_sign(comm, operation);
    return RONDO_OK;
}

rondo_status drive_device_call(rondo_comm *comm, struct operation *operation) {

    struct gpu_task task;
    struct gpu_lane lane = {.executor = comm->gpu, .tasks = &task, .task_count = 1};
    rondo_status status = prepare(comm, operation, &task);
    if (status == RONDO_OK) {
        status = gpu_enqueue(&lane, 1);
    }
    return status == RONDO_OK ? RONDO_OK : comm_fail_with_last_error(comm, status);
}

static rondo_status enqueue(struct task **lanes, size_t lane_count, struct gpu_lane *gpu_lanes,
                            struct gpu_task *gpu_tasks) {
    for (size_t i = 0; i < lane_count; i++) {
        struct gpu_lane *lane = &gpu_lanes[i];
        *lane = (struct gpu_lane){.executor = lanes[i]->comm->gpu, .tasks = gpu_tasks};
        for (struct task *task = lanes[i]; task; task = task->next_in_lane) {
            RETURN_IF_FAILED(prepare(task->comm, &task->operation, gpu_tasks++));
            lane->task_count++;
        }
    }
    return gpu_enqueue(gpu_lanes, lane_count);
}

/* A communicator's operations are ordered among themselves, which a graph cannot be with a stream.
 */
static rondo_status check_lanes(struct task **lanes, size_t lane_count, size_t *task_count) {
    for (size_t i = 0; i < lane_count; i++) {
        rondo_comm *comm = lanes[i]->comm;
        RETURN_IF_FAILED(comm_status(comm));
        size_t first = 0;
        while (lanes[first]->comm != comm) {
            first++;
        }
        for (const struct task *task = lanes[i]; task; task = task->next_in_lane) {
            RETURN_IF_FAILED(gpu_check_same_capture(comm->gpu, lanes[first]->operation.stream,
                                                    task->operation.stream));
            ++*task_count;
        }
    }
    return RONDO_OK;
}

rondo_status drive_device_lanes(struct task **lanes, size_t lane_count) {
    size_t task_count = 0;
    RETURN_IF_FAILED(check_lanes(lanes, lane_count, &task_count));
    if (task_count == 0) {
        return RONDO_OK;
    }
    struct gpu_lane *gpu_lanes = calloc(lane_count, sizeof *gpu_lanes);
    struct gpu_task *gpu_tasks = calloc(task_count, sizeof *gpu_tasks);
    const rondo_status status = gpu_lanes && gpu_tasks
                                    ? enqueue(lanes, lane_count, gpu_lanes, gpu_tasks)
                                    : fail_no_memory("a group");
    free(gpu_lanes);
    free(gpu_tasks);
    /* Some of the group may be enqueued and some not, so none of its communicators can go on. */
    for (size_t i = 0; status != RONDO_OK && i < lane_count; i++) {
        comm_fail_with_last_error(lanes[i]->comm, status);
    }
    return status;
}

#include "comm/lanes.h"

#include "comm/jobs.h"

#include <stdlib.h>

/* Going backwards, each task becomes the head of its lane. */
static size_t sort_into_lanes(struct task *tasks, size_t task_count, struct task **lanes) {
    size_t lane_count = 0;
    for (size_t i = task_count; i-- > 0;) {
        size_t lane = 0;
        while (lane < lane_count && !tasks_share_a_lane(lanes[lane], &tasks[i])) {
            lane++;
        }
        tasks[i].next_in_lane = lane < lane_count ? lanes[lane] : NULL;
        tasks[i].last_in_lane = lane < lane_count ? lanes[lane]->last_in_lane : &tasks[i];
        lanes[lane] = &tasks[i];
        lane_count += lane == lane_count;
    }
    return lane_count;
}

static struct task *find_other_half(struct task **lanes, size_t lane_count,
                                    const struct task *task) {
    for (size_t i = 0; i < lane_count; i++) {
        if (lanes[i] != task && lanes[i]->comm == task->comm && task_is_with_self(lanes[i])) {
            return lanes[i];
        }
    }
    return NULL;
}

static rondo_status pair_up(struct task *send, struct task *receive) {
    for (; send && receive; send = send->next_in_lane, receive = receive->next_in_lane) {
        const struct operation *sent = &send->operation;
        const struct operation *expected = &receive->operation;
        if (sent->input_bytes != expected->output_bytes ||
            !moved_types_match(sent->type, expected->type)) {
            return fail(RONDO_ERROR_USAGE, "rank %d sends itself %zu %s, but receives %zu %s",
                        send->comm->rank, sent->count, type_table[sent->type].name, expected->count,
                        type_table[expected->type].name);
        }
        send->operation.output = expected->output;
        send->operation.output_bytes = expected->output_bytes;
    }
    if (send || receive) {
        return fail(RONDO_ERROR_USAGE,
                    "a send to oneself and its receive must be in the same group");
    }
    return RONDO_OK;
}

/* Each send to oneself becomes a copy into the output of its receive, which then does nothing. */
static rondo_status pair_own_transfers(struct task **lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        if (!task_is_with_self(lanes[i])) {
            continue;
        }
        struct task *other = find_other_half(lanes, lane_count, lanes[i]);
        const bool is_send = lanes[i]->operation.kind == KIND_SEND;
        RETURN_IF_FAILED(is_send ? pair_up(lanes[i], other) : pair_up(other, lanes[i]));
    }
    return RONDO_OK;
}

static rondo_status run_on_host(struct task **lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        if (proxy_is_busy(lanes[i]->comm->proxy)) {
            return jobs_run_lanes(lanes, lane_count);
        }
    }
    return drive_host_lanes(lanes, lane_count);
}

/* Enqueues the device lanes of one sort, and leaves the rest. */
static rondo_status run_on_device(struct task ***rest, size_t *rest_count, bool are_ferried) {
    struct task **lanes = *rest;
    size_t count = 0;
    for (size_t i = 0; i < *rest_count; i++) {
        struct task *lane = lanes[i];
        if (lane->comm->gpu && lane->comm->is_ferried == are_ferried) {
            lanes[i] = lanes[count];
            lanes[count++] = lane;
        }
    }
    *rest += count;
    *rest_count -= count;
    return count > 0 ? drive_device_lanes(lanes, count) : RONDO_OK;
}

/* Device lanes go first: enqueueing them does not wait, and host lanes do. */
static rondo_status run(struct task **lanes, size_t lane_count, rondo_request **request) {
    RETURN_IF_FAILED(pair_own_transfers(lanes, lane_count));
    RETURN_IF_FAILED(run_on_device(&lanes, &lane_count, false));
    RETURN_IF_FAILED(run_on_device(&lanes, &lane_count, true));
    return request ? jobs_start(lanes, lane_count, request) : run_on_host(lanes, lane_count);
}

rondo_status lanes_run(struct task *tasks, size_t task_count, rondo_request **request) {
    struct task **lanes = malloc(max_size(task_count, 1) * sizeof(struct task *));
    if (!lanes) {
        return fail_no_memory("a group");
    }

    const rondo_status status = run(lanes, sort_into_lanes(tasks, task_count, lanes), request);

    free((void *)lanes);
    return status;
}

#include "comm/lanes.h"

#include "comm/jobs.h"
#include "comm/overlap.h"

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
        receive->operation.input = sent->input;
        receive->call = max_size(receive->call, send->call);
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

static bool is_on_gpu(const struct task *lane) {
    return comm_runs_on_gpu(lane->comm);
}

static bool is_ferried(const struct task *lane) {
    return lane->comm->gpu && lane->comm->is_ferried;
}

static bool is_alone(const struct task *lane) {
    return lane->comm->rank_count == 1;
}

/* Runs the lanes of one sort, and leaves the rest. */
static rondo_status run_sort(struct task ***rest, size_t *rest_count,
                             bool (*is_of_sort)(const struct task *),
                             rondo_status (*drive)(struct task **, size_t)) {
    struct task **lanes = *rest;
    size_t count = 0;
    for (size_t i = 0; i < *rest_count; i++) {
        struct task *lane = lanes[i];
        if (is_of_sort(lane)) {
            lanes[i] = lanes[count];
            lanes[count++] = lane;
        }
    }
    *rest += count;
    *rest_count -= count;
    return count > 0 ? drive(lanes, count) : RONDO_OK;
}

static rondo_status run_in_turn(struct task **lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        RETURN_IF_FAILED(run_on_host(&lanes[i], 1));
    }
    return RONDO_OK;
}

/* Device lanes go first: enqueueing them does not wait, and host lanes do. */
static rondo_status run(struct task **lanes, size_t lane_count, struct remedy *remedy,
                        rondo_request **request) {
    RETURN_IF_FAILED(pair_own_transfers(lanes, lane_count));
    RETURN_IF_FAILED(overlap_resolve(lanes, lane_count, remedy));
    RETURN_IF_FAILED(run_sort(&lanes, &lane_count, is_on_gpu, drive_device_lanes));
    RETURN_IF_FAILED(run_sort(&lanes, &lane_count, is_ferried, drive_device_lanes));
    if (remedy->runs_local_first) {
        RETURN_IF_FAILED(run_sort(&lanes, &lane_count, task_is_with_self, run_in_turn));
        RETURN_IF_FAILED(run_sort(&lanes, &lane_count, is_alone, run_in_turn));
    }
    return request ? jobs_start(lanes, lane_count, &remedy->saved_inputs, request)
                   : run_on_host(lanes, lane_count);
}

rondo_status lanes_run(struct task *tasks, size_t task_count, rondo_request **request) {
    struct task **lanes = malloc(max_size(task_count, 1) * sizeof(struct task *));
    if (!lanes) {
        return fail_no_memory("a group");
    }
    struct remedy remedy = {0};
    const rondo_status status =
        run(lanes, sort_into_lanes(tasks, task_count, lanes), &remedy, request);
    free(remedy.saved_inputs);
    free((void *)lanes);
    return status;
}

rondo_status lanes_check_uneven(const rondo_comm *comm, enum kind kind,
                                const struct operation *transfers) {
    const size_t count = 2 * (size_t)comm->rank_count;
    struct task *tasks = calloc(count, sizeof *tasks);
    struct task **lanes = calloc(count, sizeof(struct task *));
    rondo_status status = tasks && lanes ? RONDO_OK : fail_no_memory("an uneven collective");
    for (size_t i = 0; status == RONDO_OK && i < count; i++) {
        tasks[i].comm = (rondo_comm *)comm;
        tasks[i].operation = transfers[i];
        tasks[i].called_as = kind;
        lanes[i] = &tasks[i];
    }
    if (status == RONDO_OK) {
        status = pair_own_transfers(lanes, count);
    }
    if (status == RONDO_OK) {
        status = overlap_resolve(lanes, count, NULL);
    }
    free((void *)lanes);
    free(tasks);
    return status;
}

#include "comm/sweep.h"

#include "comm/health.h"
#include "comm/host_driver.h"
#include "trace/states.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A thread that drives several communicators cannot sleep on all their doorbells. */
#define SLEEP_WITHOUT_DOORBELL (2 * MILLISECOND)

static void stop_waiting(struct sweep *sweep) {
    if (sweep->is_waiting) {
        backoff_end(&sweep->backoff);
        sweep->is_waiting = false;
    }
}

/* Returns the next task of the lane. */
static struct task *end_task(struct sweep *sweep, struct task *task, rondo_status status) {
    struct task *next = task->next_in_lane;
    if (next) {
        next->last_in_lane = task->last_in_lane;
    }
    if (!operation_is_transfer(&task->operation)) {
        host_executor_end_collective(&task->comm->host);
    }
    stop_waiting(sweep); /* while the communicator, whose doorbell it uses, is sure to be there */
    sweep->end_task(sweep, task, status);
    return next;
}

static struct task *drop_lane(struct sweep *sweep, struct task *task, rondo_status status) {
    stall_end(task->comm);
    while (task) {
        task = end_task(sweep, task, status);
    }
    return NULL;
}

static rondo_status start_task(struct task *task) {
    RETURN_IF_FAILED(comm_status(task->comm));
    struct operation *operation = &task->operation;
    if (task_is_with_self(task)) {
        if (operation->input_bytes > 0 && operation->output != operation->input) {
            memmove(operation->output, operation->input, operation->input_bytes);
        }
        return RONDO_OK;
    }
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(host_prepare(task->comm, operation, &schedule));
    if (!task->is_signed) {
        task_sign(task->comm, operation);
    }
    task->schedule = *schedule;
    host_run_start(&task->run, &task->comm->host, &task->schedule, operation);
    task->run.peer = task->comm->rank;
    return RONDO_OK;
}

/* Starts the first task from `task` on that needs a peer, and returns it, or NULL. */
static struct task *start_lane(struct sweep *sweep, struct task *task) {
    while (task) {
        const rondo_status status = start_task(task);
        if (status != RONDO_OK) {
            return drop_lane(sweep, task, status);
        }
        if (!task_is_with_self(task)) {
            break;
        }
        task = end_task(sweep, task, RONDO_OK);
    }
    return task;
}

void sweep_add_lane(struct sweep *sweep, struct task *first) {
    stop_waiting(sweep);
    stall_end(first->comm);
    struct task *running = start_lane(sweep, first);
    if (running) {
        sweep->lanes[sweep->lane_count++] = running;
    }
}

static double timeout_of(const struct task *task) {
    const double seconds = task->job ? task->timeout : task->comm->options.settings.timeout;
    return seconds > 0 ? seconds : INFINITY;
}

/* Only a running task can time out, so those ahead of a more urgent one take on its timeout. */
static void pass_timeout_ahead(struct task *running, const struct task *urgent) {
    stall_end(urgent->comm); /* its wait starts now */
    for (struct task *ahead = running; ahead; ahead = ahead->next_in_lane) {
        if (timeout_of(urgent) < timeout_of(ahead)) {
            ahead->timeout = urgent->timeout;
        }
    }
}

void sweep_append(struct sweep *sweep, struct task *first) {
    for (size_t i = 0; i < sweep->lane_count; i++) {
        struct task *running = sweep->lanes[i];
        if (tasks_share_a_lane(running, first)) {
            if (timeout_of(first) < timeout_of(running->last_in_lane)) {
                pass_timeout_ahead(running, first);
            }
            running->last_in_lane->next_in_lane = first;
            running->last_in_lane = first->last_in_lane;
            return;
        }
    }
    sweep_add_lane(sweep, first);
}

/* Returns the task that is running afterwards, or NULL. */
static struct task *follow_up(struct sweep *sweep, struct task *task, enum run_outcome outcome) {
    stall_end(task->comm);
    stop_waiting(sweep);
    if (outcome == RUN_DONE) {
        return start_lane(sweep, end_task(sweep, task, RONDO_OK));
    }
    const rondo_status status = outcome == RUN_ADVANCED
                                    ? comm_status(task->comm)
                                    : host_fail_run(task->comm, &task->run, outcome);
    return status == RONDO_OK ? task : drop_lane(sweep, task, status);
}

bool sweep_advance(struct sweep *sweep) {
    const bool is_wary = sweep->is_waiting && sweep->backoff.spins_left == 0;
    const bool is_long = is_wary && sweep->backoff.waited > LONG_WAIT;
    bool advanced = false;
    size_t kept = 0;
    for (size_t i = 0; i < sweep->lane_count; i++) {
        struct task *task = sweep->lanes[i];
        const enum run_outcome outcome = is_wary
                                             ? host_advance_warily(task->comm, &task->run, is_long)
                                             : host_run_advance(&task->run);
        if (outcome != RUN_BLOCKED) {
            advanced = true;
            task = follow_up(sweep, task, outcome);
        }
        if (task) {
            sweep->lanes[kept++] = task;
        }
    }
    sweep->lane_count = kept;
    return advanced;
}

/* Each communicator is checked at its first lane. An error shows at the lanes' next look. */
static void check_long_waits(const struct sweep *sweep) {
    struct task *const *lanes = sweep->lanes;
    const bool is_settled = sweep->is_settled(sweep);
    for (size_t i = 0; i < sweep->lane_count; i++) {
        struct rank_set blockers = {0};
        const struct task *most_urgent = lanes[i];
        bool is_first = true;
        for (size_t other = 0; is_first && other < sweep->lane_count; other++) {
            if (lanes[other]->comm == lanes[i]->comm) {
                rank_set_add(&blockers, lanes[other]->run.peer);
                is_first = other >= i;
                if (timeout_of(lanes[other]) < timeout_of(most_urgent)) {
                    most_urgent = lanes[other];
                }
            }
        }
        if (is_first) {
            host_check_long_wait(lanes[i]->comm, &most_urgent->run, &blockers, is_settled,
                                 timeout_of(most_urgent));
        }
    }
}

static void start_waiting(struct sweep *sweep) {
    sweep->is_waiting = true;
    sweep->backoff = host_start_waiting(sweep->lanes[0]->comm);
    for (size_t i = 1; i < sweep->lane_count; i++) {
        if (sweep->lanes[i]->comm != sweep->lanes[0]->comm) {
            sweep->backoff.doorbell = NULL;
            sweep->backoff.longest_sleep = SLEEP_WITHOUT_DOORBELL;
        }
    }
}

void sweep_pause(struct sweep *sweep, int64_t limit) {
    struct backoff *backoff = &sweep->backoff;
    if (!sweep->is_waiting) {
        start_waiting(sweep);
    }
    if (backoff->waited > LONG_WAIT) {
        check_long_waits(sweep);
    }
    const int64_t usual_limit = backoff->longest_sleep;
    backoff->longest_sleep = limit < usual_limit ? limit : usual_limit;
    host_pause(sweep->lanes[0]->comm, backoff);
    backoff->longest_sleep = usual_limit;
}

/* ---- A blocking group ---- */

struct blocking_sweep {
    struct sweep sweep;
    struct failure first_failure;
};

/* The other lanes go on after a failure: they may be other communicators'. */
static void end_blocking_task(struct sweep *sweep, struct task *task, rondo_status status) {
    struct failure *first = &((struct blocking_sweep *)sweep)->first_failure;
    if (status != RONDO_OK && first->status == RONDO_OK) {
        first->status = status;
        snprintf(first->text, sizeof first->text, "%s", rondo_last_error());
    }
    if (!task->next_in_lane) {
        atomic_fetch_sub(&task->comm->running_lanes, 1);
    }
}

static bool is_always_settled(const struct sweep *sweep) {
    (void)sweep;
    return true;
}

rondo_status drive_host_lanes(struct task **lanes, size_t lane_count) {
    const int64_t wait_start = trace_time();
    struct blocking_sweep blocking;
    struct sweep *sweep = &blocking.sweep;
    *sweep = (struct sweep){
        .lanes = lanes, .end_task = end_blocking_task, .is_settled = is_always_settled};
    blocking.first_failure.status = RONDO_OK;
    for (size_t i = 0; i < lane_count; i++) {
        atomic_fetch_add(&lanes[i]->comm->running_lanes, 1);
        sweep_add_lane(sweep, lanes[i]);
    }
    while (sweep->lane_count > 0) {
        if (!sweep_advance(sweep)) {
            sweep_pause(sweep, INT64_MAX);
        }
    }
    trace_since(wait_start, EVENT_WAIT, 0);
    if (blocking.first_failure.status != RONDO_OK) {
        status_remember(blocking.first_failure.text);
    }
    return blocking.first_failure.status;
}

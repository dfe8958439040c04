#include "comm/ferry_driver.h"

#include "comm/health.h"
#include "comm/sweep.h"
#include "exec/gpu/ferry.h"
#include "trace/states.h"

#include <stdlib.h>

/* A stream cannot wake a thread, so the proxy looks for its posts this often. */
#define POLL (50 * MICROSECOND)
#define DORMANT_POLL (1 * MILLISECOND)
#define DORMANT_AFTER (1 * SECOND)
#define REST (1 * SECOND)

struct ferry_lane {
    struct task task; /* the latest load */
    bool is_running;
    bool is_last_load;
};

struct ferry_driver {
    struct sweep sweep;
    rondo_comm *comm;
    struct backoff idleness; /* while no load is running */
    size_t group_lanes;      /* of the group under way */
    size_t ended_lanes;
    struct span state;
    struct ferry_lane lanes[]; /* and then the sweep's */
};

/* After a failure the gate stays closed, which holds the stream. */
static void end_load(struct sweep *sweep, struct task *task, rondo_status status) {
    struct ferry_driver *driver = (struct ferry_driver *)sweep;
    struct ferry_lane *lane = (struct ferry_lane *)task;
    if (status != RONDO_OK) {
        return;
    }
    lane->is_running = false;
    if (lane->is_last_load && ++driver->ended_lanes == driver->group_lanes) {
        driver->ended_lanes = 0;
    }
    const int64_t arrived =
        task->run.tracing == TRACING_BEGUN ? task->run.traced.span.event.arrived : 0;
    ferry_give_back(driver->comm->gpu, (size_t)(lane - driver->lanes),
                    task->operation.signature.call, arrived);
}

/* Later groups stand behind this one, so only its own lanes can post more. */
static bool needs_no_post(const struct sweep *sweep) {
    const struct ferry_driver *driver = (const struct ferry_driver *)sweep;
    return sweep->lane_count + driver->ended_lanes == driver->group_lanes;
}

/* Every load of an operation bears the signature, and uses the scalar, of the whole. */
static void start_load(struct ferry_driver *driver, struct ferry_lane *lane,
                       const struct ferry_load *load) {
    struct operation operation = load->operation;
    if (load->starts_operation) {
        operation.count = load->whole_count;
        task_sign(driver->comm, &operation);
        operation.count = load->operation.count;
    } else {
        operation.signature = lane->task.operation.signature;
        operation.scalar = lane->task.operation.scalar;
    }
    lane->task = (struct task){.comm = driver->comm, .operation = operation, .is_signed = true};
    lane->is_running = true;
    lane->is_last_load = load->ends_lane;
    driver->group_lanes = load->lane_count;
    sweep_add_lane(&driver->sweep, &lane->task);
}

static bool start_posted_loads(struct ferry_driver *driver) {
    struct gpu_executor *executor = driver->comm->gpu;
    const size_t lane_count = ferry_lanes_in_use(executor);
    bool started = false;
    for (size_t number = 0; number < lane_count; number++) {
        struct ferry_load load;
        if (!driver->lanes[number].is_running && ferry_take(executor, number, &load)) {
            trace_state(&driver->state, EVENT_NONE);
            const int64_t start = trace_time();
            start_load(driver, &driver->lanes[number], &load);
            trace_since(start, EVENT_APPEND, 1);
            started = true;
        }
    }
    return started;
}

static void await_post(struct ferry_driver *driver) {
    struct proxy *proxy = driver->comm->proxy;
    const struct gpu_executor *executor = driver->comm->gpu;
    struct backoff *idleness = &driver->idleness;
    const enum ferry_outlook outlook = ferry_outlook(executor);
    if (outlook == FERRY_HAS_CALLS ||
        (outlook == FERRY_HAS_GRAPHS && idleness->waited < DORMANT_AFTER)) {
        idleness->longest_sleep = idleness->waited < DORMANT_AFTER ? POLL : DORMANT_POLL;
        trace_state(&driver->state, EVENT_IDLE);
        backoff_pause(idleness);
        return;
    }
    doorbell_arm(&proxy->doorbell);
    if (ferry_outlook(executor) == outlook && !atomic_load(&proxy->is_stopped)) {
        trace_state(&driver->state, EVENT_SLEEP);
        doorbell_sleep(&proxy->doorbell, outlook == FERRY_IDLE ? REST : DORMANT_POLL);
    }
    doorbell_disarm(&proxy->doorbell);
}

static void serve(struct proxy *proxy) {
    struct ferry_driver *driver = proxy_dequeue(proxy);
    if (!driver) { /* it is counted before it is queued */
        proxy_end_turn(proxy, 0);
        return;
    }
    rondo_comm *comm = driver->comm;
    struct sweep *sweep = &driver->sweep;
    while (atomic_load(&comm->status) == RONDO_OK && !atomic_load(&proxy->is_stopped)) {
        const bool started = start_posted_loads(driver);
        if (sweep_advance(sweep) || started) {
            driver->idleness = backoff_start(NULL, POLL, comm->ranks_per_core > 1);
        } else if (sweep->lane_count > 0) {
            sweep_pause(sweep, needs_no_post(sweep) ? INT64_MAX : POLL);
        } else {
            await_post(driver);
        }
    }
    trace_state(&driver->state, EVENT_NONE);
    stall_end(comm);
    free(driver);
    proxy_end_turn(proxy, 1);
}

rondo_status ferry_driver_start(rondo_comm *comm) {
    if (atomic_load(&comm->proxy->has_thread)) {
        return RONDO_OK;
    }
    const size_t most_lanes = 2 * (size_t)comm->rank_count - 1;
    struct ferry_driver *driver =
        calloc(1, sizeof *driver + most_lanes * (sizeof *driver->lanes + sizeof(struct task *)));
    if (!driver) {
        return fail_no_memory("the proxy");
    }
    driver->comm = comm;
    driver->sweep = (struct sweep){.lanes = (struct task **)(driver->lanes + most_lanes),
                                   .end_task = end_load,
                                   .is_settled = needs_no_post};
    const rondo_status status = proxy_start(comm->proxy, serve);
    if (status != RONDO_OK || proxy_enqueue(comm->proxy, driver, 1) != PROXY_ACCEPTED) {
        free(driver);
    }
    proxy_hurry(comm->proxy);
    return status;
}

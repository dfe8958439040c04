/* Drives host operations on the caller's thread, and waits while they cannot advance. */
#include "base/backoff.h"
#include "comm/health.h"
#include "comm/task.h"
#include "comm/verdict.h"

#include <stdio.h>
#include <string.h>

#define SLEEP_WITH_BELL (50 * MILLISECOND)
/* A thread that drives several communicators cannot sleep on all their bells. */
#define SLEEP_WITHOUT_BELL (2 * MILLISECOND)
/* Before this, a wait looks only at the rank that blocks it. */
#define LONG_WAIT (1 * MILLISECOND)

static rondo_status prepare(rondo_comm *comm, struct operation *operation,
                            const struct host_schedule **schedule) {
    const rondo_status status = recipes_find(&comm->recipes, comm, operation, schedule);
    if (UNLIKELY(status != RONDO_OK)) {
        return comm_fail_with_last_error(comm, status);
    }
    if (UNLIKELY(operation->scalar_on_device)) {
        const void *scalar = (const void *)(uintptr_t)operation->scalar;
        operation->scalar = 0;
        memcpy(&operation->scalar, scalar, type_table[operation->type].bytes);
    }
    task_sign(comm, operation);
    return RONDO_OK;
}

static bool has_called(const rondo_comm *comm, const struct operation *operation, int peer) {
    const uint32_t latest = history_latest(&comm->roster.cards[peer].history);
    return !operation_is_transfer(operation) && !call_is_before(latest, operation->signature.call);
}

static bool result_depends_on(const rondo_comm *comm, const struct operation *operation, int peer) {
    const enum rooted rooted = kind_table[operation->kind].rooted;
    return rooted == ROOTED_NOT || operation->root == (rooted == ROOTED_INPUT ? peer : comm->rank);
}

/* The run takes its steps in order, so a live but slow rank could hide one that is gone. */
static int find_gone_source(const rondo_comm *comm, const struct host_run *run) {
    for (int peer = 0; !operation_is_transfer(run->operation) && peer < comm->rank_count; peer++) {
        if (peer == comm->rank || !roster_is_gone(&comm->roster, peer)) {
            continue;
        }
        if (host_run_lacks_messages(run, peer) || (!has_called(comm, run->operation, peer) &&
                                                   result_depends_on(comm, run->operation, peer))) {
            return peer;
        }
    }
    return -1;
}

static rondo_status fail_for_absence(rondo_comm *comm, const struct host_run *run, int peer) {
    struct notice notice;
    signature_name_call(&run->operation->signature, run->operation->kind, notice.call,
                        sizeof notice.call);
    return comm_fail_for_absence(comm, peer, notice.call);
}

/* `blockers` are those of all the communicator's runs, of which this is one. */
static rondo_status check_long_wait(rondo_comm *comm, const struct host_run *run,
                                    const struct rank_set *blockers) {
    const struct operation *operation = run->operation;
    struct notice notice = {.blocker = run->peer,
                            .suspect = run->peer,
                            .suspect_has_called = has_called(comm, operation, run->peer),
                            .is_settled = true,
                            .blockers = *blockers};
    signature_name_call(&operation->signature, operation->kind, notice.call, sizeof notice.call);
    /* A rank that has made the call is probably waiting too: look for a better suspect. */
    for (int peer = 0; notice.suspect_has_called && peer < comm->rank_count; peer++) {
        if (!has_called(comm, operation, peer)) {
            notice.suspect = peer;
            notice.suspect_has_called = false;
        } else if (roster_is_silent(&comm->roster, peer) && !roster_is_gone(&comm->roster, peer)) {
            notice.suspect = peer;
        }
    }
    return stall_check(comm, &notice);
}

/* A blocked run, with the checks that are too dear to make while spinning. */
static enum run_outcome advance_warily(rondo_comm *comm, struct host_run *run, bool is_long) {
    run->status = comm_status(comm);
    if (run->status != RONDO_OK) {
        return RUN_FAILED;
    }
    /* Looked at first: whatever the peer sent before it went is then there for the run to find. */
    const int peer = run->peer;
    const bool peer_is_gone = roster_is_gone(&comm->roster, peer);
    const enum run_outcome outcome = host_run_advance(run);
    if (outcome != RUN_BLOCKED) {
        return outcome;
    }
    int gone = peer_is_gone && run->peer == peer ? peer : -1;
    if (gone < 0 && is_long) {
        gone = find_gone_source(comm, run);
    }
    if (gone < 0) {
        return RUN_BLOCKED;
    }
    run->status = fail_for_absence(comm, run, gone);
    return RUN_FAILED;
}

static rondo_status fail_run(rondo_comm *comm, const struct host_run *run,
                             enum run_outcome outcome) {
    if (outcome == RUN_MISMATCH) {
        return verdict_on_message(comm, run->operation, run->peer, &run->disagreeing);
    }
    return comm_fail(comm, run->status, rondo_last_error());
}

static struct backoff start_waiting(const rondo_comm *comm) {
    return backoff_start(&comm->card->caller_bell, SLEEP_WITH_BELL, comm->crowded);
}

static enum run_outcome wait_to_advance(rondo_comm *comm, struct host_run *run) {
    struct backoff backoff = start_waiting(comm);
    enum run_outcome outcome = RUN_BLOCKED;
    while (outcome == RUN_BLOCKED && backoff_spin(&backoff)) {
        outcome = host_run_advance(run);
    }
    if (outcome != RUN_BLOCKED) {
        return outcome;
    }
    while (outcome == RUN_BLOCKED) {
        backoff_pause(&backoff);
        const bool is_long = backoff.waited > LONG_WAIT;
        outcome = advance_warily(comm, run, is_long);
        if (outcome == RUN_BLOCKED && is_long) {
            struct rank_set blockers = {0};
            rank_set_add(&blockers, run->peer);
            run->status = check_long_wait(comm, run, &blockers);
            outcome = run->status == RONDO_OK ? RUN_BLOCKED : RUN_FAILED;
        }
    }
    stall_end(comm);
    backoff_end(&backoff);
    return outcome;
}

static rondo_status run_alone(rondo_comm *comm, struct operation *operation) {
    const struct host_schedule *schedule = NULL;
    RETURN_IF_FAILED(prepare(comm, operation, &schedule));
    struct host_run run;
    host_run_start(&run, &comm->host, schedule, operation);
    enum run_outcome outcome = host_run_advance(&run);
    while (outcome == RUN_ADVANCED || outcome == RUN_BLOCKED) {
        run.status = comm_status(comm);
        outcome = run.status == RONDO_OK ? wait_to_advance(comm, &run) : RUN_FAILED;
    }
    return LIKELY(outcome == RUN_DONE) ? RONDO_OK : fail_run(comm, &run, outcome);
}

rondo_status drive_host_call(rondo_comm *comm, struct operation *operation) {
    atomic_store_explicit(&comm->card->in_call, true, memory_order_relaxed);
    const rondo_status status = run_alone(comm, operation);
    atomic_store_explicit(&comm->card->in_call, false, memory_order_relaxed);
    return status;
}

/* Moves `*lane` to its first task that needs a peer, or to NULL, and starts that task. */
static rondo_status start_next(struct task **lane) {
    for (; *lane && task_is_with_self(*lane); *lane = (*lane)->next_in_lane) {
        const struct operation *copy = &(*lane)->operation;
        if (copy->input_bytes > 0 && copy->output != copy->input) {
            memmove(copy->output, copy->input, copy->input_bytes);
        }
    }
    struct task *task = *lane;
    if (!task) {
        return RONDO_OK;
    }
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(comm_status(task->comm));
    RETURN_IF_FAILED(prepare(task->comm, &task->operation, &schedule));
    task->schedule = *schedule;
    host_run_start(&task->run, &task->comm->host, &task->schedule, &task->operation);
    task->run.peer = task->comm->rank;
    return RONDO_OK;
}

struct sweep {
    struct backoff backoff;
    bool advanced;
    struct failure first_failure;
};

/* A lane that fails is dropped, and the others go on: they may be other communicators'. */
static void step_lane(struct task **lane, struct sweep *sweep,
                      rondo_status (*step)(struct task **, struct sweep *)) {
    rondo_comm *comm = (*lane)->comm;
    const rondo_status status = step(lane, sweep);
    if (status != RONDO_OK && sweep->first_failure.status == RONDO_OK) {
        sweep->first_failure.status = status;
        snprintf(sweep->first_failure.text, sizeof sweep->first_failure.text, "%s",
                 rondo_last_error());
    }
    if (status != RONDO_OK || !*lane) {
        *lane = NULL;
        sweep->advanced = true;
        atomic_fetch_sub(&comm->running_lanes, 1);
    }
}

static rondo_status start_lane(struct task **lane, struct sweep *sweep) {
    (void)sweep;
    atomic_fetch_add(&(*lane)->comm->running_lanes, 1);
    RETURN_IF_FAILED(comm_status((*lane)->comm));
    return start_next(lane);
}

static rondo_status advance_lane(struct task **lane, struct sweep *sweep) {
    struct task *task = *lane;
    const enum run_outcome outcome =
        sweep->backoff.spins_left > 0
            ? host_run_advance(&task->run)
            : advance_warily(task->comm, &task->run, sweep->backoff.waited > LONG_WAIT);
    if (outcome == RUN_BLOCKED) {
        return RONDO_OK;
    }
    stall_end(task->comm);
    sweep->advanced = true;
    if (outcome == RUN_ADVANCED) {
        return comm_status(task->comm);
    }
    if (outcome != RUN_DONE) {
        return fail_run(task->comm, &task->run, outcome);
    }
    *lane = task->next_in_lane;
    return start_next(lane);
}

/* Each communicator is checked at its first lane. An error shows at the lanes' next look. */
static void check_long_waits(struct task *const *lanes, size_t lane_count) {
    for (size_t i = 0; i < lane_count; i++) {
        struct rank_set blockers = {0};
        bool is_first = true;
        for (size_t other = 0; is_first && other < lane_count; other++) {
            if (lanes[other]->comm == lanes[i]->comm) {
                rank_set_add(&blockers, lanes[other]->run.peer);
                is_first = other >= i;
            }
        }
        if (is_first) {
            check_long_wait(lanes[i]->comm, &lanes[i]->run, &blockers);
        }
    }
}

static struct backoff start_waiting_for_all(struct task *const *lanes, size_t lane_count) {
    struct backoff backoff = start_waiting(lanes[0]->comm);
    for (size_t i = 1; i < lane_count; i++) {
        if (lanes[i]->comm != lanes[0]->comm) {
            backoff.bell = NULL;
            backoff.longest_sleep = SLEEP_WITHOUT_BELL;
        }
    }
    return backoff;
}

rondo_status drive_host_lanes(struct task **lanes, size_t lane_count) {
    const struct backoff fresh = start_waiting_for_all(lanes, lane_count);
    struct sweep sweep;
    sweep.backoff = fresh;

    sweep.first_failure.status = RONDO_OK;
    for (size_t i = 0; i < lane_count; i++) {
        step_lane(&lanes[i], &sweep, start_lane);
    }
    while (lane_count > 0) {
        sweep.advanced = false;
        size_t kept = 0;
        for (size_t i = 0; i < lane_count; i++) {
            if (lanes[i]) {
                step_lane(&lanes[i], &sweep, advance_lane);
            }
            if (lanes[i]) {
                lanes[kept++] = lanes[i];
            }
        }
        lane_count = kept;
        if (sweep.advanced || lane_count == 0) {
            backoff_end(&sweep.backoff);
            sweep.backoff = fresh;

        } else {
            if (sweep.backoff.waited > LONG_WAIT) {
                check_long_waits(lanes, lane_count);
            }
            backoff_pause(&sweep.backoff);
        }
    }
    if (sweep.first_failure.status != RONDO_OK) {
        status_remember(sweep.first_failure.text);
    }
    return sweep.first_failure.status;
}

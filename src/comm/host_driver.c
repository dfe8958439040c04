/* Drives host operations on the caller's thread, and waits while they cannot advance. */
#include "base/backoff.h"
#include "comm/health.h"
#include "comm/task.h"
#include "comm/verdict.h"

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

static void describe(const struct operation *operation, struct text *text) {
    const char *noun = operation_is_transfer(operation) ? kind_table[operation->kind].name : "call";
    text_add(text, "%s %u (", noun, operation->signature.call);
    signature_describe(&operation->signature, text);
    text_add(text, ")");
}

static bool has_called(const rondo_comm *comm, const struct operation *operation, int peer) {
    const uint32_t latest = history_latest(&comm->roster.cards[peer].history);
    return !operation_is_transfer(operation) && !call_is_before(latest, operation->signature.call);
}

/* The run takes its steps in order, so a live but slow rank could hide one that is gone. */
static int find_gone_source(const rondo_comm *comm, const struct host_run *run) {
    for (int peer = 0; !operation_is_transfer(run->operation) && peer < comm->rank_count; peer++) {
        if (roster_is_gone(&comm->roster, peer) && !has_called(comm, run->operation, peer) &&
            host_run_hears_from(run, peer)) {
            return peer;
        }
    }
    return -1;
}

static rondo_status fail_for_absence(rondo_comm *comm, const struct host_run *run, int peer) {
    struct text what = {0};
    describe(run->operation, &what);
    return comm_fail_for_absence(comm, peer, what.string);
}

static rondo_status check_long_wait(rondo_comm *comm, const struct host_run *run,
                                    struct stall *stall) {
    const int gone = find_gone_source(comm, run);
    if (gone >= 0) {
        return fail_for_absence(comm, run, gone);
    }
    struct text what = {0};
    describe(run->operation, &what);
    struct awaited awaited = {.peer = run->peer,
                              .has_called = has_called(comm, run->operation, run->peer),
                              .what = what.string};
    /* A rank that has made the call is probably waiting too: name one that has not. */
    for (int peer = 0; awaited.has_called && peer < comm->rank_count; peer++) {
        if (!has_called(comm, run->operation, peer)) {
            awaited.peer = peer;
            awaited.has_called = false;
        }
    }
    return comm_check_stall(comm, stall, &awaited);
}

/* A blocked run, with the checks that are too dear to make while spinning. */
static enum run_outcome advance_warily(rondo_comm *comm, struct host_run *run) {
    run->status = comm_status(comm);
    if (run->status != RONDO_OK) {
        return RUN_FAILED;
    }
    /* Looked at first: whatever the peer sent before it went is then there for the run to find. */
    const int peer = run->peer;
    const bool peer_is_gone = roster_is_gone(&comm->roster, peer);
    const enum run_outcome outcome = host_run_advance(run);
    if (outcome == RUN_BLOCKED && peer_is_gone && run->peer == peer) {
        run->status = fail_for_absence(comm, run, peer);
        return RUN_FAILED;
    }
    return outcome;
}

static rondo_status fail_run(rondo_comm *comm, const struct host_run *run,
                             enum run_outcome outcome) {
    if (outcome == RUN_MISMATCH) {
        return verdict_on_message(comm, run->operation, run->peer, &run->disagreeing);
    }
    return comm_fail(comm, run->status, rondo_last_error());
}

static struct backoff start_waiting(const rondo_comm *comm) {
    return backoff_start(&roster_own_card(&comm->roster)->caller_bell, SLEEP_WITH_BELL,
                         comm->crowded);
}

static enum run_outcome wait_to_advance(rondo_comm *comm, struct host_run *run) {
    struct backoff backoff = start_waiting(comm);
    enum run_outcome outcome = RUN_BLOCKED;
    while (outcome == RUN_BLOCKED && backoff_spin(&backoff)) {
        outcome = host_run_advance(run);
    }
    struct stall stall = {0};
    while (outcome == RUN_BLOCKED) {
        backoff_pause(&backoff);
        outcome = advance_warily(comm, run);
        if (outcome == RUN_BLOCKED && backoff.waited > LONG_WAIT) {
            run->status = check_long_wait(comm, run, &stall);
            outcome = run->status == RONDO_OK ? RUN_BLOCKED : RUN_FAILED;
        }
    }
    backoff_end(&backoff);
    return outcome;
}

static rondo_status run_alone(rondo_comm *comm, struct operation *operation) {
    const struct host_schedule *schedule;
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
    atomic_store_explicit(&comm->in_call, true, memory_order_relaxed);
    const rondo_status status = run_alone(comm, operation);
    atomic_store_explicit(&comm->in_call, false, memory_order_release);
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
    struct stall stall;
    bool advanced;
    struct failure first_failure;
};

/* A lane that fails is dropped, and the others go on: they may be other communicators'. */
static void drop_if_failed(struct task **lane, rondo_status status, struct sweep *sweep) {
    if (status == RONDO_OK) {
        return;
    }
    if (sweep->first_failure.status == RONDO_OK) {
        sweep->first_failure = (*lane)->comm->failure;
    }
    *lane = NULL;
    sweep->advanced = true;
}

static rondo_status advance_lane(struct task **lane, struct sweep *sweep, bool watches_stall) {
    struct task *task = *lane;
    const enum run_outcome outcome = sweep->backoff.spins_left > 0
                                         ? host_run_advance(&task->run)
                                         : advance_warily(task->comm, &task->run);
    if (outcome == RUN_BLOCKED) {
        const bool is_long = watches_stall && sweep->backoff.waited > LONG_WAIT;
        return is_long ? check_long_wait(task->comm, &task->run, &sweep->stall) : RONDO_OK;
    }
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
    sweep.stall = (struct stall){0};
    sweep.first_failure.status = RONDO_OK;
    for (size_t i = 0; i < lane_count; i++) {
        drop_if_failed(&lanes[i], start_next(&lanes[i]), &sweep);
    }
    while (lane_count > 0) {
        sweep.advanced = false;
        size_t kept = 0;
        for (size_t i = 0; i < lane_count; i++) {
            if (lanes[i]) {
                drop_if_failed(&lanes[i], advance_lane(&lanes[i], &sweep, kept == 0), &sweep);
            }
            if (lanes[i]) {
                lanes[kept++] = lanes[i];
            }
        }
        lane_count = kept;
        if (sweep.advanced || lane_count == 0) {
            backoff_end(&sweep.backoff);
            sweep.backoff = fresh;
            sweep.stall = (struct stall){0};
        } else {
            backoff_pause(&sweep.backoff);
        }
    }
    if (sweep.first_failure.status != RONDO_OK) {
        status_remember(sweep.first_failure.text);
    }
    return sweep.first_failure.status;
}

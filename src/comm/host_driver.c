/* Drives a lone host call on the caller's thread, and waits while it cannot advance. */
#include "comm/host_driver.h"

#include "comm/health.h"
#include "comm/jobs.h"
#include "comm/task.h"

#include <string.h>

#define SLEEP_WITH_DOORBELL (50 * MILLISECOND)

rondo_status host_prepare(rondo_comm *comm, struct operation *operation,
                          const struct host_schedule **schedule) {
    rondo_status status = recipes_find(&comm->recipes, comm, operation, schedule);
    if (UNLIKELY(operation->kind == KIND_ALL_TO_ALL) && status == RONDO_OK &&
        operation->input != operation->output && operation_overlaps_itself(operation)) {
        status = host_executor_save_input(&comm->host, operation);
    }
    if (UNLIKELY(status != RONDO_OK)) {
        const rondo_status standing = comm_fail_with_last_error(comm, status);
        return standing != RONDO_OK ? standing : status; /* so that analysers see a failure */
    }
    if (UNLIKELY(operation->scalar_on_device)) {
        const void *scalar = (const void *)(uintptr_t)operation->scalar;
        operation->scalar = 0;
        memcpy(&operation->scalar, scalar, type_table[operation->type].bytes);
    }
    return RONDO_OK;
}

static bool has_called(const rondo_comm *comm, const struct operation *operation, int peer) {
    const uint32_t latest = history_latest(&comm->peers.entries[peer].history);
    return !operation_is_transfer(operation) && !call_is_before(latest, operation->signature.call);
}

static bool result_depends_on(const rondo_comm *comm, const struct operation *operation, int peer) {
    const enum rooted rooted = kind_table[operation->kind].rooted;
    return rooted == ROOTED_NOT || operation->root == (rooted == ROOTED_INPUT ? peer : comm->rank);
}

/* The run takes its steps in order, so a live but slow rank could hide one that is gone. */
static int find_gone_source(const rondo_comm *comm, const struct host_run *run) {
    for (int peer = 0; !operation_is_transfer(run->operation) && peer < comm->rank_count; peer++) {
        if (peer == comm->rank || !peer_is_gone(&comm->peers, peer)) {
            continue;
        }
        /* Another host's last calls may never be heard of. */
        const bool never_called =
            !peer_is_remote(&comm->peers, peer) && !has_called(comm, run->operation, peer);
        if (host_run_is_starved_by(run, peer) ||
            (never_called && result_depends_on(comm, run->operation, peer))) {
            return peer;
        }
    }
    return -1;
}

static rondo_status fail_for_absence(rondo_comm *comm, const struct host_run *run, int peer) {
    struct wait_record record;
    signature_name_call(&run->operation->signature, run->operation->kind, record.call,
                        sizeof record.call);
    return comm_fail_for_absence(comm, peer, record.call);
}

rondo_status host_check_long_wait(rondo_comm *comm, const struct host_run *run,
                                  const struct rank_set *blockers, bool is_settled,
                                  double timeout) {
    const struct operation *operation = run->operation;
    struct wait_record record = {.blocker = run->peer,
                                 .suspect = run->peer,
                                 .suspect_has_called = has_called(comm, operation, run->peer),
                                 .is_settled = is_settled,
                                 .blockers = *blockers};
    signature_name_call(&operation->signature, operation->kind, record.call, sizeof record.call);
    /* A rank that has made the call is probably waiting too: look for a better suspect. */
    for (int peer = 0; record.suspect_has_called && peer < comm->rank_count; peer++) {
        if (!has_called(comm, operation, peer)) {
            record.suspect = peer;
            record.suspect_has_called = false;
        } else if (peer_is_silent(&comm->peers, peer) && !peer_is_gone(&comm->peers, peer)) {
            record.suspect = peer;
        }
    }
    return stall_check(comm, &record, timeout);
}

enum run_outcome host_advance_warily(rondo_comm *comm, struct host_run *run, bool is_long) {
    run->status = comm_status(comm);
    if (run->status != RONDO_OK) {
        return RUN_FAILED;
    }
    /* Looked at first: whatever the peer sent before it went is then there for the run to find. */
    const int peer = run->peer;
    const bool peer_is_gone = host_run_peer_is_gone(run, peer);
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

rondo_status host_fail_run(rondo_comm *comm, const struct host_run *run, enum run_outcome outcome) {
    if (outcome == RUN_MISMATCH) {
        return mismatch_fail_on_message(&comm->health, &run->operation->signature,
                                        operation_is_transfer(run->operation), run->peer,
                                        &run->disagreeing);
    }
    return comm_fail(comm, run->status, rondo_last_error());
}

struct backoff host_start_waiting(const rondo_comm *comm) {
    /* A plugin may have threads of its own, which need this core to move a message. */
    const bool shares_its_core = comm->ranks_per_core > 1 || comm->cluster.plugin;
    return backoff_start(&comm->entry->caller_doorbell, SLEEP_WITH_DOORBELL, shares_its_core);
}

void host_pause(rondo_comm *comm, struct backoff *backoff) {
    (void)comm;
    backoff_pause(backoff);
}

static enum run_outcome wait_to_advance(rondo_comm *comm, struct host_run *run) {
    struct backoff backoff = host_start_waiting(comm);
    enum run_outcome outcome = RUN_BLOCKED;
    while (outcome == RUN_BLOCKED && backoff_spin(&backoff)) {
        outcome = host_run_advance(run);
    }
    if (outcome != RUN_BLOCKED) {
        return outcome;
    }
    while (outcome == RUN_BLOCKED) {
        host_pause(comm, &backoff);
        const bool is_long = backoff.waited > LONG_WAIT;
        outcome = host_advance_warily(comm, run, is_long);
        if (outcome == RUN_BLOCKED && is_long) {
            struct rank_set blockers = {0};
            rank_set_add(&blockers, run->peer);
            run->status =
                host_check_long_wait(comm, run, &blockers, true, comm->options.settings.timeout);
            outcome = run->status == RONDO_OK ? RUN_BLOCKED : RUN_FAILED;
        }
    }
    stall_end(comm);
    backoff_end(&backoff);
    return outcome;
}

static rondo_status run_alone(rondo_comm *comm, struct operation *operation) {
    const struct host_schedule *schedule;
    RETURN_IF_FAILED(host_prepare(comm, operation, &schedule));
    task_sign(comm, operation);
    struct host_run run;
    host_run_start(&run, &comm->host, schedule, operation);
    enum run_outcome outcome = host_run_advance(&run);
    while (outcome == RUN_ADVANCED || outcome == RUN_BLOCKED) {
        run.status = comm_status(comm);
        outcome = run.status == RONDO_OK ? wait_to_advance(comm, &run) : RUN_FAILED;
    }
    const rondo_status status =
        LIKELY(outcome == RUN_DONE) ? RONDO_OK : host_fail_run(comm, &run, outcome);
    host_executor_end_collective(&comm->host);
    return status;
}

rondo_status drive_host_call(rondo_comm *comm, struct operation *operation) {
    if (UNLIKELY(proxy_is_busy(comm->proxy))) {
        return jobs_run_call(comm, operation);
    }
    atomic_store_explicit(&comm->entry->in_call, true, memory_order_relaxed);
    const rondo_status status = run_alone(comm, operation);
    atomic_store_explicit(&comm->entry->in_call, false, memory_order_relaxed);
    return status;
}

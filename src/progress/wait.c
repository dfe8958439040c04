/* How a host run that waits for a peer learns that it waits in vain. */
#include "exec/one_sided/on_host.h"
#include "monitor/mismatch.h"
#include "progress/progress.h"

static bool has_called(const struct executor *executor, const struct operation *operation,
                       int peer) {
    return !kind_is_transfer(operation->kind) &&
           stall_peer_has_called(executor->peers, peer, operation->signature.call);
}

static bool result_depends_on(const struct executor *executor, const struct operation *operation,
                              int peer) {
    const enum rooted rooted = kind_table[operation->kind].rooted;
    return rooted == ROOTED_NOT ||
           operation->root == (rooted == ROOTED_INPUT ? peer : executor->rank);
}

/* The run takes its steps in order, so a live but slow rank could hide one that is gone. */
static int find_gone_source(const struct executor *executor, const struct host_run *run) {
    for (int peer = 0; !kind_is_transfer(run->operation->kind) && peer < executor->rank_count;
         peer++) {
        if (peer == executor->rank || !peer_is_gone(executor->peers, peer)) {
            continue;
        }
        /* Another host's last calls may never be heard of. */
        const bool never_called =
            !peer_is_remote(executor->peers, peer) && !has_called(executor, run->operation, peer);
        if (host_run_is_starved_by(run, peer) ||
            (never_called && result_depends_on(executor, run->operation, peer))) {
            return peer;
        }
    }
    return -1;
}

static rondo_status fail_for_absence(struct executor *executor, const struct host_run *run,
                                     int peer) {
    struct wait_record record;
    signature_name_call(&run->operation->signature, run->operation->kind, record.call,
                        sizeof record.call);
    return mismatch_fail_for_absence(executor->health, peer, record.call, true);
}

void wait_describe(const struct executor *executor, const struct host_run *run,
                   struct wait_record *record) {
    const struct operation *operation = run->operation;
    if (operation->is_one_sided) {
        host_one_sided_describe(run, record);
        return;
    }
    record->blocker = run->peer;
    record->suspect = run->peer;
    record->suspect_has_called = has_called(executor, operation, run->peer);
    signature_name_call(&operation->signature, operation->kind, record->call, sizeof record->call);
    if (!kind_is_transfer(operation->kind)) {
        stall_find_suspect(executor->peers, operation->signature.call, record);
    }
}

enum run_outcome wait_advance_warily(struct executor *executor, struct host_run *run,
                                     bool is_long) {
    run->status = health_status(executor->health);
    if (run->status != RONDO_OK) {
        return RUN_FAILED;
    }
    if (run->operation->is_one_sided) {
        return host_run_advance(run); /* which looks for a peer that is gone */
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
        gone = find_gone_source(executor, run);
    }
    if (gone < 0) {
        return RUN_BLOCKED;
    }
    run->status = fail_for_absence(executor, run, gone);
    return RUN_FAILED;
}

rondo_status wait_fail(struct executor *executor, const struct host_run *run,
                       enum run_outcome outcome) {
    if (outcome == RUN_MISMATCH) {
        return mismatch_fail_on_message(executor->health, &run->operation->signature,
                                        kind_is_transfer(run->operation->kind), run->peer,
                                        &run->disagreeing);
    }
    return health_fail(executor->health, run->status, rondo_last_error());
}

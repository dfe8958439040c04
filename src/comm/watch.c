#include "comm/watch.h"

#include "base/system.h"
#include "comm/health.h"
#include "comm/verdict.h"

enum {
    HOLD_SECONDS = 2,
    /* Its watchdog sleeps for a minute before it ends the process, with an optimizer step queued.
     */
    HOLD_SECONDS_IN_PYTORCH = 90
};

double watch_hold_seconds(const struct settings *settings) {
    if (settings->hold_streams > 0) {
        return settings->hold_streams;
    }
    return process_has_pytorch_for_cuda() ? HOLD_SECONDS_IN_PYTORCH : HOLD_SECONDS;
}

/* A mismatch dooms every rank, whomever it waits for. */
static void adopt_mismatch(rondo_comm *comm) {
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const struct card *card = &comm->roster.cards[rank];
        if (atomic_load(&card->presence) == PRESENCE_FAILED &&
            card->failure.status == RONDO_ERROR_MISMATCH) {
            comm_fail(comm, RONDO_ERROR_MISMATCH, card->failure.text);
            return;
        }
    }
}

void watch_for_mismatch(rondo_comm *comm) {
    if (atomic_load(&comm->status) == RONDO_OK) {
        adopt_mismatch(comm);
    }
    if (atomic_load(&comm->status) == RONDO_OK) {
        verdict_compare_histories(comm);
    }
}

static void watch_streams(rondo_comm *comm) {
    struct gpu_disagreement disagreement;
    if (gpu_find_disagreement(comm->gpu, &disagreement)) {
        verdict_on_device(comm, &disagreement);
        return;
    }
    struct gpu_wait wait;
    const bool is_waiting = gpu_find_wait(comm->gpu, &wait);
    if (!is_waiting || wait.progress != comm->watch.stream_progress) {
        stall_end(comm);
    }
    if (!is_waiting) {
        return;
    }
    comm->watch.stream_progress = wait.progress;

    struct notice notice = {.blocker = wait.peer,
                            .suspect = wait.peer,
                            .suspect_has_called = wait.has_called,
                            .is_settled = wait.is_settled,
                            .blockers.words = {wait.blockers}};
    signature_name_call(&wait.signature, wait.kind, notice.call, sizeof notice.call);
    /* A rank that came and then went may have done its part. If so, the next tick finds no wait. */
    if (wait.peer_is_gone && (!wait.has_called || (comm->stall.since != 0 && !wait.is_running))) {
        comm_fail_for_absence(comm, wait.peer, notice.call);
    } else {
        stall_check(comm, &notice, comm->options.settings.timeout);
    }
}

static void hold_then_release_streams(rondo_comm *comm) {
    if (comm->watch.release_at == 0) {
        comm->watch.release_at = time_after_seconds(comm->watch.hold_seconds);
        gpu_executor_stop(comm->gpu);
    } else if (clock_now() > comm->watch.release_at) {
        gpu_executor_release_streams(comm->gpu);
    }
}

void watch_tick(void *owner) {
    rondo_comm *comm = owner;
    if (!atomic_load(&comm->is_set_up) || atomic_load(&comm->closed)) {
        return;
    }
    watch_for_mismatch(comm);
    if (comm_runs_on_gpu(comm) && atomic_load(&comm->status) == RONDO_OK) {
        watch_streams(comm);
    }
    if (comm->gpu && atomic_load(&comm->status) > RONDO_IN_PROGRESS) {
        if (comm_runs_on_gpu(comm)) {
            stall_end(comm);
        }
        hold_then_release_streams(comm);
    }
}

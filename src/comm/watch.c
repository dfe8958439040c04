#include "comm/watch.h"

#include "comm/health.h"
#include "comm/verdict.h"

/* After an error streams are held, so that nothing consumes garbage before the user can react. */
#define HOLD_STREAMS_FOR (2 * SECOND)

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
        stall_check(comm, &notice);
    }
}

static void hold_then_release_streams(rondo_comm *comm) {
    if (comm->watch.failed_at == 0) {
        comm->watch.failed_at = clock_now();
        gpu_executor_stop(comm->gpu);
    } else if (clock_now() - comm->watch.failed_at > HOLD_STREAMS_FOR) {
        gpu_executor_release_streams(comm->gpu);
    }
}

void watch_tick(void *owner) {
    rondo_comm *comm = owner;
    if (!atomic_load(&comm->is_set_up) || atomic_load(&comm->closed)) {
        return;
    }
    watch_for_mismatch(comm);
    if (comm->gpu && atomic_load(&comm->status) == RONDO_OK) {
        watch_streams(comm);
    }
    if (comm->gpu && atomic_load(&comm->status) > RONDO_IN_PROGRESS) {
        stall_end(comm);
        hold_then_release_streams(comm);
    }
}

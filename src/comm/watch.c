#include "comm/watch.h"

#include "comm/health.h"
#include "comm/shortage.h"
#include "comm/verdict.h"
#include "util/log.h"

enum {
    HOLD_SECONDS = 2,
    /* PyTorch's watchdog takes a minute to act on an error, and XLA asks every 30 s. */
    HOLD_SECONDS_IF_ASKED = 90,
    REMINDER_SECONDS = 60
};

void watch_note_error_query(rondo_comm *comm, rondo_status answer) {
    atomic_uint *queries = &comm->watch.error_queries;
    if (answer != RONDO_IN_PROGRESS && atomic_load_explicit(queries, memory_order_relaxed) < 2) {
        atomic_fetch_add(queries, 1);
    }
}

/*
 * A non-blocking communicator's first answer only says that it is made. An inner one's errors reach
 * the program through its requests, which it always has.
 */
static double hold_seconds(const rondo_comm *comm) {
    const struct comm_options *options = &comm->options;
    if (options->settings.hold_streams > 0) {
        return options->settings.hold_streams;
    }
    const bool has_asked = atomic_load(&comm->watch.error_queries) > (options->nonblocking ? 1 : 0);
    return has_asked || options->is_inner ? HOLD_SECONDS_IF_ASKED : HOLD_SECONDS;
}

/* A mismatch dooms every rank, whomever it waits for. */
static void adopt_mismatch(rondo_comm *comm) {
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const struct peer *entry = &comm->peers.entries[rank];
        if (atomic_load(&entry->presence) == PRESENCE_FAILED &&
            entry->failure.status == RONDO_ERROR_MISMATCH) {
            comm_fail(comm, RONDO_ERROR_MISMATCH, entry->failure.text);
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

    struct wait_record record = {.blocker = wait.peer,
                                 .suspect = wait.peer,
                                 .suspect_has_called = wait.has_called,
                                 .is_settled = wait.is_settled,
                                 .blockers.words = {wait.blockers}};
    signature_name_call(&wait.signature, wait.kind, record.call, sizeof record.call);
    /* A rank that came and then went may have done its part. If so, the next tick finds no wait. */
    if (wait.peer_is_gone && (!wait.has_called || (comm->stall.since != 0 && !wait.is_running))) {
        comm_fail_for_absence(comm, wait.peer, record.call);
    } else {
        stall_check(comm, &record, comm->options.settings.timeout);
    }
}

/*
 * Only the program lets a failed operation's stream go on. If no stream is held, nothing can take
 * garbage for a result and the context is left alone, until a graph is replayed.
 */
static void hold_streams(rondo_comm *comm) {
    struct watch *watch = &comm->watch;
    const int64_t now = clock_now();
    if (watch->failed_at == 0) {
        watch->failed_at = now;
        gpu_executor_stop(comm->gpu);
    }
    const double seconds = (double)(now - watch->failed_at) / SECOND;
    if (seconds < hold_seconds(comm) || now < watch->remind_at ||
        !gpu_executor_holds_streams(comm->gpu)) {
        return;
    }
    const bool fails_context = gpu_executor_may_fail_context(comm->gpu);
    log_error("on rank %d: an operation failed %.1f s ago and the program has not aborted, so %s. "
              "The error was: %s",
              comm->rank, seconds,
              fails_context ? "a device-side assertion now fails the CUDA context"
                            : "its stream stays held, since failing the CUDA context could harm "
                              "other processes under MPS",
              comm->failure.text);
    if (fails_context) {
        gpu_executor_fail_context(comm->gpu);
    }
    watch->remind_at = now + REMINDER_SECONDS * SECOND;
}

void watch_tick(void *owner) {
    rondo_comm *comm = owner;
    if (!atomic_load(&comm->is_set_up) || atomic_load(&comm->closed)) {
        return;
    }
    watch_for_mismatch(comm);
    if (atomic_load(&comm->status) == RONDO_OK && shortage_check_connections(comm) != RONDO_OK) {
        comm_fail_with_last_error(comm, RONDO_ERROR_SYSTEM);
    }
    if (comm_runs_on_gpu(comm) && atomic_load(&comm->status) == RONDO_OK) {
        watch_streams(comm);
    }
    if (comm->gpu && atomic_load(&comm->status) > RONDO_IN_PROGRESS) {
        if (comm_runs_on_gpu(comm)) {
            stall_end(comm);
        }
        hold_streams(comm);
    }
}

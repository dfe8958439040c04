#include "comm/watch.h"

#include "comm/comm.h"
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

static void report_disagreement(rondo_comm *comm, const struct gpu_disagreement *disagreement) {
    struct rank_call calls[GPU_MAX_RANKS] = {0};
    for (int i = 0; i < disagreement->count; i++) {
        calls[i] = (struct rank_call){disagreement->ranks[i], disagreement->signatures[i]};
    }
    if (disagreement->is_transfer) {
        mismatch_fail_on_transfer(&comm->health, &calls[0], &calls[1]);
    } else {
        mismatch_fail_on_calls(&comm->health, calls, disagreement->count);
    }
}

/*
 * Kernels compare signatures only once all ranks have come. A kernel stores its signature and its
 * number apart, but they belong together if two looks find the same, and some rank has yet to come:
 * until then no kernel gets to the next collective.
 */
static void post_execution(rondo_comm *comm, const struct gpu_wait *wait) {
    const bool lacks_a_rank = wait->kind < KIND_SEND && !wait->has_called;
    if (lacks_a_rank && signature_equal(&wait->signature, &comm->watch.awaited)) {
        mismatch_post_execution(&comm->peers, &wait->signature);
    }
    comm->watch.awaited = lacks_a_rank ? wait->signature : (struct signature){0};
}

/* Returns whether a stream waits. */
static bool watch_streams(rondo_comm *comm) {
    struct gpu_disagreement disagreement;
    if (gpu_find_disagreement(comm->gpu, &disagreement)) {
        report_disagreement(comm, &disagreement);
        return false;
    }
    struct gpu_wait wait;
    const bool is_waiting =
        gpu_executor_holds_streams(comm->gpu) && gpu_find_wait(comm->gpu, &wait);
    if (!is_waiting || wait.progress != comm->watch.stream_progress) {
        stall_reset(&comm->stall);
    }
    if (!is_waiting) {
        return false;
    }
    comm->watch.stream_progress = wait.progress;
    post_execution(comm, &wait);

    struct wait_record record = {.blocker = wait.peer,
                                 .suspect = wait.peer,
                                 .suspect_has_called = wait.has_called,
                                 .is_settled = wait.is_settled,
                                 .blockers.words = {wait.blockers}};
    signature_name_call(&wait.signature, wait.kind, record.call, sizeof record.call);
    /* A rank that came and then went may have done its part. If so, the next look finds no wait. */
    if (wait.peer_is_gone && (!wait.has_called || (comm->stall.since != 0 && !wait.is_running))) {
        mismatch_fail_for_absence(&comm->health, wait.peer, record.call, false);
    } else {
        stall_update(&comm->stall, &record, comm->options.settings.timeout);
    }
    return true;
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
              comm->health.failure.text);
    if (fails_context) {
        gpu_executor_fail_context(comm->gpu);
    }
    watch->remind_at = now + REMINDER_SECONDS * SECOND;
}

bool watch_comm(void *owner) {
    rondo_comm *comm = owner;
    if (comm->supervisor.wake && peers_need_this_rank(&comm->peers)) {
        comm->supervisor.wake(comm->supervisor.context);
    }
    const bool is_waiting =
        comm_runs_on_gpu(comm) && health_is_ok(&comm->health) && watch_streams(comm);
    if (comm->gpu && health_has_failed(&comm->health)) {
        if (comm_runs_on_gpu(comm)) {
            stall_reset(&comm->stall);
        }
        hold_streams(comm);
    }
    return is_waiting;
}

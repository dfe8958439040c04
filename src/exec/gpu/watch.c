/* What the monitor and the proxy check of a rank's streams. None of it blocks, or enters the
 * driver. */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "monitor/monitor.h"
#include "monitor/stall.h"
#include "util/log.h"
#include "util/timeouts.h"

static double hold_seconds(const struct executor *executor) {
    if (executor->settings->hold_streams > 0) {
        return executor->settings->hold_streams;
    }
    const bool has_asked = atomic_load(&executor->error_queries_lacking) <= 0;
    return (double)(has_asked ? HOLD_STREAMS_IF_ASKED : HOLD_STREAMS) / SECOND;
}

/* The program may set it while a stream waits. */
static double timeout_of(const struct executor *executor) {
    pthread_mutex_lock(&executor->health->lock);
    const double seconds = executor->settings->timeout;
    pthread_mutex_unlock(&executor->health->lock);
    return seconds;
}

/* For a collective, the calls of all ranks then show who is the culprit. */
static void report_disagreement(struct executor *executor) {
    const struct gpu_signals *own = own_signals(executor->gpu);
    const int queue = (int)__atomic_load_n(&own->alerts.disagreeing_queue, __ATOMIC_ACQUIRE) - 1;
    if (queue < 0) {
        return;
    }
    const int peer = (int)own->mismatch.peer;
    const int rank =
        peer < GPU_PROXIED ? executor->gpu->peers.local_ranks[peer] : peer - GPU_PROXIED;
    const struct rank_call theirs = {rank, own->mismatch.theirs};
    const struct rank_call ours = {executor->rank, own->mismatch.ours};
    if (queue == GPU_QUEUE_COLLECTIVE) {
        monitor_open_dispute(executor->peers, &ours, &theirs);
    } else {
        mismatch_fail_on_transfer(executor->health, &theirs, &ours);
    }
}

/*
 * A kernel stores a call's signature in parts. They belong together if two looks find the same,
 * with no progress in between.
 */
static void post_execution(struct executor *executor, const struct gpu_wait *wait) {
    struct gpu_watch *watch = &executor->gpu->watch;
    if (wait->collective.call != 0 && wait->progress == watch->progress &&
        signature_equal(&wait->collective, &watch->awaiting)) {
        mismatch_post_execution(executor->peers, &wait->collective);
    }
    watch->awaiting = wait->collective;
}

bool watch_streams(struct executor *executor) {
    if (gpu_one_sided_is_waiting(executor->gpu)) {
        gpu_one_sided_watch(executor, timeout_of(executor));
        return true;
    }
    const bool holds_streams = gpu_executor_holds_streams(executor->gpu);
    struct gpu_wait wait;
    const bool is_waiting = holds_streams && waits_find(executor->gpu, &wait);
    if (!is_waiting || wait.progress != executor->gpu->watch.progress) {
        stall_reset(executor->stall);
    }
    if (!is_waiting) {
        return holds_streams;
    }
    post_execution(executor, &wait);
    executor->gpu->watch.progress = wait.progress;

    /* A kernel that has found a mismatch waits too, but not for a rank's call. */
    const struct gpu_alerts *alerts = &own_signals(executor->gpu)->alerts;
    if (__atomic_load_n(&alerts->disagreeing_queue, __ATOMIC_ACQUIRE)) {
        return true;
    }
    struct wait_record record = {.blocker = wait.peer,
                                 .suspect = wait.peer,
                                 .suspect_has_called = wait.has_called,
                                 .is_settled = wait.is_settled,
                                 .blockers = wait.blockers};
    signature_name_call(&wait.signature, wait.kind, record.call, sizeof record.call);
    if (executor->gpu->peers.has_proxy && !kind_is_transfer(wait.kind)) {
        stall_find_suspect(executor->peers, wait.signature.call, &record);
    }
    if (wait.is_in_vain) {
        mismatch_fail_for_absence(executor->health, wait.peer, record.call, false);
    } else {
        stall_update(executor->stall, &record, timeout_of(executor));
    }
    return true;
}

/*
 * Only the program lets a failed operation's stream go on. If no stream is held, nothing can take
 * garbage for a result and the context is left alone, until a graph is replayed.
 */
static void hold_streams(struct executor *executor) {
    struct gpu_executor *gpu = executor->gpu;
    const int64_t now = clock_now();
    if (gpu->failed_at == 0) {
        gpu->failed_at = now;
        gpu_executor_stop(gpu);
    }
    const double seconds = (double)(now - gpu->failed_at) / SECOND;
    if (seconds < hold_seconds(executor) || now < gpu->remind_at ||
        !gpu_executor_holds_streams(gpu)) {
        return;
    }
    const bool fails_context = gpu->may_fail_context;
    if (fails_context && gpu_executor_awaits_claims(gpu, gpu->failed_at)) {
        return; /* the monitor must not block, so the next look tries again */
    }
    log_error("on rank %d: an operation failed %.1f s ago and the program has not aborted, so %s. "
              "The error was: %s",
              executor->rank, seconds,
              fails_context ? "a device-side assertion now fails the CUDA context"
                            : "its stream stays held, since failing the CUDA context could harm "
                              "other processes under MPS",
              executor->health->failure.text);
    if (fails_context) {
        gpu_executor_fail_context(gpu, gpu->failed_at);
    }
    gpu->remind_at = now + HELD_STREAMS_REMINDER;
}

bool gpu_watch(struct executor *executor) {
    const bool watches_waits = !executor->gpu->peers.has_proxy;
    gpu_mappings_check_peers(executor->gpu->mappings);
    if (health_is_ok(executor->health)) {
        report_disagreement(executor);
    }
    const bool is_waiting =
        watches_waits && health_is_ok(executor->health) && watch_streams(executor);
    if (health_has_failed(executor->health)) {
        if (watches_waits) {
            stall_reset(executor->stall);
        }
        hold_streams(executor);
    }
    return is_waiting;
}

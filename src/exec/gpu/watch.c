/* What the monitor checks of a rank's streams. None of it blocks, or enters the driver. */
#include "exec/gpu/state.h"
#include "monitor/mismatch.h"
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

static void report_disagreement(struct executor *executor,
                                const struct gpu_disagreement *disagreement) {
    struct rank_call calls[GPU_MAX_RANKS] = {0};
    for (int i = 0; i < disagreement->count; i++) {
        calls[i] = (struct rank_call){disagreement->ranks[i], disagreement->signatures[i]};
    }
    if (disagreement->is_transfer) {
        mismatch_fail_on_transfer(executor->health, &calls[0], &calls[1]);
    } else {
        mismatch_fail_on_calls(executor->health, calls, disagreement->count);
    }
}

/*
 * Kernels compare signatures only once all ranks have come. A kernel stores its signature and its
 * number apart, but they belong together if two looks find the same, and some rank has yet to come:
 * until then no kernel gets to the next collective.
 */
static void post_execution(struct executor *executor, const struct gpu_wait *wait) {
    const bool lacks_a_rank = wait->kind < KIND_SEND && !wait->has_called;
    if (lacks_a_rank && signature_equal(&wait->signature, &executor->gpu->watch.awaited)) {
        mismatch_post_execution(executor->peers, &wait->signature);
    }
    executor->gpu->watch.awaited = lacks_a_rank ? wait->signature : (struct signature){0};
}

/* Returns whether a stream waits. */
static bool watch_streams(struct executor *executor) {
    struct gpu_disagreement disagreement;
    if (gpu_find_disagreement(executor->gpu, &disagreement)) {
        report_disagreement(executor, &disagreement);
        return false;
    }
    struct gpu_wait wait;
    const bool is_waiting =
        gpu_executor_holds_streams(executor->gpu) && gpu_find_wait(executor->gpu, &wait);
    if (!is_waiting || wait.progress != executor->gpu->watch.stream_progress) {
        stall_reset(executor->stall);
    }
    if (!is_waiting) {
        return false;
    }
    executor->gpu->watch.stream_progress = wait.progress;
    post_execution(executor, &wait);

    struct wait_record record = {.blocker = wait.peer,
                                 .suspect = wait.peer,
                                 .suspect_has_called = wait.has_called,
                                 .is_settled = wait.is_settled,
                                 .blockers.words = {wait.blockers}};
    signature_name_call(&wait.signature, wait.kind, record.call, sizeof record.call);
    /* A rank that came and then went may have done its part. If so, the next look finds no wait. */
    if (wait.peer_is_gone &&
        (!wait.has_called || (executor->stall->since != 0 && !wait.is_running))) {
        mismatch_fail_for_absence(executor->health, wait.peer, record.call, false);
    } else {
        stall_update(executor->stall, &record, executor->settings->timeout);
    }
    return true;
}

/*
 * Only the program lets a failed operation's stream go on. If no stream is held, nothing can take
 * garbage for a result and the context is left alone, until a graph is replayed.
 */
static void hold_streams(struct executor *executor) {
    struct gpu_watch *watch = &executor->gpu->watch;
    const int64_t now = clock_now();
    if (watch->failed_at == 0) {
        watch->failed_at = now;
        gpu_executor_stop(executor->gpu);
    }
    const double seconds = (double)(now - watch->failed_at) / SECOND;
    if (seconds < hold_seconds(executor) || now < watch->remind_at ||
        !gpu_executor_holds_streams(executor->gpu)) {
        return;
    }
    const bool fails_context = executor->gpu->may_fail_context;
    if (fails_context && gpu_executor_awaits_claims(executor->gpu, watch->failed_at)) {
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
        gpu_executor_fail_context(executor->gpu, watch->failed_at);
    }
    watch->remind_at = now + HELD_STREAMS_REMINDER;
}

bool gpu_watch(struct executor *executor) {
    /* The proxy reports the waits and mismatches of staged operations. */
    const bool runs_kernels = !executor->gpu->ferry;
    const bool is_waiting =
        runs_kernels && health_is_ok(executor->health) && watch_streams(executor);
    if (health_has_failed(executor->health)) {
        if (runs_kernels) {
            stall_reset(executor->stall);
        }
        hold_streams(executor);
    }
    return is_waiting;
}

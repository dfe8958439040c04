/* After an error: keeping peers off this rank's buffers, and letting its streams through. */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "exec/shared_words.h"
#include "util/log.h"
#include "util/timeouts.h"

bool gpu_executor_is_idle(const struct gpu_executor *executor) {
    return work_marker_is_reached(&executor->latest_work);
}

void gpu_executor_stop(struct gpu_executor *executor) {
    if (executor->signals.memory) {
        __atomic_store_n(&own_signals(executor)->control.stopped, 1, __ATOMIC_SEQ_CST);
    }
}

/* A peer whose kernel may be using this rank's buffers, or -1. */
static int find_claimant(const struct gpu_executor *executor, int64_t waited) {
    for (int rank = 0; executor->may_use_offers && rank < executor->rank_count; rank++) {
        const bool is_dead = atomic_load(&executor->peer_table->entries[rank].liveness.has_ended);
        const uint32_t *claims = signals_of(executor, rank)->claims;
        if (rank != executor->rank &&
            (LOAD(claims[GPU_QUEUE_COLLECTIVE]) || LOAD(claims[GPU_QUEUE_SEND + executor->rank])) &&
            (!is_dead || waited < TIME_FOR_CLAIMS_OF_THE_DEAD)) {
            return rank;
        }
    }
    return -1;
}

bool gpu_executor_awaits_claims(const struct gpu_executor *executor, int64_t stopped_at) {
    const int64_t waited = clock_now() - stopped_at;
    return waited < TIME_FOR_CLAIMS && find_claimant(executor, waited) >= 0;
}

/* A release by the program stands, whichever comes first. */
static void set_release(uint8_t *released, enum gpu_release how) {
    if (how == GPU_RELEASED) {
        __atomic_store_n(released, GPU_RELEASED, __ATOMIC_SEQ_CST);
        return;
    }
    uint8_t expected = GPU_NOT_RELEASED;
    __atomic_compare_exchange_n(released, &expected, how, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
}

/* A claim ends without this rank's help. One that stays is of a failed or starved context. */
static void release(struct gpu_executor *executor, enum gpu_release how, int64_t stopped_at) {
    if (!executor->signals.memory) {
        return;
    }
    uint8_t *released = &own_signals(executor)->control.released;
    gpu_executor_stop(executor);
    while (!LOAD(*released) && gpu_executor_awaits_claims(executor, stopped_at)) {
        clock_sleep(QUICK_POLL_PERIOD);
    }
    const int claimant = find_claimant(executor, clock_now() - stopped_at);
    if (!LOAD(*released) && claimant >= 0 && clock_now() - stopped_at >= TIME_FOR_CLAIMS) {
        log_warn("rank %d gives up waiting for the kernel of rank %d to finish with its buffers",
                 executor->rank, claimant);
    }
    set_release(released, how);
    waits_open_gates(executor);
    gpu_one_sided_open_gates(atomic_load(&executor->one_sided));
}

void gpu_executor_release_streams(struct gpu_executor *executor) {
    release(executor, GPU_RELEASED, clock_now());
}

void gpu_executor_fail_context(struct gpu_executor *executor, int64_t stopped_at) {
    release(executor, GPU_RELEASED_TO_FAIL, stopped_at);
}

bool gpu_executor_holds_streams(const struct gpu_executor *executor) {
    const struct gpu_signals *own = own_signals(executor);
    const uint32_t *words = (const uint32_t *)&own->alerts;
    bool holds = proxy_links_hold_a_stream(&executor->proxy_links);
    for (size_t i = 0; i < offsetof(struct gpu_alerts, disagreeing_queue) / sizeof *words; i++) {
        holds |= LOAD(words[i]) != 0;
    }
    return holds && !LOAD(own->control.released);
}

/*
 * Siblings are ranks in one context. A waiting stream can keep a sibling's kernel from running:
 * when they share the stream or a hardware queue, or when the waiter's thread goes on to free
 * memory or to load a kernel. So a rank gives its siblings a moment to launch before it makes its
 * stream wait. Where going on is sure to deadlock, it waits for as long as they take.
 */
#include "base/backoff.h"
#include "exec/cuda/state.h"

#define COURTESY (20 * MILLISECOND)

enum {
    HARDWARE_QUEUES = 8
};

static bool takes_part(const struct gpu_lane *lane) {
    const struct gpu_executor *executor = lane->executor;
    return executor->peers.ranks_in_context > 1 && !executor->is_capturing &&
           peer_of_lane(lane->number) != executor->rank;
}

static atomic_uint *own_count(const struct gpu_lane *lane) {
    return &lane->executor->launch_counts[lane->executor->rank].lanes[lane->number];
}

void siblings_announce(const struct gpu_lane *lane) {
    if (takes_part(lane)) {
        atomic_fetch_add(own_count(lane), 1);
    }
}

static void await_sibling(const struct gpu_lane *lane, int sibling, bool must_wait) {
    const struct gpu_executor *executor = lane->executor;
    const unsigned own = atomic_load(own_count(lane));
    const atomic_uint *theirs =
        &executor->launch_counts[sibling].lanes[opposite_lane(executor, lane->number)];
    struct backoff backoff = backoff_start(NULL, MILLISECOND, false);
    while (!roster_is_gone(executor->roster, sibling) &&
           !roster_is_gone(executor->roster, executor->rank)) {
        const int behind = (int)(own - atomic_load(theirs));
        /* If it is further behind than this one launch, we have given up on it before. */
        if (behind <= 0 || (!must_wait && (behind > 1 || backoff.waited > COURTESY))) {
            return;
        }
        backoff_pause(&backoff);
    }
}

void siblings_await(const struct gpu_lane *lane, bool may_block) {
    if (!takes_part(lane) || lane->tasks[lane->task].is_eager) {
        return;
    }
    const struct gpu_executor *executor = lane->executor;
    const struct gpu_peers *peers = &executor->peers;
    const bool on_legacy_stream = (uintptr_t)executor->main_stream <= CU_STREAM_LEGACY;
    const bool must_wait =
        may_block && (on_legacy_stream || peers->ranks_in_context >= HARDWARE_QUEUES);
    const int peer = peer_of_lane(lane->number);
    for (int rank = 0; rank < executor->rank_count; rank++) {
        if (peers->contexts[rank] == peers->context && rank != executor->rank &&
            (peer == ALL_PEERS || peer == rank)) {
            await_sibling(lane, rank, must_wait);
        }
    }
}

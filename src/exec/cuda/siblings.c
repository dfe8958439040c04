/*
 * Siblings are ranks in one context. A waiting stream can keep a sibling's kernel from running:
 * when they share the stream or a hardware queue, or when the waiter's thread goes on to free
 * memory or to load a kernel. So a rank gives its siblings a moment to launch before it makes its
 * stream wait. Where going on is sure to deadlock, it waits for as long as they take.
 */
#include "base/backoff.h"
#include "exec/cuda/state.h"

#include <stdlib.h>

#define COURTESY (20 * MILLISECOND)

enum {
    DEFAULT_HARDWARE_QUEUES = 8
};

int hardware_queue_count(void) {
    const char *setting = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long count = setting ? strtol(setting, NULL, 10) : 0;
    return count > 0 && count <= GPU_MAX_RANKS ? (int)count : DEFAULT_HARDWARE_QUEUES;
}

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

static void await_sibling(const struct gpu_lane *lane, int sibling, unsigned allowed_lead) {
    const struct gpu_executor *executor = lane->executor;
    if (executor->peers.contexts[sibling] != executor->peers.context) {
        return;
    }
    const bool shares_a_queue = (uintptr_t)executor->main_stream <= CU_STREAM_LEGACY ||
                                executor->peers.ranks_in_context >= executor->hardware_queues;
    const bool must_wait = lane->may_block && shares_a_queue;
    const unsigned own = atomic_load(own_count(lane)) - allowed_lead;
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

void siblings_await(const struct gpu_lane *lane) {
    if (!takes_part(lane) || lane->tasks[lane->task].is_eager) {
        return;
    }
    const int peer = peer_of_lane(lane->number);
    for (int rank = 0; rank < lane->executor->rank_count; rank++) {
        if (rank != lane->executor->rank && (peer == ALL_PEERS || peer == rank)) {
            await_sibling(lane, rank, 0);
        }
    }
}

/* An eager send makes its stream wait only if it takes the last free venue. */
void siblings_await_room(const struct gpu_lane *lane) {
    if (takes_part(lane) && lane->tasks[lane->task].is_eager) {
        await_sibling(lane, peer_of_lane(lane->number), GPU_TRANSFER_VENUES - 2);
    }
}

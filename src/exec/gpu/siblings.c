/*
 * Siblings are ranks in one context. A waiting stream can keep a sibling's kernel from running:
 * when they share the stream or a hardware queue, or when the waiter's thread goes on to free
 * memory or to load a kernel. So a rank gives its siblings a moment to launch before it makes its
 * stream wait. Where going on is sure to deadlock, it waits for as long as they take.
 */
#include "exec/gpu/state.h"
#include "util/timeouts.h"

#include <stdlib.h>

enum {
    DEFAULT_HARDWARE_QUEUES = 8,
    DEFAULT_HARDWARE_QUEUES_UNDER_MPS = 2
};

int hardware_queue_count(int ordinal) {
    const char *setting = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long count = setting ? strtol(setting, NULL, 10) : 0;
    if (count > 0 && count <= GPU_MAX_RANKS) {
        return (int)count;
    }
    return gpu_mps_state(ordinal) == MPS_ON ? DEFAULT_HARDWARE_QUEUES_UNDER_MPS
                                            : DEFAULT_HARDWARE_QUEUES;
}

void gpu_executor_keep_in_step(struct gpu_executor *executor) {
    executor->hardware_queues = 1;
}

bool siblings_share_a_queue(const struct gpu_executor *executor, int ranks_in_context) {
    return (uintptr_t)executor->main_stream <= CU_STREAM_LEGACY ||
           ranks_in_context >= executor->hardware_queues;
}

static bool takes_part(const struct gpu_lane *lane) {
    const struct gpu_executor *executor = lane->executor;
    return executor->peers.ranks_in_context > 1 && !executor->is_capturing &&
           peer_of_lane(lane->number) != executor->rank;
}

static atomic_uint *own_count(const struct gpu_lane *lane) {
    return &lane->executor->launch_counts[lane->executor->rank].lanes[lane->number];
}

/* In phases. */
static int lead_over(const struct gpu_lane *lane, int rank) {
    const struct gpu_executor *executor = lane->executor;
    const atomic_uint *theirs =
        &executor->launch_counts[rank].lanes[opposite_lane(executor, lane->number)];
    return (int)(atomic_load(own_count(lane)) - atomic_load(theirs));
}

/* An eager send makes its stream wait only if it takes the last free venue. */
void siblings_before_launch(struct gpu_lane *lane) {
    lane->needs_siblings = takes_part(lane) &&
                           (!lane->tasks[lane->task].is_eager ||
                            lead_over(lane, peer_of_lane(lane->number)) >= GPU_TRANSFER_VENUES - 1);
}

void siblings_after_launch(const struct gpu_lane *lane) {
    if (takes_part(lane)) {
        atomic_fetch_add(own_count(lane), 1);
    }
}

bool siblings_allow_wait(const struct gpu_lane *lane, int64_t waited) {
    const struct gpu_executor *executor = lane->executor;
    const struct gpu_peers *peers = &executor->peers;
    if (!lane->needs_siblings || peer_is_gone(executor->peer_table, executor->rank)) {
        return true;
    }
    const bool shares_a_queue = siblings_share_a_queue(executor, peers->ranks_in_context);
    const int peer = peer_of_lane(lane->number);
    for (int rank = 0; rank < executor->rank_count; rank++) {
        if (peers->contexts[rank] != peers->context || (peer != ALL_PEERS && peer != rank) ||
            peer_is_gone(executor->peer_table, rank)) {
            continue;
        }
        /* If it is further behind than this one launch, we have given up on it before. */
        const int lead = lead_over(lane, rank);
        if (lead > 0 && (shares_a_queue || (lead == 1 && waited < SIBLINGS_COURTESY))) {
            return false;
        }
    }
    return true;
}

/*
 * Ranks may differ in how long they linger and in what waits at the gate, since neither changes the
 * result. They must agree on trays and musters, so those follow only from the call and the
 * communicator.
 */
#include "exec/gpu/state.h"

/* Above this, the time that the work takes outweighs that of closing and opening gates. */
#define LARGEST_QUICK_COLLECTIVE MIB

/* An SM runs 1,000 to 2,000 cycles in a microsecond. */
enum {
    QUICK_LINGER_CYCLES = 80000,
    LINGER_CYCLES_AFTER_MUSTER = 400000
};

/* Every rank reads all the trays. */
#define MOST_BYTES_FROM_TRAYS (2 * MIB)

bool task_suits_trays(const struct gpu_executor *executor, const struct gpu_task *task) {
    const struct operation *operation = task->operation;
    return executor->peers.all_kernels_may_wait && executor->staging == STAGING_ON_DEVICE &&
           executor->rank_count <= GPU_TRAY_RANKS && operation->kind == KIND_ALL_REDUCE &&
           operation->op != OP_PREMUL_SUM && operation->input_bytes <= GPU_TRAY_BYTES &&
           operation->input_bytes * (size_t)executor->rank_count <= MOST_BYTES_FROM_TRAYS;
}

void task_choose_attendance(const struct gpu_lane *lane, struct gpu_task *task) {
    const struct gpu_executor *executor = lane->executor;
    const struct gpu_peers *peers = &executor->peers;
    if (!task->plan) {
        return;
    }
    const size_t bytes = task->tiling.total_length * type_table[task->operation->type].bytes;
    if (bytes > LARGEST_QUICK_COLLECTIVE || task->tiling.tile_count > 1) {
        /* On one GPU, a single kernel gets all of the memory's bandwidth. */
        task->musters = executor->shares_out;
        task->linger_cycles = task->musters ? LINGER_CYCLES_AFTER_MUSTER : 0;
        return;
    }
    const bool shares_a_queue =
        peers->ranks_in_context > 1 && siblings_share_a_queue(executor, peers->ranks_in_context);
    if (peers->kernels_may_wait || !(peers->take_turns || shares_a_queue)) {
        task->linger_cycles = QUICK_LINGER_CYCLES;
    }
    /* A kernel that waits would hold up those of the other lanes. */
    task->waits_in_kernel = peers->kernels_may_wait && executor->lane_count == 1;
}

/*
 * Ranks may differ in how long they linger and in what waits at the gate, since neither changes the
 * result. They must agree on the muster, so that follows only from the call and the communicator.
 */
#include "exec/cuda/state.h"

/* Above this, the time that the work takes outweighs that of closing and opening gates. */
#define LARGEST_QUICK_COLLECTIVE MIB

/* An SM runs 1,000 to 2,000 cycles in a microsecond. */
enum {
    QUICK_LINGER_CYCLES = 80000,
    LINGER_CYCLES_AFTER_MUSTER = 400000
};

void task_choose_attendance(const struct gpu_lane *lane, struct gpu_task *task) {
    const struct gpu_executor *executor = lane->executor;
    const struct gpu_peers *peers = &executor->peers;
    if (!task->plan || executor->rank_count == 1) {
        return;
    }
    const size_t bytes = task->tiling.total_length * type_table[task->operation->type].bytes;
    if (bytes > LARGEST_QUICK_COLLECTIVE || task->tiling.tile_count > 1) {
        /* On one GPU, a single kernel gets all of the memory's bandwidth. */
        task->musters = executor->shares_out;
        task->linger_cycles = task->musters ? LINGER_CYCLES_AFTER_MUSTER : 0;
        return;
    }
    const bool has_siblings = peers->ranks_in_context > 1;
    if (peers->take_turns ||
        (has_siblings && siblings_share_a_queue(executor, peers->ranks_in_context))) {
        return;
    }
    task->linger_cycles = executor->x & 4 ? 0 : QUICK_LINGER_CYCLES;
    /* A kernel that waits would hold up a sibling's, or that of another lane. */
    task->waits_in_kernel =
        (!has_siblings || executor->x & 8) && executor->lane_count == 1 && !(executor->x & 1);
}

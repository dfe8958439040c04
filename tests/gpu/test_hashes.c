/* The bit contract's hashes on a GPU, on each of its paths. */
#include "support/contract.h"
#include "support/gpu.h"

#include <stdlib.h>

static void compute(struct rank *rank) {
    contract_compute(rank);
    if (rank->size == 9) {
        try_ones_beside_256(rank);
    }
    rank_barrier(rank);
}

/* Processes start slowly on a GPU, so only the smallest job has more than one. */
static void check_sizes(size_t count) {
    for (size_t i = 0; i < count; i++) {
        contract_check((struct job){.size = contract_sizes[i],
                                    .threads_per_process = i == 0 ? 1 : contract_sizes[i],
                                    .memory = MEMORY_DEVICE,
                                    .body = compute});
    }
}

static void check_every_size(void) {
    check_sizes(full_or_brief(CONTRACT_SIZE_COUNT, 2));
}

static void by_default(void) {
    check_sizes(CONTRACT_SIZE_COUNT);
}

static void each_rank_does_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    check_every_size();
}

static void everything_staged(void) {
    setenv("RONDO_GPU_STAGING", "1", 1);
    check_every_size();
}

static void in_place(void) {
    setenv("RONDO_ALGO", "mapped", 1);
    check_every_size();
}

static void through_pinned_host_memory(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    check_every_size();
}

static void kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    contract_check((struct job){.size = 2, .memory = MEMORY_DEVICE, .body = compute});
    contract_check((struct job){.size = 5, .memory = MEMORY_DEVICE, .body = compute});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(by_default),        CASE(each_rank_does_its_share),
        CASE(everything_staged), CASE(through_pinned_host_memory),
        CASE(kernels_that_wait), CASE(in_place),
    };
    return RUN_CASES(cases, argc, argv);
}

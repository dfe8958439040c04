/* Every operation on a GPU, on each of its paths, against the scalar reference. */
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>

#define MIB ((size_t)1 << 20)

static void small_operations(struct rank *rank) {
    try_every_kind(rank);
    try_every_type(rank);
    try_uneven(rank);
    try_random_groups(rank);
    rank_barrier(rank);
}

/* The large ones take several tiles wherever they are staged. */
static void all_operations(struct rank *rank) {
    small_operations(rank);
    try_transfers(rank, 13 * MIB);
    try_large(rank, 37 * MIB);
}

static void run(int size, int threads_per_process, void (*body)(struct rank *)) {
    const uint64_t seed = (uint64_t)size;
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 80 * MIB,
                          .body = body,
                          .argument = &seed});
}

static void one_rank(void) {
    run(1, 1, small_operations);
}

static void two_processes(void) {
    run(2, 1, all_operations);
}

static void eight_processes(void) {
    run(8, 1, small_operations);
}

static void three_threads(void) {
    run(3, 3, all_operations);
}

static void more_threads_than_hardware_queues(void) {
    run(21, 21, try_every_type);
}

static void on_the_legacy_stream(struct rank *rank) {
    rank->stream = NULL;
    try_every_kind(rank);
    try_transfers(rank, MIB);
}

static void threads_on_the_legacy_stream(void) {
    run(3, 3, on_the_legacy_stream);
}

static void kinds_and_transfers(struct rank *rank) {
    sleep_milliseconds(50 * rank->rank);
    try_every_kind(rank);
    try_transfers(rank, MIB);
}

static void processes_with_one_hardware_queue(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    run(2, 1, kinds_and_transfers);
}

static void threads_with_one_hardware_queue(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    run(2, 2, kinds_and_transfers);
}

static void threads_in_several_processes(void) {
    run(4, 2, all_operations);
}

static void everything_staged(void) {
    setenv("RONDO_GPU_STAGING", "1", 1);
    run(3, 1, all_operations);
}

/* The next two take the paths for ranks on different GPUs. */
static void each_rank_does_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(3, 1, all_operations);
    run(2, 2, small_operations);
}

static void through_pinned_host_memory(void) {
    setenv("NCCL_P2P_DISABLE", "1", 1);
    run(3, 1, all_operations);
}

enum {
    DRIVEN_RANKS = 3
};

static void drive_all(struct rank *driver) {
    static const int devices[DRIVEN_RANKS] = {0};
    rondo_comm *comms[DRIVEN_RANKS];
    CHECK_OK(rondo_comm_create_all(comms, DRIVEN_RANKS, devices));
    struct rank ranks[DRIVEN_RANKS];
    for (int i = 0; i < DRIVEN_RANKS; i++) {
        ranks[i] = (struct rank){.rank = i, .size = DRIVEN_RANKS, .comm = comms[i]};
        ranks[i].stream = i < 2 ? driver->stream : gpu_stream_new(); /* two share a stream */
        ranks[i].workspace = workspace_new(MEMORY_DEVICE, 32 * MIB);
    }
    struct trial trials[TRIAL_KIND_COUNT][DRIVEN_RANKS];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < DRIVEN_RANKS; i++) {
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            const struct trial_shape shape = {
                .kind = (enum trial_kind)kind, .type = RONDO_BFLOAT16, .count = 70001, .root = 1};
            trials[kind][i] = trial_prepare(&ranks[i], shape);
            CHECK_OK(trial_issue(&trials[kind][i], ranks[i].stream));
        }
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < DRIVEN_RANKS; i++) {
        rank_synchronize(&ranks[i]);
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            trial_verify(&trials[kind][i]);
        }
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void one_thread_drives_all_ranks(void) {
    run(1, 1, drive_all);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(one_rank),
        CASE(two_processes),
        CASE(eight_processes),
        CASE(three_threads),
        CASE(more_threads_than_hardware_queues),
        CASE(threads_on_the_legacy_stream),
        CASE(processes_with_one_hardware_queue),
        CASE(threads_with_one_hardware_queue),
        CASE(threads_in_several_processes),
        CASE(everything_staged),
        CASE(each_rank_does_its_share),
        CASE(through_pinned_host_memory),
        CASE(one_thread_drives_all_ranks),
    };
    return RUN_CASES(cases, argc, argv);
}

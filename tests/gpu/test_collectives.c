/* Every operation on a GPU, on each of its paths, against the scalar reference. */
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>
#include <sys/param.h>
#include <time.h>

#define MIB ((size_t)1 << 20)
#define TILED_TRANSFER (13 * MIB)
#define TILED_COLLECTIVE (37 * MIB)

static void small_operations(struct rank *rank) {
    try_every_kind(rank);
    try_every_type(rank);
    try_uneven(rank);
    try_random_groups(rank);
    rank_barrier(rank);
}

/* In a brief run, the large ones take several tiles only where slots are small. */
static void all_operations(struct rank *rank) {
    small_operations(rank);
    try_transfers(rank, full_or_brief(TILED_TRANSFER, 4 * MIB));
    try_large(rank, full_or_brief(TILED_COLLECTIVE, 4 * MIB));
}

static struct job job_of(int size, int threads_per_process, void (*body)(struct rank *)) {
    static uint64_t seed;
    seed = (uint64_t)size;
    return (struct job){.size = size,
                        .threads_per_process = threads_per_process,
                        .memory = MEMORY_DEVICE,
                        .workspace_bytes = 80 * MIB,
                        .body = body,
                        .argument = &seed};
}

static void run(int size, int threads_per_process, void (*body)(struct rank *)) {
    const struct job job = job_of(size, threads_per_process, body);
    run_job(&job);
}

/* Threads of one GPU share a context, and its streams. */
static void run_in_one_context(int size, void (*body)(struct rank *)) {
    struct job job = job_of(size, size, body);
    job.shares_one_gpu = true;
    run_job(&job);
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
    run_in_one_context(3, all_operations);
}

/* The hashes try every type with every operator on fewer ranks. */
static void try_each_type_once(struct rank *rank) {
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        trial_run(rank, (struct trial_shape){.kind = (enum trial_kind)(type / 2 % 3),
                                             .type = (rondo_type)type,
                                             .op = type % REFERENCE_OP_COUNT,
                                             .count = 1003,
                                             .root = type,
                                             .misalignment = (size_t)type % 2});
    }
}

static void more_threads_than_hardware_queues(void) {
    run_in_one_context(21, is_full_run() ? try_every_type : try_each_type_once);
}

static void on_the_legacy_stream(struct rank *rank) {
    rank->stream = NULL;
    try_every_kind(rank);
    try_transfers(rank, MIB);
}

static void threads_on_the_legacy_stream(void) {
    run_in_one_context(3, on_the_legacy_stream);
}

static void few_calls_on_the_legacy_stream(struct rank *rank) {
    rank->stream = NULL;
    try_each_kind_once(rank, 100);
    try_each_kind_once(rank, 3000);
    rank_barrier(rank);
}

/* In these plans the ranks differ in how often they wait, yet their launches must stay in step. */
static void uneven_plans_on_the_legacy_stream(void) {
    static const char *const algorithms[] = {"direct", "halving", "tree", "chain", "ring"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_in_one_context(3, few_calls_on_the_legacy_stream);
    }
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
    run_in_one_context(2, kinds_and_transfers);
}

static void threads_in_several_processes(void) {
    run(4, 2, all_operations);
}

/* Two threads in each of two processes, which take turns on one GPU. */
static void run_siblings_in_turns(void (*body)(struct rank *)) {
    struct job job = job_of(4, 2, body);
    job.shares_one_gpu = true;
    run_job(&job);
}

/*
 * The transfers are between siblings. Those to other processes could deadlock, since each process
 * decides by chance which of its two ranks comes first in the stream or queue that they share.
 */
static void each_kind_and_transfers(struct rank *rank) {
    const size_t counts[] = {1000, 30000, full_or_brief(3 * MIB, 0)};
    sleep_milliseconds(20 * rank->rank);
    for (size_t i = 0; i < LENGTH(counts); i++) {
        for (enum trial_kind kind = 0; kind < TRIAL_SHIFT; kind++) {
            const size_t count = counts[i] / (kind == TRIAL_ALL_REDUCE ? 1 : (size_t)rank->size);
            trial_run(rank, (struct trial_shape){
                                .kind = kind, .type = RONDO_INT32, .count = count, .root = 1});
        }
    }
    try_transfers(rank, full_or_brief(TILED_TRANSFER, MIB));
    rank_barrier(rank);
}

static void each_kind_on_the_legacy_stream(struct rank *rank) {
    rank->stream = NULL;
    each_kind_and_transfers(rank);
}

static void threads_in_several_processes_on_the_legacy_stream(void) {
    run_siblings_in_turns(each_kind_on_the_legacy_stream);
}

static void threads_in_several_processes_with_one_hardware_queue(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    run_siblings_in_turns(each_kind_and_transfers);
}

/* Four kernels that wait on one GPU have slots of less than 1 MiB for a peer. */
static void threads_that_stage(void) {
    setenv("RONDO_GPU_STAGING", "1", 1);
    run_in_one_context(4, all_operations);
}

/* The next two take the paths for ranks on different GPUs. */
static void each_rank_does_its_share(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(3, 1, all_operations);
    run(2, 2, small_operations);
}

static void through_pinned_host_memory(void) {
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    run(3, 1, all_operations);
}

/* As across GPUs, or under MPS. */
static void kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(3, 1, small_operations);
}

/* Rank 1's output is misaligned, so the ranks compute it in different loops. */
static void sum_unlike_nans(struct rank *rank) {
    uint64_t values[64];
    const size_t count = sizeof values / sizeof *values;
    char *input = workspace_take(&rank->workspace, sizeof values);
    char *output = workspace_take(&rank->workspace, 2 * sizeof values);
    output += (size_t)rank->rank * sizeof *values;
    GPU(cuMemsetD32Async, input, 0x7ff80001 + rank->rank, 2 * count, rank->stream);
    CHECK_OK(
        rondo_all_reduce(rank->comm, input, output, count, RONDO_FLOAT64, RONDO_SUM, rank->stream));
    CHECK_OK(rondo_broadcast(rank->comm, output, input, count, RONDO_UINT64, 0, rank->stream));
    rank_synchronize(rank);
    uint64_t at_rank_0[64];
    workspace_copy(&rank->workspace, values, output, sizeof values);
    workspace_copy(&rank->workspace, at_rank_0, input, sizeof at_rank_0);
    for (size_t i = 0; i < count; i++) {
        CHECK(values[i] == at_rank_0[i] && values[i] << 1 > (uint64_t)0x7ff << 53);
    }
    rank_barrier(rank);
}

static void all_ranks_get_the_same_nan(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(2, 1, sum_unlike_nans);
}

/*
 * A kernel keeps its blocks while it waits, and each of them may take a whole SM. It has at most
 * 32, and at most half of the SMs, so this many kernels fit a GPU side by side.
 */
static void sum_in_opposite_orders(struct rank *rank) {
    enum {
        MOST_BLOCKS = 32,
        MOST_COMMS = 10,
        COUNT = 1 << 19
    };
    const int comm_count = MIN(MOST_COMMS, MAX(gpu_attribute(GPU_SM_COUNT) / MOST_BLOCKS, 2));
    rondo_comm *comms[MOST_COMMS];
    rondo_stream streams[MOST_COMMS];
    char *data[MOST_COMMS];
    for (int i = 0; i < comm_count; i++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &comms[i], NULL));
        data[i] = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
        GPU(cuMemsetD32Async, data[i], i + rank->rank, COUNT, rank->stream);
    }
    for (int i = 0; i < comm_count; i++) {
        streams[i] = gpu_stream_new();
    }
    rank_synchronize(rank);
    for (int turn = 0; turn < comm_count; turn++) {
        const int i = rank->rank == 0 ? turn : comm_count - 1 - turn;
        CHECK_OK(rondo_all_reduce(comms[i], data[i], data[i], COUNT, RONDO_INT32, RONDO_SUM,
                                  streams[i]));
    }
    GPU(cuCtxSynchronize, 0);
    static int32_t sums[COUNT];
    for (int i = 0; i < comm_count; i++) {
        workspace_copy(&rank->workspace, sums, data[i], sizeof sums);
        for (int index = 0; index < COUNT; index++) {
            CHECK_EQUAL(sums[index], 2 * i + 1);
        }
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void waiting_kernels_leave_room_for_others(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    run(2, 1, sum_in_opposite_orders);
}

static void streams_that_yield(void) {
    setenv("RONDO_GPU_WAIT", "yield", 1);
    run(2, 1, kinds_and_transfers);
}

static void dawdle(unsigned microseconds) {
    struct timespec start;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do {
        clock_gettime(CLOCK_MONOTONIC, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000 + (now.tv_nsec - start.tv_nsec) / 1000 <
             microseconds);
}

/* The delays are about as long as a short wait lasts, so some waits turn into long ones. */
static void sum_with_delays(struct rank *rank) {
    enum {
        MOST_ROUNDS = 600,
        SAMPLES = 16
    };
    const size_t rounds = full_or_brief(MOST_ROUNDS, 30);
    static const size_t counts[] = {128, 25000, 128000, 200000, 800000};
    char *data = workspace_take(&rank->workspace, 800000 * sizeof(int32_t));
    int32_t found[MOST_ROUNDS][SAMPLES];
    char *samples = workspace_take(&rank->workspace, sizeof found);
    unsigned seed = (unsigned)rank->rank;
    for (size_t round = 0; round < rounds; round++) {
        const size_t count = counts[round / 3 % 5];
        GPU(cuMemsetD32Async, data, round << rank->rank, count, rank->stream);
        dawdle((unsigned)rand_r(&seed) % (round % 2 ? 100 : 400));
        CHECK_OK(
            rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream));
        for (size_t i = 0; i < SAMPLES; i++) {
            const size_t index = (count - 1) * i / (SAMPLES - 1);
            GPU(cuMemcpyAsync, samples + (round * SAMPLES + i) * sizeof(int32_t),
                data + index * sizeof(int32_t), sizeof(int32_t), rank->stream);
        }
        rank_synchronize(rank);
    }
    workspace_copy(&rank->workspace, found, samples, sizeof found);
    for (size_t round = 0; round < rounds; round++) {
        for (int i = 0; i < SAMPLES; i++) {
            CHECK_EQUAL(found[round][i], round * ((1 << rank->size) - 1));
        }
    }
    rank_barrier(rank);
}

/* As in nccl-tests, a thread may synchronize the context when its siblings have gone on to a call.
 */
static void come_late_in_turn(struct rank *rank) {
    for (int round = 0; round < 12; round++) {
        struct trial trial = trial_prepare(
            rank, (struct trial_shape){.kind = round % 2 ? TRIAL_ALL_REDUCE : TRIAL_SHIFT,
                                       .type = RONDO_UINT64,
                                       .count = round % 3 ? 100 : 600000,
                                       .root = 1,
                                       .seed = (uint64_t)round});
        rank_barrier(rank);
        if (round >= 2 && round % rank->size == rank->rank) {
            sleep_milliseconds(30);
            if (*(const bool *)rank->argument) {
                GPU(cuCtxSynchronize, 0);
            }
        }
        CHECK_OK(trial_issue(&trial, rank->stream));
        rank_synchronize(rank);
        trial_verify(&trial);
        rank->workspace.used = 0;
    }
    rank_barrier(rank);
}

static void run_with_a_late_thread(const char *hardware_queues, bool synchronizes) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", hardware_queues, 1);
    run_job(&(struct job){.size = 3,
                          .threads_per_process = 3,
                          .shares_one_gpu = true,
                          .memory = MEMORY_DEVICE,
                          .body = come_late_in_turn,
                          .argument = &synchronizes});
}

static void threads_that_come_late(void) {
    run_with_a_late_thread("8", false);
}

/* Threads that have few hardware queues give each other seconds, and not 20 ms. */
static void a_late_thread_synchronizes_the_context(void) {
    run_with_a_late_thread("3", true);
}

enum {
    HARDWARE_QUEUES = 8
};

/* Busy streams take all hardware queues but one, which later streams then share. */
static void crowd_hardware_queues(atomic_uint *holds[HARDWARE_QUEUES]) {
    rondo_stream first = gpu_stream_new();
    holds[0] = gpu_stream_hold(first);
    for (int i = 1; i < HARDWARE_QUEUES; i++) {
        holds[i] = gpu_stream_hold(gpu_stream_new());
    }
    atomic_store(holds[0], 1);
    GPU(cuStreamSynchronize, first);
}

static void *release_soon(void *hold) {
    sleep_milliseconds(10);
    atomic_store((atomic_uint *)hold, 1);
    return NULL;
}

/* Rank 0's kernel starts only after its call has paused it and launched it again. */
static void start_late_in_a_shared_queue(struct rank *rank) {
    const struct trial_shape shape = {.kind = TRIAL_ALL_REDUCE, .type = RONDO_INT32, .count = 100};
    struct trial first = trial_prepare(rank, shape);
    struct trial second = trial_prepare(rank, shape);
    rank_barrier(rank);
    CHECK_OK(trial_issue(&first, rank->stream));
    rank_synchronize(rank);
    trial_verify(&first);
    rank_barrier(rank);
    atomic_uint *holds[HARDWARE_QUEUES];
    if (rank->rank == 0) {
        crowd_hardware_queues(holds);
    }
    rank_barrier(rank);
    pthread_t releaser = {0};
    if (rank->rank == 0) {
        CHECK_EQUAL(pthread_create(&releaser, NULL, release_soon, gpu_stream_hold(rank->stream)),
                    0);
    } else {
        sleep_milliseconds(4);
    }
    CHECK_OK(trial_issue(&second, rank->stream));
    rank_synchronize(rank);
    rank_barrier(rank);
    if (rank->rank == 0) {
        pthread_join(releaser, NULL);
        for (int i = 1; i < HARDWARE_QUEUES; i++) {
            atomic_store(holds[i], 1);
        }
    }
    trial_verify(&second);
}

static void a_paused_kernel_starts_late(void) {
    if (!gpu_is_simulated()) {
        test_skip("only the simulator says which hardware queue a stream gets");
    }
    run_in_one_context(2, start_late_in_a_shared_queue);
}

static void some_ranks_come_late(void) {
    run_in_one_context(4, sum_with_delays);
    setenv("RONDO_GPU_SCHEDULE", "each", 0);
    run(4, 4, sum_with_delays);
    run(3, 1, sum_with_delays);
}

enum {
    DRIVEN_RANKS = 3
};

static void drive_all(struct rank *driver) {
    const int devices[DRIVEN_RANKS] = {0, 0, 1 % count_gpus()};
    rondo_comm *comms[DRIVEN_RANKS];
    CHECK_OK(rondo_comm_create_all(comms, DRIVEN_RANKS, devices));
    struct rank ranks[DRIVEN_RANKS];
    for (int i = 0; i < DRIVEN_RANKS; i++) {
        ranks[i] = (struct rank){.rank = i, .size = DRIVEN_RANKS, .comm = comms[i]};
        gpu_enter(devices[i]);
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
    gpu_enter(0);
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
        CASE(uneven_plans_on_the_legacy_stream),
        CASE(processes_with_one_hardware_queue),
        CASE(threads_with_one_hardware_queue),
        CASE(threads_in_several_processes),
        CASE(threads_in_several_processes_on_the_legacy_stream),
        CASE(threads_in_several_processes_with_one_hardware_queue),
        CASE(threads_that_stage),
        CASE(each_rank_does_its_share),
        CASE(through_pinned_host_memory),
        CASE(kernels_that_wait),
        CASE(all_ranks_get_the_same_nan),
        CASE(waiting_kernels_leave_room_for_others),
        CASE(streams_that_yield),
        CASE(some_ranks_come_late),
        CASE(threads_that_come_late),
        CASE(a_late_thread_synchronizes_the_context),
        CASE(a_paused_kernel_starts_late),
        CASE(one_thread_drives_all_ranks),
    };
    return RUN_CASES(cases, argc, argv);
}

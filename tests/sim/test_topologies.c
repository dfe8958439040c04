/* The library on each kind of machine, with random delays. */
#include "sim/jobs.h"
#include "support/capture.h"
#include "support/contract.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const int gpu_counts[] = {2, 3, 4, 8};

static void run(int size, void (*body)(struct rank *)) {
    const struct job job = job_of(size, body);
    run_job(&job);
}

static uint64_t accesses_between_gpus(int gpus) {
    uint64_t sum = 0;
    for (int gpu = 0; gpu < gpus; gpu++) {
        for (int peer = 0; peer < gpus; peer++) {
            const struct sim_traffic traffic = machine_traffic(0, gpu, peer);
            sum += gpu == peer ? 0 : traffic.bytes_read + traffic.bytes_written + traffic.polls;
        }
    }
    return sum;
}

/* ---- Each kind of link, with a GPU for each rank ---- */

/*
 * The kind of link decides only where the inboxes lie. So a brief run tries the most ranks, which
 * take the most time, on NVLink alone, and few on PCIe, where the inboxes lie as with NVLink.
 */
static size_t counts_to_try(size_t count, enum sim_link links) {
    return links == SIM_NVLINK ? count : full_or_brief(count, links == SIM_PCIE ? 2 : count - 1);
}

static void check_file_of_hashes(enum sim_link links) {
    for (size_t i = 0; i < counts_to_try(CONTRACT_SIZE_COUNT, links); i++) {
        make_machine(sim_describe(contract_sizes[i], links));
        contract_check(job_of(contract_sizes[i], compute_hashes));
    }
}

/* The file has no hashes for 4 or 8 ranks, so a long run compares those with the reference. */
static void check_hashes(enum sim_link links) {
    check_file_of_hashes(links);
    for (int gpus = 4; gpus <= 8 && getenv("TEST_LONG"); gpus += 4) {
        make_machine(sim_describe(gpus, links));
        run(gpus, compare_every_type);
    }
}

static void check_properties(enum sim_link links) {
    for (size_t i = 0; i < counts_to_try(LENGTH(gpu_counts), links); i++) {
        make_machine(sim_describe(gpu_counts[i], links));
        run(gpu_counts[i], try_properties);
        CHECK_EQUAL(accesses_between_gpus(gpu_counts[i]) > 0, links != SIM_NO_PEER_ACCESS);
    }
}

static void check_faults(enum sim_link links) {
    for (size_t i = 0; i < counts_to_try(LENGTH(gpu_counts), links); i++) {
        make_machine(sim_describe(gpu_counts[i], links));
        struct job job = job_of(gpu_counts[i], lose_a_rank);
        job.dying_ranks = 1U << culprit_among(job.size);
        run_job(&job);
        run(gpu_counts[i], disagree);
    }
}

static void hashes_over_nvlink(void) {
    check_hashes(SIM_NVLINK);
}

static void hashes_over_pcie(void) {
    check_hashes(SIM_PCIE);
}

static void hashes_without_peer_access(void) {
    check_hashes(SIM_NO_PEER_ACCESS);
}

static void random_groups_over_nvlink(void) {
    check_properties(SIM_NVLINK);
}

static void random_groups_over_pcie(void) {
    check_properties(SIM_PCIE);
}

static void random_groups_without_peer_access(void) {
    check_properties(SIM_NO_PEER_ACCESS);
}

static void faults_over_nvlink(void) {
    check_faults(SIM_NVLINK);
}

static void faults_over_pcie(void) {
    check_faults(SIM_PCIE);
}

static void faults_without_peer_access(void) {
    check_faults(SIM_NO_PEER_ACCESS);
}

/* ---- Each algorithm that runs over links ---- */

enum {
    FORCED_COUNT = 5003
};

/* Integers can take every algorithm. A narrow float has partial sums of another width. */
static void try_both_widths(struct rank *rank) {
    for (enum trial_kind kind = 0; kind <= TRIAL_ALL_TO_ALL; kind++) {
        struct trial_shape shape = {.kind = kind,
                                    .type = RONDO_INT32,
                                    .count = FORCED_COUNT,
                                    .root = rank->size - 2,
                                    .in_place = rank->rank % 2};
        trial_run(rank, shape);
        if (kind <= TRIAL_REDUCE) {
            shape.type = RONDO_BFLOAT16;
            shape.count = kind == TRIAL_ALL_REDUCE ? 1001 : 101;
            trial_run(rank, shape);
        }
    }
    if (getenv("TEST_LONG")) {
        try_large(rank, 8 << 20); /* so that each channel has many tiles */
        trial_run(rank, (struct trial_shape){.type = RONDO_INT64, .count = LARGE_COUNT});
        trial_run(rank, (struct trial_shape){
                            .kind = TRIAL_REDUCE, .type = RONDO_INT64, .count = LARGE_COUNT});
    }
    rank_barrier(rank);
}

/* The log must show that it has served `kind` on every rank. A long run tries 2 to 8 ranks. */
static void check_algorithm(const char *algorithm, const char *kind, int brief_size) {
    char choice[128];
    snprintf(choice, sizeof choice, ": %s of %d int32 uses %s", kind, FORCED_COUNT, algorithm);
    setenv("RONDO_ALGO", algorithm, 1);
    setenv("NCCL_DEBUG", "TRACE", 1);
    for (int size = 2; size <= 8; size++) {
        if (size != brief_size && !getenv("TEST_LONG")) {
            continue;
        }
        make_machine(sim_describe(size, size % 4 == 0 ? SIM_NO_PEER_ACCESS : SIM_NVLINK));
        const struct capture capture = capture_begin(STDOUT_FILENO);
        run(size, try_both_widths);
        CHECK(occurrences(capture_end(capture), choice) >= size);
    }
    unsetenv("NCCL_DEBUG");
    if (getenv("TEST_LONG")) {
        check_file_of_hashes(SIM_NVLINK);
    }
}

static void forced_one_shot(void) {
    check_algorithm("one_shot", "all_reduce", 3);
}

static void forced_direct(void) {
    check_algorithm("direct", "all_reduce", 4);
}

static void forced_halving(void) {
    check_algorithm("halving", "all_reduce", 6);
}

static void forced_tree(void) {
    check_algorithm("tree", "all_reduce", 5);
}

static void forced_ring(void) {
    check_algorithm("ring", "all_reduce", 3);
}

static void forced_chain(void) {
    check_algorithm("chain", "reduce", 4);
}

static void try_few_elements(struct rank *rank) {
    try_each_kind_once(rank, 301);
    trial_run(rank, (struct trial_shape){.type = RONDO_INT32, .count = 100003});
    trial_run(rank, (struct trial_shape){.kind = TRIAL_REDUCE, .type = RONDO_INT32, .count = 9001});
    trial_run(rank, (struct trial_shape){.type = RONDO_BFLOAT16, .count = 30001});
    rank_barrier(rank);
}

static void every_algorithm_on_many_gpus(void) {
    static const char *const choices[] = {"",     "one_shot", "direct", "halving",
                                          "tree", "ring",     "chain"};
    if (!is_full_run()) {
        test_skip("it needs TEST_LONG");
    }
    for (int gpus = 16; gpus <= 64; gpus *= 4) {
        for (size_t i = 0; i < LENGTH(choices); i++) {
            setenv("RONDO_ALGO", choices[i], 1);
            make_machine(sim_describe(gpus, SIM_NVLINK));
            run(gpus, try_few_elements);
        }
    }
}

/* ---- Other machines ---- */

static void try_each_kind(struct rank *rank) {
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = LARGE_COUNT});
    try_each_kind_once(rank, 9001);
    rank_barrier(rank);
}

static void a_link_that_is_down_is_named_and_left_alone(void) {
    struct sim_description description = sim_describe(4, SIM_NVLINK);
    sim_set_link(&description, 1, 3, SIM_LINK_DOWN);
    make_machine(description);
    const struct capture capture = capture_begin(STDERR_FILENO);
    run(4, try_each_kind);
    CHECK_CONTAINS(capture_end(capture), "GPUs 0000:81:00.0 and 0000:83:00.0");
}

static void one_pair_without_peer_access(void) {
    struct sim_description description = sim_describe(4, SIM_PCIE);
    sim_set_link(&description, 0, 2, SIM_NO_PEER_ACCESS);
    make_machine(description);
    struct job job = job_of(4, try_each_kind);
    run_job(&job);
    job.threads_per_process = 4;
    run_job(&job);
}

static void sum_beside_a_held_stream(struct rank *rank) {
    atomic_uint *flag = gpu_stream_hold(gpu_stream_new());
    sleep_milliseconds(200); /* in which a thread that frees memory would get stuck behind it */
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 1000});
    *flag = 1;
}

static void falling_back_to_host_memory_holds_up_no_call(void) {
    make_machine(sim_describe(2, SIM_NO_PEER_ACCESS));
    run(2, sum_beside_a_held_stream);
}

static void threads_with_a_gpu_each(void) {
    make_machine(sim_describe(3, SIM_NVLINK));
    struct job job = job_of(3, try_each_kind);
    job.threads_per_process = 3;
    run_job(&job);
    CHECK(accesses_between_gpus(3) > 0);
}

static void show_one_gpu(char gpu) {
    setenv("CUDA_VISIBLE_DEVICES", (char[]){gpu, '\0'}, 1);
}

/* As under Slurm. Each rank then calls its GPU number 0. */
static void each_process_sees_only_its_gpu(void) {
    make_machine(sim_describe(4, SIM_NVLINK));
    struct job job = job_of(3, try_each_kind);
    job.hosts = "302";
    job.enter_host = show_one_gpu;
    run_job(&job);
    CHECK(machine_traffic(0, 0, 3).bytes_written > 0);
    CHECK_EQUAL(machine_traffic(0, 1, 1).bytes_written, 0);
}

static void two_processes_on_each_gpu_under_mps(void) {
    struct sim_description description = sim_describe(2, SIM_NVLINK);
    description.has_mps = true;
    make_machine(description);
    run(4, try_properties);
}

static void fail_to_start(struct rank *rank) {
    CHECK_FAILS(rondo_comm_create(&rank->comm, &rank->id, 0, 1, rank->device, NULL),
                RONDO_ERROR_CUDA, "it is for CUDA 12.8, and the kernels need one for CUDA 13");
}

static void a_driver_that_is_too_old_is_named(void) {
    struct sim_description description = sim_describe(1, SIM_NVLINK);
    description.driver_version = 12080;
    make_machine(description);
    struct job job = job_of(1, fail_to_start);
    job.without_comm = true;
    run_job(&job);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(hashes_over_nvlink),
        CASE(hashes_over_pcie),
        CASE(hashes_without_peer_access),
        CASE(random_groups_over_nvlink),
        CASE(random_groups_over_pcie),
        CASE(random_groups_without_peer_access),
        CASE(faults_over_nvlink),
        CASE(faults_over_pcie),
        CASE(faults_without_peer_access),
        CASE(forced_one_shot),
        CASE(forced_direct),
        CASE(forced_halving),
        CASE(forced_tree),
        CASE(forced_ring),
        CASE(forced_chain),
        CASE(every_algorithm_on_many_gpus),
        CASE(a_link_that_is_down_is_named_and_left_alone),
        CASE(one_pair_without_peer_access),
        CASE(falling_back_to_host_memory_holds_up_no_call),
        CASE(threads_with_a_gpu_each),
        CASE(each_process_sees_only_its_gpu),
        CASE(two_processes_on_each_gpu_under_mps),
        CASE(a_driver_that_is_too_old_is_named),
    };
    return RUN_CASES(cases, argc, argv);
}

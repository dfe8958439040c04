/* GPUs on several hosts, over TCP and over a plugin that takes only device memory. */
#include "sim/jobs.h"
#include "support/capture.h"
#include "support/contract.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/plugins.h"
#include "support/scenarios.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

enum {
    LATE_MILLISECONDS = 100
};

static const struct cluster two_by_eight = {.hosts = 2, .gpus = 8};
static const struct cluster four_by_four = {.hosts = 4, .gpus = 4};
static const struct cluster three_and_two = {.hosts = 2, .gpus = 3, .missing_ranks = 1};
static const struct cluster sixteen_by_eight = {.hosts = 16, .gpus = 8};

static bool is_long_run(void) {
    return getenv("TEST_LONG") != NULL;
}

/* ---- Results ---- */

/* A narrow float has partial sums of another width. */
static void try_each_kind(struct rank *rank) {
    try_each_kind_once(rank, 301);
    for (enum trial_kind kind = 0; kind <= TRIAL_REDUCE; kind++) {
        trial_run(rank, (struct trial_shape){.kind = kind,
                                             .type = RONDO_BFLOAT16,
                                             .op = kind == TRIAL_REDUCE ? RONDO_AVG : RONDO_SUM,
                                             .count = kind == TRIAL_ALL_REDUCE ? 20011 : 401,
                                             .root = rank->size - 1,
                                             .in_place = rank->rank % 2});
    }
    rank_barrier(rank);
}

static void check_results(struct cluster cluster) {
    run_on(cluster, try_each_kind);
    if (is_long_run()) {
        run_on(cluster, compare_every_type);
        run_on(cluster, try_properties);
    }
}

static void results_on_two_by_eight(void) {
    on_each_network(check_results, two_by_eight, GPUDIRECT);
}

static void results_on_four_by_four(void) {
    on_each_network(check_results, four_by_four, TCP);
}

static void check_hashes(struct cluster cluster) {
    contract_check(job_on(cluster, compute_hashes));
}

static void hashes_on_three_and_two(void) {
    on_each_network(check_hashes, three_and_two, GPUDIRECT);
}

static void check_properties(struct cluster cluster) {
    run_on(cluster, try_properties);
}

static void random_groups_on_three_and_two(void) {
    on_each_network(check_properties, three_and_two, TCP);
}

/* The reference takes as long as the ranks squared. A kernel has too few queues for the last group.
 */
static void try_a_little_of_everything(struct rank *rank) {
    try_each_kind_once(rank, 3);
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        trial_run(rank, (struct trial_shape){.type = (rondo_type)type,
                                             .op = type % 2 ? RONDO_AVG : RONDO_SUM,
                                             .count = 131});
    }
    trial_run(rank, (struct trial_shape){.type = RONDO_BFLOAT16, .count = 40009});
    try_uneven(rank);
    rank_barrier(rank);
}

static void check_many_ranks(struct cluster cluster) {
    run_on(cluster, try_a_little_of_everything);
}

static void results_on_sixteen_by_eight(void) {
    if (!is_long_run()) {
        test_skip("128 ranks take minutes: set TEST_LONG=1");
    }
    setenv("RONDO_NET_TIMEOUT", "600", 1); /* since all the hosts share a few cores */
    on_each_network(check_many_ranks, sixteen_by_eight, 0);
}

/* Each channel has several tiles, so every slot is used again. */
static void try_many_tiles(struct rank *rank) {
    if (is_long_run()) {
        try_large(rank, 16 * MIB);
    }
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT64, .count = 2 * MIB + 3});
    trial_run(rank, (struct trial_shape){
                        .kind = TRIAL_SHIFT, .type = RONDO_INT64, .count = MIB / 2, .root = 2});
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT16, .count = MIB / 4 + 5});
    rank_barrier(rank);
}

/* A row of messages is then longer than a link's ring. */
static void check_many_tiles(struct cluster cluster) {
    cluster.sms = 20;
    struct job job = job_on(cluster, try_many_tiles);
    job.workspace_bytes = 64 * MIB;
    run_job(&job);
}

static void many_channels_and_tiles(void) {
    on_each_network(check_many_tiles, (struct cluster){.hosts = 2, .gpus = 2}, TCP);
}

static void check_algorithm(const char *algorithm, const char *hosts) {
    char choice[64];
    snprintf(choice, sizeof choice, " uses %s", algorithm);
    setenv("RONDO_ALGO", algorithm, 1);
    setenv("NCCL_DEBUG", "TRACE", 1);
    make_machine(sim_describe(8, SIM_NVLINK));
    struct job job = job_of((int)strlen(hosts), try_each_kind);
    job.hosts = hosts;
    const struct capture capture = capture_begin(STDOUT_FILENO);
    run_job(&job);
    CHECK(occurrences(capture_end(capture), choice) >= job.size);
}

static void each_hierarchical_algorithm(void) {
    check_algorithm("leader", "00111");
    check_algorithm("sliced", "0011");
    check_algorithm("streamed", "0011");
    check_algorithm("subtrees", "000111");
    check_algorithm("relay", "01011");
}

/* ---- Faults ---- */

static int last_rank(const struct rank *rank) {
    return rank->size - 1;
}

static void sum_all(const struct rank *rank) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, 1000, RONDO_INT32, RONDO_SUM, rank->stream));
}

/* The ranks may have heard of it from each other, but the text is that of the first to find it. */
static void expect_held_until_abort(struct rank *rank, rondo_status status, const char *text) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    const rondo_status found = rondo_comm_error(rank->comm);
    CHECK_FAILS(rondo_comm_error(rank->comm), found == RONDO_ERROR_PEER ? found : status, text);
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
    int32_t first;
    workspace_copy(&rank->workspace, &first, rank->workspace.base, sizeof first);
    CHECK_EQUAL(first, -1);
}

static void expect_last_rank_named(struct rank *rank, rondo_status status) {
    char name[32];
    snprintf(name, sizeof name, "rank %d (", last_rank(rank));
    sum_all(rank);
    expect_held_until_abort(rank, status, name);
}

static void leave_early(struct rank *rank) {
    sum_all(rank);
    rank_synchronize(rank);
    if (rank->rank != last_rank(rank)) {
        expect_last_rank_named(rank, RONDO_ERROR_PEER);
        return;
    }
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    rank_barrier(rank);
}

static void never_call(struct rank *rank) {
    if (rank->rank != last_rank(rank)) {
        CHECK_OK(rondo_comm_set_timeout(rank->comm, 2));
        expect_last_rank_named(rank, RONDO_ERROR_TIMEOUT);
        return;
    }
    rank_barrier(rank);
}

static void receive_in_a_circle(struct rank *rank) {
    const int next = (rank->rank + 1) % rank->size;
    CHECK_OK(rondo_recv(rank->comm, rank->workspace.base, 1, RONDO_INT32, next, rank->stream));
    expect_held_until_abort(rank, RONDO_ERROR_MISMATCH, "deadlock");
}

static void come_late(struct rank *rank) {
    if (rank->rank == last_rank(rank)) {
        sleep_milliseconds(LATE_MILLISECONDS);
    }
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 1000});
    rank_barrier(rank);
}

static void check_faults(struct cluster cluster) {
    setenv("RONDO_HOLD_STREAMS", "600", 1);
    struct job job = job_on(cluster, lose_a_rank);
    job.dying_ranks = UINT64_C(1) << culprit_among(job.size);
    run_job(&job);
    run_on(cluster, disagree);
    run_on(cluster, leave_early);
    run_on(cluster, never_call);
    run_on(cluster, receive_in_a_circle);
    run_on(cluster, come_late);
}

static void faults_on_three_and_two(void) {
    on_each_network(check_faults, three_and_two, TCP | GPUDIRECT);
}

static void check_faults_in_a_long_run(struct cluster cluster) {
    if (!is_long_run()) {
        test_skip("this takes long: set TEST_LONG=1");
    }
    setenv("RONDO_NET_TIMEOUT", "600", 1);
    on_each_network(check_faults, cluster, 0);
}

static void faults_on_two_by_eight(void) {
    check_faults_in_a_long_run(two_by_eight);
}

static void faults_on_four_by_four(void) {
    check_faults_in_a_long_run(four_by_four);
}

static void faults_on_sixteen_by_eight(void) {
    check_faults_in_a_long_run(sixteen_by_eight);
}

/* ---- Traffic ---- */

static size_t large_bytes(void) {
    return full_or_brief(32 * MIB, 4 * MIB);
}

static bool uses_gpudirect(void) {
    return getenv("STRICT_NET_DEVICES") != NULL;
}

/* Each GPU has a NIC of its own. */
static void check_own_nic(const struct rank *rank) {
    const int64_t slice = (int64_t)large_bytes() / 8;
    const struct nic_traffic nic = strict_traffic(rank->device);
    CHECK(nic.device_bytes_sent >= slice && nic.bytes_sent <= slice * 105 / 100);
    CHECK(nic.device_bytes_flushed >= slice && nic.bytes_received <= slice * 105 / 100);
}

static void sum_once(struct rank *rank) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, large_bytes() / sizeof(float), RONDO_FLOAT32,
                              RONDO_SUM, rank->stream));
    rank_synchronize(rank);
    rank_barrier(rank);
    if (uses_gpudirect()) {
        check_own_nic(rank);
    }
}

/* A waiting kernel keeps showing its wait in host memory, so signals to the host do not count. */
static void check_slices(struct cluster cluster) {
    struct job job = job_on(cluster, sum_once);
    job.workspace_bytes = large_bytes();
    const uint64_t slice = large_bytes() / 8;
    const uint64_t most = slice * 105 / 100;
    const struct sent sent = count_sent(job);
    CHECK_THAT(sent.most_bytes >= slice && sent.most_bytes <= most,
               "a rank sent %" PRIu64 " bytes, and a slice has %" PRIu64, sent.most_bytes, slice);
    for (int gpu = 0; gpu < job.size; gpu++) {
        const struct sim_traffic bus = machine_traffic(gpu / 8, gpu % 8, SIM_HOST_MEMORY);
        const uint64_t written = bus.bytes_written - bus.bytes_signalled;
        CHECK_THAT(uses_gpudirect() ? written == 0 && bus.bytes_read == 0
                                    : written >= slice && written <= most && bus.bytes_read <= most,
                   "GPU %d wrote %" PRIu64 " bytes to its host and read %" PRIu64, gpu, written,
                   bus.bytes_read);
    }
}

static void each_gpu_sends_only_its_slice(void) {
    on_each_network(check_slices, two_by_eight, TCP | GPUDIRECT);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(results_on_two_by_eight),     CASE(results_on_four_by_four),
        CASE(hashes_on_three_and_two),     CASE(random_groups_on_three_and_two),
        CASE(results_on_sixteen_by_eight), CASE(many_channels_and_tiles),
        CASE(each_hierarchical_algorithm), CASE(faults_on_three_and_two),
        CASE(faults_on_two_by_eight),      CASE(faults_on_four_by_four),
        CASE(faults_on_sixteen_by_eight),  CASE(each_gpu_sends_only_its_slice),
    };
    return RUN_CASES(cases, argc, argv);
}

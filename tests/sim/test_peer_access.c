/* Which pairs use peer access, and what the user is told of the others. */
#include "sim/launch.h"
#include "sim/machine.h"
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/trial.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    /* What each rank sends to each. Headers and signals add far less. */
    MESSAGE_BYTES = 64 << 10,
    LONGER_THAN_THE_TEST_MAY_TAKE = 2500 /* milliseconds */
};

static const char warning[] = "exchange data through host memory";

/* The bytes that each GPU wrote to each place during the exchange. All processes share it. */
static uint64_t (*written)[SIM_PLACES];

/* Rank n is on GPU n. Checking the result writes to the host too, so that is not counted. */
static void exchange(struct rank *rank) {
    const struct trial_shape shape = {
        .kind = TRIAL_ALL_TO_ALL, .type = RONDO_UINT8, .count = MESSAGE_BYTES};
    struct trial trial = trial_prepare(rank, shape);
    uint64_t *bytes = written[rank->rank];
    for (int place = 0; place < SIM_PLACES; place++) {
        bytes[place] = machine_traffic(0, rank->rank, place).bytes_written;
    }
    CHECK_OK(trial_issue(&trial, rank->stream));
    rank_synchronize(rank);
    for (int place = 0; place < SIM_PLACES; place++) {
        bytes[place] = machine_traffic(0, rank->rank, place).bytes_written - bytes[place];
    }
    trial_verify(&trial);
    rank_barrier(rank);
}

static struct job job_of(int size, void (*body)(struct rank *)) {
    return (struct job){.size = size, .memory = MEMORY_DEVICE, .body = body};
}

static bool is_listed(const char *pairs, int one, int other) {
    return strstr(pairs, (char[]){(char)('0' + one), (char)('0' + other), '\0'}) ||
           strstr(pairs, (char[]){(char)('0' + other), (char)('0' + one), '\0'});
}

/* Fails unless just these pairs of GPUs, as in "02 13", have used the host. Returns the log. */
static const char *run(struct sim_description description, struct job job, const char *on_host) {
    machine_create(&description);
    const struct capture capture = capture_begin(STDERR_FILENO);
    run_job(&job);
    const char *log = capture_end(capture);
    for (int gpu = 0; gpu < description.gpus; gpu++) {
        int host_pairs = 0;
        for (int peer = 0; peer < description.gpus; peer++) {
            const bool uses_host = is_listed(on_host, gpu, peer);
            host_pairs += uses_host;
            const uint64_t bytes = written[gpu][peer];
            CHECK_THAT(peer == gpu || (uses_host ? bytes == 0 : bytes >= MESSAGE_BYTES),
                       "GPU %d took the wrong path to GPU %d, with \"%s\" on the host", gpu, peer,
                       on_host);
        }
        CHECK_EQUAL(written[gpu][SIM_HOST_MEMORY] / MESSAGE_BYTES, host_pairs);
    }
    test_report_progress();
    return log;
}

static void run_quietly(struct sim_description description, struct job job, const char *on_host) {
    CHECK_EQUAL(occurrences(run(description, job, on_host), warning), 0);
}

static void check_one_warning(const char *log, const char *cause, const char *cure) {
    CHECK_EQUAL(occurrences(log, warning), 1);
    CHECK_CONTAINS(log, cause);
    CHECK_CONTAINS(log, cure);
}

/* ---- NCCL_P2P_LEVEL ---- */

static struct sim_description in_tree(int gpus, enum sim_link links, const char *tree) {
    struct sim_description description = sim_describe(gpus, links);
    CHECK(sim_set_pci_tree(&description, tree));
    return description;
}

/* From GPU 0, GPU 1 is at PIX, 2 at PXB, 3 at PHB and 4 at SYS. */
static struct sim_description at_each_distance(void) {
    return in_tree(5, SIM_PCIE, "0000,0000,0001,0100,1000");
}

static void each_level_reaches_one_step_further(void) {
    static const char *const rows[][2] = {{"NVL", "01 02 12 03 13 23 04 14 24 34"},
                                          {"PIX", "02 12 03 13 23 04 14 24 34"},
                                          {"PXB", "03 13 23 04 14 24 34"},
                                          {"PHB", "04 14 24 34"},
                                          {"SYS", ""}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        setenv("NCCL_P2P_LEVEL", rows[i][0], 1);
        run_quietly(at_each_distance(), job_of(5, exchange), rows[i][1]);
    }
}

static void by_default_no_path_crosses_a_cpu(void) {
    run_quietly(at_each_distance(), job_of(5, exchange), "03 13 23 04 14 24 34");
}

static void two_gpus_on_an_amd_cpu_are_the_exception(void) {
#ifdef __x86_64__
    const bool is_amd = __builtin_cpu_is("amd");
#else
    const bool is_amd = false;
#endif
    run_quietly(in_tree(2, SIM_PCIE, "0000,1000"), job_of(2, exchange), is_amd ? "" : "01");
}

static void nvlink_is_nearer_than_any_switch(void) {
    struct sim_description description = in_tree(3, SIM_PCIE, "0000,0000,1000");
    sim_set_link(&description, 0, 2, SIM_NVLINK);
    setenv("NCCL_P2P_LEVEL", "NVL", 1);
    run_quietly(description, job_of(3, exchange), "01 12");
}

static void set_level(char level) {
    setenv("NCCL_P2P_LEVEL", (char[]){level, '\0'}, 1);
}

static void the_stricter_rank_decides_for_a_pair(void) {
    struct job job = job_of(3, exchange);
    job.hosts = "441";
    job.enter_host = set_level;
    run_quietly(in_tree(3, SIM_PCIE, "0000,1000,0001"), job, "02 12");
}

static void hide_nvml(char unused) {
    (void)unused;
    unsetenv("MOCK_NVML");
}

static void without_nvml_cuda_and_the_test_decide(void) {
    struct sim_description description = in_tree(3, SIM_PCIE, "0000,1000,2000");
    sim_set_link(&description, 0, 1, SIM_NO_PEER_ACCESS);
    struct job job = job_of(3, exchange);
    job.hosts = "000";
    job.enter_host = hide_nvml;
    run_quietly(description, job, "01");
    setenv("NCCL_P2P_LEVEL", "PHB", 1);
    check_one_warning(run(description, job, "01 02 12"), "NVML does not tell", "libnvidia-ml");
}

/* ---- What the driver refuses ---- */

static void show_one_gpu(char gpu) {
    setenv("CUDA_VISIBLE_DEVICES", (char[]){gpu, '\0'}, 1);
}

static void a_mapping_that_fails_is_named_unless_nvml_foretold_it(void) {
    struct sim_description description = sim_describe(4, SIM_PCIE);
    sim_set_link(&description, 0, 1, SIM_NO_PEER_ACCESS);
    sim_set_link(&description, 1, 2, SIM_ISOLATED);
    struct job job = job_of(4, exchange);
    job.hosts = "0123";
    job.enter_host = show_one_gpu;
    const char *log = run(description, job, "01 12");
    check_one_warning(log, "would not map", "device cgroup");
    CHECK_CONTAINS(log, "ranks 1 and 2 (GPUs 0000:81:00.0 and 0000:82:00.0) exchange");
}

static void only_the_pair_with_a_dead_link_uses_the_host(void) {
    struct sim_description description = sim_describe(3, SIM_NVLINK);
    sim_set_link(&description, 1, 2, SIM_LINK_DOWN);
    check_one_warning(run(description, job_of(3, exchange), "12"), "NVLink", "nvidia-smi");
}

/* ---- The test ---- */

static void writes_that_are_dropped_one_way_fail_only_their_pair(void) {
    struct sim_description description = sim_describe(4, SIM_PCIE);
    description.writes[3][1] = SIM_WRITES_DROPPED;
    description.delay_seed = 1;
    struct job job = job_of(4, exchange);
    for (job.threads_per_process = 1; job.threads_per_process <= 4; job.threads_per_process *= 4) {
        const char *log = run(description, job, "13");
        check_one_warning(log, "did not arrive", "iommu=pt");
        CHECK_CONTAINS(log, "ranks 1 and 3 (");
    }
}

static void many_failures_get_one_warning(void) {
    struct sim_description description = sim_describe(3, SIM_PCIE);
    description.writes[0][1] = SIM_WRITES_DROPPED;
    description.writes[0][2] = SIM_WRITES_DROPPED;
    description.writes[2][1] = SIM_WRITES_DROPPED;
    check_one_warning(run(description, job_of(3, exchange), "01 02 12"), "and 2 more pairs", "ACS");
}

/* A real GPU whose kernel never ends could not free memory either. */
static void exchange_and_release_writes(struct rank *rank) {
    exchange(rank);
    machine_release_writes();
}

static void writes_that_never_end_fail_only_their_pair(void) {
    struct sim_description description = sim_describe(3, SIM_PCIE);
    description.writes[0][2] = SIM_WRITES_STUCK;
    const char *log = run(description, job_of(3, exchange_and_release_writes), "02");
    check_one_warning(log, "did not end in time", "iommu=pt");
}

static uint64_t bytes_written_to_peers(const struct rank *rank) {
    uint64_t bytes = 0;
    for (int peer = 0; peer < rank->size; peer++) {
        bytes += peer == rank->rank ? 0 : machine_traffic(0, rank->rank, peer).bytes_written;
    }
    return bytes;
}

static void exchange_in_a_second_communicator(struct rank *rank) {
    const uint64_t bytes = bytes_written_to_peers(rank);
    CHECK(bytes > 0);
    struct rank child = *rank;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &child.comm, NULL));
    CHECK_EQUAL(bytes_written_to_peers(rank), bytes);
    exchange(&child);
    CHECK_OK(rondo_comm_destroy(child.comm));
}

static void a_process_tests_a_pair_once(void) {
    struct sim_description description = sim_describe(3, SIM_PCIE);
    description.writes[1][2] = SIM_WRITES_DROPPED;
    const char *log = run(description, job_of(3, exchange_in_a_second_communicator), "12");
    check_one_warning(log, "did not arrive", "iommu=pt");
}

/* ---- A GPU that is busy ---- */

static void *release_later(void *flag) {
    sleep_milliseconds(LONGER_THAN_THE_TEST_MAY_TAKE);
    *(atomic_uint *)flag = 1;
    return NULL;
}

/* Returns once a kernel fills the only SM. It ends when the flag is set. */
static atomic_uint *fill_the_sm(void) {
    atomic_uint *arrivals = (atomic_uint *)workspace_new(MEMORY_PINNED, 2 * sizeof *arrivals).base;
    atomic_uint *flag = arrivals + 1;
    *arrivals = 0;
    *flag = 0;
    launch_test_kernel("occupy", 1, SIM_THREADS_PER_SM, gpu_stream_new(),
                       (void *[]){(void *)&arrivals, (void *)&flag});
    CHECK_EVENTUALLY(*arrivals == 1);
    return flag;
}

/* It loads Rondo's kernels first, since that would wait for the GPU before any pair is tested. */
static pthread_t keep_gpu_busy(const struct rank *rank) {
    rondo_comm *alone;
    CHECK_OK(rondo_comm_create(&alone, &rank->id, 0, 1, rank->device, NULL));
    CHECK_OK(rondo_comm_destroy(alone));
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, release_later, fill_the_sm()), 0);
    return thread;
}

static struct sim_description with_one_sm_each(void) {
    struct sim_description description = sim_describe(2, SIM_PCIE);
    description.sms = 1;
    return description;
}

static void start_behind_other_work(struct rank *rank) {
    const pthread_t thread = keep_gpu_busy(rank);
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    pthread_join(thread, NULL);
    exchange(rank);
}

static void a_busy_gpu_fails_no_pair(void) {
    struct job job = job_of(2, start_behind_other_work);
    job.without_comm = true;
    run_quietly(with_one_sm_each(), job, "");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(each_level_reaches_one_step_further),
        CASE(by_default_no_path_crosses_a_cpu),
        CASE(two_gpus_on_an_amd_cpu_are_the_exception),
        CASE(nvlink_is_nearer_than_any_switch),
        CASE(the_stricter_rank_decides_for_a_pair),
        CASE(without_nvml_cuda_and_the_test_decide),
        CASE(a_mapping_that_fails_is_named_unless_nvml_foretold_it),
        CASE(only_the_pair_with_a_dead_link_uses_the_host),
        CASE(writes_that_are_dropped_one_way_fail_only_their_pair),
        CASE(many_failures_get_one_warning),
        CASE(writes_that_never_end_fail_only_their_pair),
        CASE(a_process_tests_a_pair_once),
        CASE(a_busy_gpu_fails_no_pair),
    };
    written = mmap(NULL, SIM_MOST_GPUS * sizeof *written, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(written != MAP_FAILED);
    return RUN_CASES(cases, argc, argv);
}

/* NCCL's device API, used as by nccl-tests with -R 2 and -D 1, on eight GPUs. */
#include "nccl/world.h"
#include "sim/device_api.h"
#include "sim/jobs.h"
#include "sim/launch.h"
#include "support/expect.h"
#include "support/gpu.h"

#include <string.h>

enum {
    GPUS = 8,
    BLOCKS = 2,
    THREADS = 32,
    COUNT = 700,
    BYTES = COUNT * sizeof(int)
};

struct team {
    int size;
    int rank;
    int stride;
};

struct resource {
    struct resource *next;
    size_t bytes;
    size_t alignment;
    uint32_t *handle;
    uint64_t for_gin[3];
};

ncclResult_t ncclDevCommCreate(ncclComm_t, const struct dev_requirements *, struct dev_comm *);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const struct dev_comm *);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t, int, void **);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void **);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void **);
ncclResult_t ncclLsaBarrierCreateRequirement(struct team, int, uint64_t *, struct resource *);
ncclResult_t ncclLLA2ACreateRequirement(int, int, uint64_t *, struct resource *);
int ncclLLA2ACalcSlots(int, int);
struct team ncclTeamWorld(ncclComm_t);
struct team ncclTeamLsa(ncclComm_t);
struct team ncclTeamRail(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, struct team, int);
int ncclTeamRankToLsa(ncclComm_t, struct team, int);

static struct dev_requirements with_barriers(int count) {
    struct dev_requirements wanted = {{sizeof wanted}};
    memcpy((char *)&wanted + WANTED_MAGIC, (unsigned[]){NCCL_API_MAGIC, 23207}, 8);
    memcpy((char *)&wanted + WANTED_LSA_BARRIERS, &count, sizeof count);
    return wanted;
}

static struct dev_requirements changed(struct dev_requirements wanted, size_t offset, int value) {
    memcpy((char *)&wanted + offset, &value, sizeof value);
    return wanted;
}

static uint32_t word_at(const struct dev_comm *comm, size_t offset) {
    uint32_t word;
    memcpy(&word, (const char *)comm + offset, sizeof word);
    return word;
}

static ncclCommProperties_t properties_of(ncclComm_t comm, unsigned version) {
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    properties.version = version;
    CHECK_SUCCESS(ncclCommQueryProperties(comm, &properties));
    return properties;
}

static void launch_sum(rondo_stream stream, struct dev_comm *comm, uint64_t barriers, int *buffer) {
    int count = COUNT;
    launch_test_kernel("sum_over_team", BLOCKS, THREADS, stream,
                       (void *[]){comm, &barriers, (void *)&buffer, &count});
}

static void copy_now(void *to, const void *from, size_t bytes) {
    GPU(cuMemcpyAsync, to, from, bytes, NULL);
    GPU(cuStreamSynchronize, NULL);
}

static void fill(int *buffer, int rank) {
    int values[COUNT];
    for (int i = 0; i < COUNT; i++) {
        values[i] = i + 1000 * rank;
    }
    copy_now(buffer, values, BYTES);
}

static void check_sums(const int *buffer, int size, int factor) {
    int values[COUNT];
    copy_now(values, buffer, BYTES);
    for (int i = 0; i < COUNT; i++) {
        CHECK_EQUAL(values[i], factor * (size * i + 1000 * size * (size - 1) / 2));
    }
}

static void run_on_eight(struct job job, enum sim_link links) {
    make_machine(sim_describe(GPUS, links));
    job.memory = MEMORY_GPU_HEAP;
    job.workspace_bytes = 2 << 20;
    run_job(&job);
}

/* Each of the three sums has barriers of another kind, and sums the results of the one before. */
static void sum_three_times(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    const ncclCommProperties_t properties = properties_of(comm, 23203);
    CHECK(properties.deviceApiSupport && properties.hostRmaSupport && properties.nLsaTeams == 1);
    CHECK(!properties.multimemSupport && properties.ginType == 0);
    CHECK_EQUAL(properties.devCommRuntimeVersionSize, sizeof(struct dev_comm));
    int *buffer = (int *)(rank->workspace.base + 4096);
    ncclWindow_t window;
    fill(buffer, rank->rank);
    CHECK_SUCCESS(ncclCommWindowRegister(comm, buffer, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));

    uint64_t own_barriers;
    uint64_t slots;
    struct resource resources[2];
    CHECK_SUCCESS(ncclLLA2ACreateRequirement(2, ncclLLA2ACalcSlots(5, 12), &slots, &resources[0]));
    CHECK_EQUAL(resources[0].bytes, 2 * (1 + 2 * 10) * 16);
    CHECK_SUCCESS(
        ncclLsaBarrierCreateRequirement(ncclTeamLsa(comm), BLOCKS, &own_barriers, &resources[1]));
    resources[0].next = &resources[1];
    resources[1].alignment = 4096;
    struct dev_requirements wanted = changed(with_barriers(BLOCKS), WANTED_HYBRID_BARRIERS, BLOCKS);
    wanted.words[WANTED_RESOURCES / 8] = (uintptr_t)resources;
    struct dev_comm made;
    CHECK_SUCCESS(ncclDevCommCreate(comm, &wanted, &made));
    CHECK_EQUAL((uint32_t)own_barriers * 128, 4096);
    CHECK_EQUAL(word_at(&made, COMM_RANK), rank->rank);
    CHECK_EQUAL(word_at(&made, COMM_RANK_COUNT), GPUS);
    CHECK_EQUAL(word_at(&made, COMM_RANK_COUNT_RECIPROCAL), 1 << 29);

    launch_sum(rank->stream, &made, made.words[COMM_LSA_BARRIER / 8], buffer);
    launch_sum(rank->stream, &made, made.words[COMM_HYBRID_BARRIER / 8], buffer);
    launch_sum(rank->stream, &made, own_barriers, buffer);
    rank_synchronize(rank);
    check_sums(buffer, GPUS, GPUS * GPUS);
    CHECK_SUCCESS(ncclCommWindowDeregister(comm, window));
    CHECK_SUCCESS(ncclDevCommDestroy(comm, &made));
    CHECK_REFUSED(ncclDevCommDestroy(comm, &made), ncclInvalidArgument, "not a window");
}

static void kernels_sum_through_windows(void) {
    run_on_eight((struct job){.size = GPUS, .threads_per_process = 2, .body = sum_three_times},
                 SIM_NVLINK);
}

/* The group outlives the requirements. The communicators end with their windows still there. */
static void one_thread_drives_all_gpus(void) {
    make_machine(sim_describe(GPUS, SIM_NVLINK));
    ncclComm_t comms[GPUS];
    ncclWindow_t windows[GPUS];
    struct dev_comm made[GPUS];
    int *buffers[GPUS];
    CHECK_SUCCESS(ncclCommInitAll(comms, GPUS, NULL));
    CHECK_SUCCESS(ncclGroupStart());
    for (int rank = 0; rank < GPUS; rank++) {
        gpu_enter(rank);
        CHECK_SUCCESS(ncclMemAlloc((void **)&buffers[rank], BYTES));
        fill(buffers[rank], rank);
        CHECK_SUCCESS(ncclCommWindowRegister(comms[rank], buffers[rank], BYTES, &windows[rank], 0));
        const struct dev_requirements wanted = with_barriers(BLOCKS);
        CHECK_SUCCESS(ncclDevCommCreate(comms[rank], &wanted, &made[rank]));
    }
    CHECK_SUCCESS(ncclGroupEnd());
    for (int rank = 0; rank < GPUS; rank++) {
        gpu_enter(rank);
        launch_sum(NULL, &made[rank], made[rank].words[COMM_LSA_BARRIER / 8], buffers[rank]);
    }
    for (int rank = 0; rank < GPUS; rank++) {
        CHECK_SUCCESS(ncclCommDestroy(comms[rank]));
    }
    for (int rank = 0; rank < GPUS; rank++) {
        gpu_enter(rank);
        check_sums(buffers[rank], GPUS, 1);
        CHECK_SUCCESS(ncclMemFree(buffers[rank]));
    }
}

static void abort_in_a_barrier(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    const struct dev_requirements wanted = with_barriers(BLOCKS);
    struct dev_comm made;
    ncclWindow_t window;
    CHECK_SUCCESS(ncclCommWindowRegister(comm, rank->workspace.base, BYTES, &window, 0));
    CHECK_SUCCESS(ncclDevCommCreate(comm, &wanted, &made));
    if (rank->rank == 0) {
        launch_sum(rank->stream, &made, made.words[COMM_LSA_BARRIER / 8],
                   (int *)rank->workspace.base);
        sleep_milliseconds(20);
        CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
        CHECK_SUCCESS(ncclCommAbort(comm));
        rank->comm = NULL;
        rank_synchronize(rank);
    }
    rank_barrier(rank);
}

static void an_abort_ends_a_kernels_barrier(void) {
    run_on_eight((struct job){.size = 2, .body = abort_in_a_barrier}, SIM_NVLINK);
}

static void destroy_in_a_barrier(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    const struct dev_requirements wanted = with_barriers(BLOCKS);
    int *buffer = (int *)rank->workspace.base;
    struct dev_comm made;
    ncclWindow_t window;
    CHECK_SUCCESS(ncclCommWindowRegister(comm, buffer, BYTES, &window, 0));
    CHECK_SUCCESS(ncclDevCommCreate(comm, &wanted, &made));
    if (rank->rank == 1) {
        sleep_milliseconds(100);
    }
    fill(buffer, rank->rank);
    launch_sum(rank->stream, &made, made.words[COMM_LSA_BARRIER / 8], buffer);
    CHECK_SUCCESS(ncclCommDestroy(comm));
    rank->comm = NULL;
    rank_synchronize(rank);
    check_sums(buffer, 2, 1);
}

static void a_destroy_leaves_a_kernels_barrier_alone(void) {
    run_on_eight((struct job){.size = 2, .body = destroy_in_a_barrier}, SIM_NVLINK);
}

static void ask_for_too_much(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    static const struct {
        size_t offset;
        int value;
        ncclResult_t result;
        const char *words;
    } cases[] = {{WANTED_VERSION, 22907, ncclInvalidUsage, "layout of NCCL 2.29.7"},
                 {WANTED_VERSION, 23300, ncclInvalidUsage, "layout of NCCL 2.33.0"},
                 {WANTED_MAGIC, 0, ncclInvalidUsage, "2.28"},
                 {WANTED_MULTIMEM, 1, ncclInvalidArgument, "multimem"},
                 {WANTED_GIN_CONNECTION, 1, ncclInvalidArgument, "GIN"},
                 {WANTED_CFT, 1, ncclInvalidArgument, "CFT"},
                 {WANTED_LSA_BARRIERS, -1, ncclInvalidArgument, "barriers is -1"}};
    struct dev_comm made;
    struct dev_requirements wanted;
    for (size_t i = 0; i < LENGTH(cases); i++) {
        wanted = changed(with_barriers(1), cases[i].offset, cases[i].value);
        CHECK_REFUSED(ncclDevCommCreate(comm, &wanted, &made), cases[i].result, cases[i].words);
    }
    CHECK(!properties_of(comm, 22907).deviceApiSupport);

    wanted = changed(changed(with_barriers(0), WANTED_VERSION, 23300), WANTED_RUNTIME_VERSION, 1);
    CHECK_SUCCESS(ncclDevCommCreate(comm, &wanted, &made));
    CHECK_EQUAL(word_at(&made, COMM_VERSION), 23203);
    wanted = with_barriers(100 * (1 + rank->rank));
    CHECK_REFUSED(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, " asks for ");
}

static void what_is_absent_is_refused_by_name(void) {
    run_on_eight((struct job){.size = 2, .body = ask_for_too_much}, SIM_NVLINK);
}

static void check_team(struct team team, int size, int rank, int stride) {
    CHECK(team.size == size && team.rank == rank && team.stride == stride);
}

static void look_across_hosts(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    const int own = rank->rank;
    check_team(ncclTeamWorld(comm), 4, own, 1);
    check_team(ncclTeamLsa(comm), 2, own % 2, 1);
    check_team(ncclTeamRail(comm), 2, own / 2, 2);
    CHECK_EQUAL(ncclTeamRankToWorld(comm, ncclTeamRail(comm), 1), 2 + own % 2);
    CHECK_EQUAL(ncclTeamRankToLsa(comm, ncclTeamWorld(comm), own ^ 1), 1 - own % 2);
    const ncclCommProperties_t properties = properties_of(comm, 23203);
    CHECK(!properties.deviceApiSupport && properties.nLsaTeams == 2);
    const struct dev_requirements wanted = with_barriers(1);
    struct dev_comm made;
    CHECK_REFUSED(ncclDevCommCreate(comm, &wanted, &made), ncclInvalidUsage, "several hosts");

    ncclWindow_t window;
    void *address;
    void *same;
    int value;
    fill((int *)rank->workspace.base, own);
    CHECK_SUCCESS(ncclCommWindowRegister(comm, rank->workspace.base, BYTES, &window, 0));
    CHECK_SUCCESS(ncclGetPeerDevicePointer(window, 7 * sizeof value, own ^ 1, &address));
    CHECK_SUCCESS(ncclGetLsaDevicePointer(window, 7 * sizeof value, 1 - own % 2, &same));
    CHECK(address == same);
    copy_now(&value, address, sizeof value);
    CHECK_EQUAL(value, 7 + 1000 * (own ^ 1));
    CHECK_SUCCESS(ncclGetPeerDevicePointer(window, 0, own ^ 2, &address));
    CHECK_SUCCESS(ncclGetLsaMultimemDevicePointer(window, 0, &same));
    CHECK(!address && !same);
    const ncclResult_t bad = ncclInvalidArgument;
    CHECK_REFUSED(ncclGetLsaDevicePointer(window, 0, 2, &address), bad, "peer is 2");
    CHECK_REFUSED(ncclGetPeerDevicePointer(window, BYTES, own, &address), bad, "offset is");
    rank_barrier(rank);
    CHECK_SUCCESS(ncclCommWindowDeregister(comm, window));
    CHECK_REFUSED(ncclGetPeerDevicePointer(window, 0, own, &address), bad, "not a window");
}

static void teams_and_pointers_end_at_the_host(void) {
    run_on_eight((struct job){.size = 4, .hosts = "0011", .body = look_across_hosts}, SIM_NVLINK);
}

static void look_without_peer_access(struct rank *rank) {
    ncclComm_t comm = (ncclComm_t)rank->comm;
    ncclWindow_t window;
    void *address;
    CHECK(!properties_of(comm, 23203).deviceApiSupport);
    check_team(ncclTeamLsa(comm), 1, 0, 1);
    CHECK_SUCCESS(ncclCommWindowRegister(comm, rank->workspace.base, BYTES, &window, 0));
    CHECK_REFUSED(ncclGetPeerDevicePointer(window, 0, 1 - rank->rank, &address), ncclInvalidUsage,
                  "lack peer access");
}

static void it_needs_peer_access(void) {
    run_on_eight((struct job){.size = 2, .body = look_without_peer_access}, SIM_NO_PEER_ACCESS);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(kernels_sum_through_windows),
        CASE(one_thread_drives_all_gpus),
        CASE(an_abort_ends_a_kernels_barrier),
        CASE(what_is_absent_is_refused_by_name),
        CASE(teams_and_pointers_end_at_the_host),
        CASE(it_needs_peer_access),
        CASE(a_destroy_leaves_a_kernels_barrier_alone),
    };
    return RUN_CASES(cases, argc, argv);
}

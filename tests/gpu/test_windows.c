/* Registering windows on GPUs, and the records that programs' kernels read. */
#include "support/expect.h"
#include "support/gpu.h"

#include <limits.h>
#include <nccl.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

/* Where NVIDIA's header puts these fields of struct ncclWindow_vidmem, in bytes. */
enum {
    AT_FLAT_BASE = 8,
    AT_TEAM_RANK = 16,
    AT_WORLD_RANK = 20,
    AT_STRIDE = 24,
    AT_DISTANCES = 96
};

static int64_t read_field(const struct rank *rank, const void *start, size_t offset, size_t bytes) {
    int64_t wide = 0;
    workspace_copy(&rank->workspace, &wide, (const char *)start + offset, bytes);
    return bytes == sizeof wide ? wide : (int32_t)wide;
}

/* Each rank leaves its number with each of its team, by way of the record alone. */
static void write_through_the_record(struct rank *rank) {
    const int team_size = *(const int *)rank->argument;
    const int first = rank->rank / team_size * team_size;
    int32_t *buffer = (int32_t *)(rank->workspace.base + 4096);
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, buffer, 64 + (size_t)rank->rank, 0, &window));
    CHECK_EQUAL(read_field(rank, window, AT_WORLD_RANK, 4), rank->rank);
    CHECK_EQUAL(read_field(rank, window, AT_TEAM_RANK, 4), rank->rank - first);
    const int64_t base = read_field(rank, window, AT_FLAT_BASE, 8);
    const int64_t stride = read_field(rank, window, AT_STRIDE, 4);
    const void *distances = (const void *)read_field(rank, window, AT_DISTANCES, 8);
    for (int peer = 0; peer < rank->size; peer++) {
        const bool is_in_team = peer >= first && peer < first + team_size;
        const int64_t distance = read_field(rank, distances, 4 * (size_t)peer, 4);
        CHECK_EQUAL(distance, is_in_team ? (peer - first) * stride : INT_MIN);
        if (is_in_team) {
            const int32_t value = 100 * rank->rank + peer;
            int32_t *theirs = (int32_t *)(base + (distance << 32));
            workspace_copy(&rank->workspace, theirs + rank->rank, &value, sizeof value);
        }
    }
    rank_barrier(rank);
    for (int peer = first; peer < first + team_size; peer++) {
        CHECK_EQUAL(read_field(rank, buffer, 4 * (size_t)peer, 4), 100 * peer + rank->rank);
    }
    CHECK_OK(rondo_window_deregister(rank->comm, window));
}

static void run_team(struct job job, int team_size) {
    setenv("NCCL_P2P_LEVEL", "SYS", 1);
    job.body = write_through_the_record;
    job.argument = &team_size;
    job.workspace_bytes = 2 * MIB;
    run_job(&job);
}

static void among_processes_and_threads(void) {
    run_team((struct job){.size = 4, .threads_per_process = 2, .memory = MEMORY_GPU_HEAP}, 4);
}

static void in_memory_that_the_program_has_made(void) {
    run_team((struct job){.size = 2, .memory = MEMORY_EXPORTABLE}, 2);
}

static void teams_divide_hosts_evenly(void) {
    run_team((struct job){.size = 6, .memory = MEMORY_GPU_HEAP, .hosts = "000011"}, 2);
}

static void without_peer_access_each_rank_is_a_team(void) {
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("RONDO_GPU_SCHEDULE", "each", 1);
    run_team((struct job){.size = 2, .memory = MEMORY_GPU_HEAP}, 1);
}

/* Only rank 1 passes `bad`. */
static void check_refused(const struct rank *rank, char *bad, size_t bytes, const char *why) {
    char *buffer = rank->rank == 1 ? bad : rank->workspace.base;
    rondo_window *window;
    CHECK_FAILS(rondo_window_register(rank->comm, buffer, rank->rank == 1 ? bytes : 64, 0, &window),
                RONDO_ERROR_ARGUMENT, why);
    CHECK(!window);
}

static void register_unfit_memory(struct rank *rank) {
    static const struct {
        enum memory memory;
        const char *why;
    } unfit[] = {{MEMORY_DEVICE, "not virtual memory"},
                 {MEMORY_VIRTUAL, "cannot export"},
                 {MEMORY_PINNED, "not in the memory of its GPU"}};
    for (size_t i = 0; i < LENGTH(unfit); i++) {
        struct workspace other = workspace_new(unfit[i].memory, MIB);
        check_refused(rank, other.base, 64, unfit[i].why);
        ncclWindow_t window = (ncclWindow_t)other.base;
        CHECK_OK(ncclCommWindowRegister((ncclComm_t)rank->comm, other.base, 64, &window, 0));
        CHECK(!window);
        workspace_free(&other);
    }
    check_refused(rank, rank->workspace.base, rank->workspace.bytes + 1, "one allocation");
    check_refused(rank, rank->workspace.base + 4096, 64, "different offsets");
    CHECK_OK(rondo_barrier(rank->comm, rank->stream));
    rank_synchronize(rank);
}

static void unfit_memory_is_refused_on_all_ranks(void) {
    setenv("NCCL_P2P_LEVEL", "SYS", 1);
    run_job(&(struct job){.size = 2,
                          .body = register_unfit_memory,
                          .memory = MEMORY_GPU_HEAP,
                          .workspace_bytes = 2 * MIB});
}

static void register_and_free(struct rank *rank) {
    enum {
        WINDOWS = 34 /* more than a page of records */
    };
    rondo_window *windows[WINDOWS];
    rank_barrier(rank);
    const size_t free_before = gpu_free_bytes();
    rank_barrier(rank);
    struct workspace memory = workspace_new(MEMORY_EXPORTABLE, 64 * MIB);
    for (size_t i = 0; i < WINDOWS; i++) {
        CHECK_OK(rondo_window_register(rank->comm, memory.base + i, 1, 0, &windows[i]));
    }
    for (size_t i = 0; i < WINDOWS; i++) {
        void *buffer;
        CHECK_OK(rondo_window_buffer(rank->comm, windows[i], &buffer));
        CHECK(buffer == memory.base + i);
        CHECK_EQUAL(read_field(rank, windows[i], AT_WORLD_RANK, 4), rank->rank);
        CHECK_OK(rondo_window_deregister(rank->comm, windows[i]));
    }
    workspace_free(&memory);
    CHECK_EVENTUALLY(gpu_free_bytes() + 32 * MIB > free_before);
}

static void memory_comes_back_after_its_last_window(void) {
    run_job(&(struct job){
        .size = 2, .body = register_and_free, .memory = MEMORY_DEVICE, .workspace_bytes = 2 * MIB});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(among_processes_and_threads),
        CASE(in_memory_that_the_program_has_made),
        CASE(teams_divide_hosts_evenly),
        CASE(without_peer_access_each_rank_is_a_team),
        CASE(unfit_memory_is_refused_on_all_ranks),
        CASE(memory_comes_back_after_its_last_window),
    };
    return RUN_CASES(cases, argc, argv);
}

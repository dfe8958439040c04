/* Every kind of buffer, buffers that are freed, and what a communicator holds. */
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>
#include <sys/param.h>

#define MIB ((size_t)1 << 20)

static void run(int size, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size, .memory = MEMORY_DEVICE, .body = body});
}

static struct trial_shape sum_of(size_t count, uint64_t seed) {
    return (struct trial_shape){.type = RONDO_FLOAT32, .count = count, .seed = seed};
}

static void replace_workspace(struct rank *rank, enum memory memory, size_t bytes) {
    workspace_free(&rank->workspace);
    rank->workspace = workspace_new(memory, bytes);
}

/* Rank 0 keeps plain device memory, so different kinds meet in one operation. */
static void try_each_kind_of_memory(struct rank *rank) {
    for (enum memory memory = MEMORY_POOL; memory <= MEMORY_MANAGED; memory++) {
        replace_workspace(rank, rank->rank == 0 ? MEMORY_DEVICE : memory, 82 * MIB);
        try_every_kind(rank);
        trial_run(rank, sum_of(full_or_brief(10, 1) * MIB, 1));
        try_transfers(rank, full_or_brief(7, 1) * MIB);
    }
}

static void every_kind_of_memory(void) {
    run(3, try_each_kind_of_memory);
}

static void free_and_allocate_again(struct rank *rank) {
    int reuses = 0;
    for (uint64_t round = 0; round < 30; round++) {
        const char *previous = rank->workspace.base;
        replace_workspace(rank, MEMORY_DEVICE, round < 20 ? 4 * MIB : 64 * MIB);
        reuses += rank->workspace.base == previous;
        trial_run(rank, sum_of(100000, round));
    }
    CHECK_THAT(reuses > 0, "no address was used again, so this tested nothing");
}

static void an_address_that_is_used_again(void) {
    run(2, free_and_allocate_again);
}

/* Other programs may share the GPU, so the amounts are large and the margins wide. */
static void await_free_bytes(size_t bytes) {
    for (int tries = 0; gpu_free_bytes() < bytes; tries++) {
        CHECK_THAT(tries < 1000, "%zu MiB did not come back", (bytes - gpu_free_bytes()) / MIB);
        sleep_milliseconds(10);
    }
}

/* The peer's stream waits meanwhile, so it could not unmap anything. */
static void free_after_use(struct rank *rank) {
    const size_t bytes = MIN(8192 * MIB, gpu_free_bytes() / 2);
    struct workspace small = rank->workspace;
    rank->workspace = workspace_new(MEMORY_DEVICE, rank->rank == 0 ? bytes : 82 * MIB);
    for (uint64_t seed = 0; seed < 3; seed++) {
        trial_run(rank, sum_of(full_or_brief(10, 1) * MIB, seed));
    }
    if (rank->rank == 1) {
        CHECK_OK(rondo_barrier(rank->comm, rank->stream));
    }
    rank_barrier(rank);
    if (rank->rank == 0) {
        const size_t while_held = gpu_free_bytes();
        replace_workspace(rank, MEMORY_DEVICE, 2 * MIB);
        CHECK_THAT(gpu_free_bytes() > while_held + bytes / 2, "the memory is still allocated");
        CHECK_OK(rondo_barrier(rank->comm, rank->stream));
    }
    rank_synchronize(rank);
    workspace_free(&small);
}

static void freed_memory_comes_back_at_once(void) {
    run(2, free_after_use);
}

static void make_and_destroy_many(struct rank *rank) {
    const size_t before = gpu_free_bytes();
    struct rank child = *rank;
    for (uint64_t round = 0; round < 60; round++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &child.comm, NULL));
        trial_run(&child, sum_of(1000, round));
        rank_barrier(rank);
        CHECK_OK(round % 4 ? rondo_comm_destroy(child.comm) : rondo_comm_abort(child.comm));
    }
    await_free_bytes(before - 1024 * MIB);
}

static void communicators_give_their_memory_back(void) {
    run(2, make_and_destroy_many);
}

static void pass_bad_buffers(struct rank *rank) {
    char *device = rank->workspace.base;
    char *pageable = calloc(1, 4096);
    CHECK_EQUAL(
        rondo_all_reduce(rank->comm, pageable, device, 10, RONDO_INT8, RONDO_SUM, rank->stream),
        RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "input (sendbuff) is pageable");
    gpu_capture_begin(rank->stream);
    CHECK_EQUAL(rondo_recv(rank->comm, pageable, 10, RONDO_INT8, 0, rank->stream),
                RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "output (recvbuff) is pageable");
    GPU(cuGraphExecDestroy, gpu_capture_end(rank->stream));
    CHECK_EQUAL(rondo_all_reduce(rank->comm, device, device, rank->workspace.bytes + 1, RONDO_INT8,
                                 RONDO_SUM, rank->stream),
                RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "its allocation ends");
    free(pageable);
    trial_run(rank, sum_of(1000, 1));
}

static void bad_buffers_are_refused(void) {
    run(2, pass_bad_buffers);
    run_job(&(struct job){.size = 1, .memory = MEMORY_GPU_HEAP, .body = pass_bad_buffers});
}

static void sum_past_two_to_the_31(struct rank *rank) {
    const size_t count = ((size_t)1 << 32) + 4099;
    if (gpu_free_bytes() < count) {
        test_skip("the GPU has less than 4 GiB free");
    }
    char *data;
    CHECK_OK(rondo_mem_alloc((void **)&data, count, rank->device));
    GPU(cuMemsetD8Async, data, rank->rank + 1, count, rank->stream);
    GPU(cuMemsetD8Async, data + count - 5, 20, 5, rank->stream);
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_UINT8, RONDO_SUM, rank->stream));
    rank_synchronize(rank);
    for (size_t at = count - 1; at<count; at -= at> count - 10 ? 1 : 67108859) {
        char value;
        workspace_copy(&rank->workspace, &value, data + at, 1);
        CHECK_EQUAL(value, at >= count - 5 ? 40 : 3);
    }
    CHECK_OK(rondo_mem_free(data));
}

static void a_huge_count(void) {
    run(2, sum_past_two_to_the_31);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(every_kind_of_memory),
        CASE(an_address_that_is_used_again),
        CASE(freed_memory_comes_back_at_once),
        CASE(communicators_give_their_memory_back),
        CASE(bad_buffers_are_refused),
        CASE(a_huge_count),
    };
    return RUN_CASES(cases, argc, argv);
}

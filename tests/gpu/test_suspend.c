/* A suspended communicator gives its device memory back, and works as before once it is resumed. */
#include "support/expect.h"
#include "support/gpu.h"
#include "support/trial.h"

#include <signal.h>

#define MIB ((size_t)1 << 20)

static struct job job_of(int size, void (*body)(struct rank *)) {
    return (struct job){.size = size, .memory = MEMORY_DEVICE, .body = body};
}

static struct trial_shape sum_of(size_t count) {
    return (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .type = RONDO_FLOAT64, .count = count};
}

static rondo_memory_use memory_of(const rondo_comm *comm) {
    rondo_memory_use use;
    CHECK_OK(rondo_comm_memory(comm, &use));
    return use;
}

/* Ranks may share a GPU, so all hold still meanwhile. */
static size_t free_bytes(const struct rank *rank) {
    rank_barrier(rank);
    const size_t bytes = gpu_free_bytes();
    rank_barrier(rank);
    return bytes;
}

/* The driver is the witness. The first communicator has paid for the kernels' code. */
static void measure(struct rank *rank) {
    trial_run(rank, sum_of(1000));
    const size_t before = free_bytes(rank);
    struct rank child = *rank;
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &child.comm, NULL));
    trial_run(&child, sum_of(1000));
    const size_t taken = before - free_bytes(rank);
    const rondo_memory_use use = memory_of(child.comm);
    CHECK(!use.is_suspended);
    CHECK(use.suspendable_bytes > 0);
    CHECK(use.suspendable_bytes + use.persistent_bytes <= taken);

    CHECK_OK(rondo_comm_suspend(child.comm));
    const size_t kept = before - free_bytes(rank);
    CHECK_THAT(kept <= taken / 10, "it keeps %zu of %zu bytes", kept, taken);
    CHECK(memory_of(child.comm).is_suspended);
    CHECK_EQUAL(memory_of(child.comm).suspendable_bytes, use.suspendable_bytes);

    CHECK_OK(rondo_comm_resume(child.comm));
    CHECK(!memory_of(child.comm).is_suspended);
    trial_run(&child, sum_of(1000));
    CHECK_OK(rondo_comm_destroy(child.comm));
}

static void nine_tenths_are_freed(void) {
    struct job job = job_of(2, measure);
    run_job(&job);
    job.threads_per_process = 2;
    run_job(&job);
    job = job_of(3, measure);
    job.hosts = "001";
    run_job(&job);
}

static void *capture(struct trial *trial) {
    gpu_capture_begin(trial->rank->stream);
    CHECK_OK(trial_issue(trial, trial->rank->stream));
    return gpu_capture_end(trial->rank->stream);
}

/*
 * A replay and a send are under way at each suspension, and the send is received only after the
 * resume. The program takes memory in between, so that the communicator's comes back elsewhere.
 */
static void cycle(struct rank *rank) {
    const int next = (rank->rank + 1) % rank->size;
    const int previous = (rank->rank + rank->size - 1) % rank->size;
    char *message = workspace_take(&rank->workspace, sizeof(uint64_t));
    struct trial trial = trial_prepare(rank, sum_of(40000));
    void *graph = capture(&trial);
    uint64_t held = 0;
    for (uint64_t round = 0; round < full_or_brief(1000, 3); round++) {
        trial_refill(&trial, round);
        GPU(cuGraphLaunch, graph, rank->stream);
        uint64_t value = 1000 * round + (uint64_t)rank->rank;
        workspace_copy(&rank->workspace, message, &value, sizeof value);
        CHECK_OK(rondo_send(rank->comm, message, 1, RONDO_UINT64, next, rank->stream));
        CHECK_OK(rondo_comm_suspend(rank->comm));
        trial_verify(&trial);

        const uint64_t earlier = held;
        GPU(cuMemAlloc_v2, &held, (2 + 2 * (round % 5)) * MIB);
        if (earlier) {
            GPU(cuMemFree_v2, earlier);
        }

        CHECK_OK(rondo_comm_resume(rank->comm));
        CHECK_OK(rondo_recv(rank->comm, message, 1, RONDO_UINT64, previous, rank->stream));
        rank_synchronize(rank);
        workspace_copy(&rank->workspace, &value, message, sizeof value);
        CHECK_EQUAL(value, 1000 * round + (uint64_t)previous);
        trial_run(rank, sum_of(1 + round));
    }
    GPU(cuGraphExecDestroy, graph);
}

static void cycles_keep_the_bits(void) {
    struct job job = job_of(3, cycle);
    run_job(&job);
}

static void so_they_do_across_hosts(void) {
    struct job job = job_of(4, cycle);
    job.hosts = "0011";
    run_job(&job);
}

static void call_in_a_group(rondo_status (*call)(rondo_comm *comm), rondo_comm *const *comms) {
    CHECK_OK(rondo_group_start());
    CHECK_OK(call(comms[0]));
    CHECK_OK(call(comms[1]));
    CHECK_OK(rondo_group_end());
}

static void drive_two_ranks(struct rank *rank) {
    rondo_comm *comms[2];
    CHECK_OK(rondo_comm_create_all(comms, 2, (int[]){rank->device, rank->device}));
    call_in_a_group(rondo_comm_suspend, comms);
    call_in_a_group(rondo_comm_resume, comms);

    int32_t values[2] = {3, 4};
    int32_t *data = (int32_t *)workspace_take(&rank->workspace, sizeof values);
    workspace_copy(&rank->workspace, data, values, sizeof values);
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 2; i++) {
        CHECK_OK(rondo_all_reduce(comms[i], data + i, data + i, 1, RONDO_INT32, RONDO_SUM,
                                  rank->stream));
    }
    CHECK_OK(rondo_group_end());
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, values, data, sizeof values);
    CHECK(values[0] == 7 && values[1] == 7);

    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 2; i++) {
        CHECK_OK(rondo_barrier(comms[i], rank->stream));
        CHECK_OK(rondo_comm_suspend(comms[i]));
    }
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "both suspend a communicator and use it");
    CHECK_OK(rondo_comm_destroy(comms[0]));
    CHECK_OK(rondo_comm_abort(comms[1]));
}

static void one_thread_suspends_its_ranks_in_a_group(void) {
    struct job job = job_of(1, drive_two_ranks);
    job.without_comm = true;
    run_job(&job);
}

static void resume_on_a_full_gpu(struct rank *rank) {
    CHECK_OK(rondo_comm_suspend(rank->comm));
    rank_barrier(rank);
    uint64_t held[64];
    size_t count = 0;
    for (size_t bytes = (size_t)1 << 38; rank->rank == 1 && bytes >= 2 * MIB; bytes /= 2) {
        count += GPU_RESULT(cuMemAlloc_v2, &held[count], bytes) == 0;
    }
    rank_barrier(rank);
    CHECK_FAILS(rondo_comm_resume(rank->comm), RONDO_ERROR_CUDA,
                "stays suspended, because of rank");
    CHECK_CONTAINS(rondo_last_error(), "cannot allocate");
    CHECK(memory_of(rank->comm).is_suspended);
    while (count > 0) {
        GPU(cuMemFree_v2, held[--count]);
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_resume(rank->comm));
    trial_run(rank, sum_of(1000));
}

static void a_resume_without_memory_can_be_tried_again(void) {
    const struct job job = job_of(2, resume_on_a_full_gpu);
    run_job(&job);
}

static void lose_a_sleeper(struct rank *rank) {
    CHECK_OK(rondo_comm_suspend(rank->comm));
    rank_barrier(rank);
    if (rank->rank == 2) {
        raise(SIGKILL);
    }
    CHECK_FAILS(rondo_comm_resume(rank->comm), RONDO_ERROR_PEER, "rank 2 (host");
    struct rank smaller = *rank;
    smaller.size--;
    CHECK_OK(rondo_comm_shrink(rank->comm, (int[]){2}, 1, 0, &smaller.comm, NULL));
    trial_run(&smaller, sum_of(1000));
    CHECK_OK(rondo_comm_destroy(smaller.comm));
}

static void a_rank_that_dies_meanwhile_is_named(void) {
    struct job job = job_of(3, lose_a_sleeper);
    job.dying_ranks = 1 << 2;
    run_job(&job);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(nine_tenths_are_freed),
        CASE(cycles_keep_the_bits),
        CASE(so_they_do_across_hosts),
        CASE(one_thread_suspends_its_ranks_in_a_group),
        CASE(a_resume_without_memory_can_be_tried_again),
        CASE(a_rank_that_dies_meanwhile_is_named),
    };
    return RUN_CASES(cases, argc, argv);
}

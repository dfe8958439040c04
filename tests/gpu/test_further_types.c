/* What NCCL lacks, on a GPU: further types and operators, and tags, which are refused. */
#include "support/expect.h"
#include "support/further_types.h"
#include "support/gpu.h"

static void try_count(struct rank *rank) {
    try_further_types(rank, *(const size_t *)rank->argument);
    rank_barrier(rank);
}

static void run(int size, size_t count) {
    run_job(&(struct job){
        .size = size, .memory = MEMORY_DEVICE, .body = try_count, .argument = &count});
}

static void small_calls_keep_the_bit_contract(void) {
    run(3, 8);
}

static void larger_calls_keep_it_too(void) {
    run(2, full_or_brief(100003, 2051));
}

/* In a full run, the first two are large enough for peers to use each other's buffers. */
static void so_do_the_other_paths(void) {
    const struct job jobs[] = {
        {.memory = MEMORY_GPU_HEAP},
        {.memory = MEMORY_DEVICE, .threads_per_process = 2, .shares_one_gpu = true},
        {.memory = MEMORY_DEVICE, .shares_one_gpu = true},
        {.memory = MEMORY_DEVICE, .hosts = "01"},
    };
    for (size_t i = 0; i < LENGTH(jobs); i++) {
        struct job job = jobs[i];
        job.size = 2;
        job.body = try_count;
        job.argument = &(size_t){full_or_brief(270001, 301)};
        run_job(&job);
        test_report_progress();
    }
}

static void try_a_tag(struct rank *rank) {
    char *data = rank->workspace.base;
    CHECK_FAILS(rondo_send_tagged(rank->comm, data, 1, RONDO_INT8, 0, 0), RONDO_ERROR_USAGE,
                "a device communicator takes no tags");
    CHECK_FAILS(rondo_recv_tagged(rank->comm, data, 1, RONDO_INT8, RONDO_ANY_RANK, 0, NULL),
                RONDO_ERROR_USAGE, "a device communicator takes no tags");
    CHECK_OK(rondo_comm_error(rank->comm));
}

static void tags_are_refused(void) {
    run_job(&(struct job){.size = 1, .memory = MEMORY_DEVICE, .body = try_a_tag});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(small_calls_keep_the_bit_contract),
        CASE(larger_calls_keep_it_too),
        CASE(so_do_the_other_paths),
        CASE(tags_are_refused),
    };
    return RUN_CASES(cases, argc, argv);
}

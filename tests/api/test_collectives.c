/* Every operation on host memory, against the scalar reference. */
#include "support/scenarios.h"

#include <stdlib.h>

static void small_operations(struct rank *rank) {
    try_every_kind(rank);
    try_every_type(rank);
    try_transfers(rank, 1 << 20);
    try_uneven(rank);
}

static void processes(void) {
    static const int sizes[] = {1, 2, 3, 4, 7};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        run_job(&(struct job){.size = sizes[i], .body = small_operations});
    }
}

static void threads(void) {
    run_job(&(struct job){.size = 2, .threads_per_process = 2, .body = small_operations});
    run_job(&(struct job){.size = 5, .threads_per_process = 5, .body = small_operations});
}

static void threads_in_several_processes(void) {
    run_job(&(struct job){.size = 5, .threads_per_process = 2, .body = try_every_kind});
}

static void every_algorithm(void) {
    static const char *const algorithms[] = {"one_shot", "direct", "halving",
                                             "tree",     "ring",   "chain"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_job(&(struct job){.size = 2, .body = try_every_kind});
        run_job(&(struct job){.size = 5, .threads_per_process = 5, .body = try_every_kind});
        run_job(&(struct job){.size = 6, .body = try_every_type});
        run_job(&(struct job){.size = 4, .body = try_read_only_broadcasts});
    }
}

static void without_the_cache_line_protocol(void) {
    setenv("NCCL_PROTO", "Simple", 1);
    run_job(&(struct job){.size = 2, .body = try_every_kind});
    run_job(&(struct job){.size = 3, .body = try_every_kind});
}

/* Large enough for streaming stores. */
static void large_operations(struct rank *rank) {
    try_large(rank, 9 << 20);
}

static void large_buffers(void) {
    run_job(&(struct job){.size = 2, .body = large_operations});
}

/* Out of place, the root fills its own output last. The second runs on the proxy. */
static void broadcast_out_of_place(struct rank *rank) {
    const struct trial_shape shape = {
        .kind = TRIAL_BROADCAST, .type = RONDO_INT8, .count = 700001, .misalignment = 3};
    trial_run(rank, shape);

    struct trial trial = trial_prepare(rank, shape);
    rondo_request *request;
    CHECK_OK(rondo_group_start());
    CHECK_OK(trial_issue(&trial, NULL));
    CHECK_OK(rondo_group_end_async(&request));
    CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    rondo_request_free(request);
    trial_verify(&trial);
}

static void lent_operations(struct rank *rank) {
    broadcast_out_of_place(rank);
    try_large(rank, 3 << 19);
    try_transfers(rank, 1 << 20);
}

static void buffers_that_peers_read_in_place(void) {
    run_job(&(struct job){.size = 2, .memory = MEMORY_SHARED, .body = large_operations});
    static const char *const algorithms[] = {"one_shot", "direct", "halving", "tree", "ring,chain"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_job(&(struct job){
            .size = 3, .threads_per_process = 2, .memory = MEMORY_SHARED, .body = lent_operations});
    }
}

/* Out of place, and 8 MiB of each type. */
static void sum_past_the_cache(struct rank *rank) {
    struct trial_shape shape = {.kind = TRIAL_ALL_REDUCE,
                                .type = RONDO_FLOAT32,
                                .op = RONDO_SUM,
                                .count = (2 << 20) + 3,
                                .misalignment = (size_t)rank->rank};
    trial_run(rank, shape);
    shape.type = RONDO_BFLOAT16;
    shape.op = RONDO_AVG;
    shape.count *= 2;
    trial_run(rank, shape);
}

static void results_that_peers_read_in_place(void) {
    struct job job = {.size = 3, .memory = MEMORY_SHARED, .body = sum_past_the_cache};
    setenv("RONDO_ALGO", "direct", 1);
    run_job(&job);
    job.size = 2;
    setenv("RONDO_ALGO", "halving", 1);
    run_job(&job);
    job.size = 4; /* so that partial sums of zero-copy inputs travel too */
    setenv("RONDO_ALGO", "tree", 1);
    run_job(&job);
}

static void random_groups(void) {
    for (uint64_t seed = 1; seed <= 12; seed++) {
        uint64_t state = seed;
        const int size = 1 + (int)random_below(&state, 9);
        run_job(&(struct job){.size = size,
                              .threads_per_process = 1 + (int)random_below(&state, (uint64_t)size),
                              .memory = seed % 3 ? MEMORY_MALLOC : MEMORY_SHARED,
                              .body = try_random_groups,
                              .argument = &seed});
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(processes),
        CASE(threads),
        CASE(threads_in_several_processes),
        CASE(every_algorithm),
        CASE(without_the_cache_line_protocol),
        CASE(large_buffers),
        CASE(buffers_that_peers_read_in_place),
        CASE(results_that_peers_read_in_place),
        CASE(random_groups),
    };
    return RUN_CASES(cases, argc, argv);
}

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

static void lent_operations(struct rank *rank) {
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
        CASE(random_groups),
    };
    return RUN_CASES(cases, argc, argv);
}

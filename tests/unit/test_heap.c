/* What rondo_mem_alloc's memory costs to find and to free, counted in instructions. */
#include "mem/heap.h"
#include "support/harness.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FEW = 100,
    MANY = 100000,
    SAMPLES = 10
};

static void *blocks[MANY];
static size_t block_count;

/* Steps a child through `measured`, which follows `prepare`. It gives up just past `most`. */
static long count_instructions(void (*prepare)(void), void (*measured)(void), long most) {
    if (UNDER_SANITIZER) {
        test_skip("a sanitizer's allocator does work of its own");
    }
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0) {
            _exit(TEST_SKIPPED);
        }
        clearenv(); /* each allocation reads the settings, and every step takes microseconds */
        prepare();
        raise(SIGSTOP);
        measured();
        _exit(0);
    }
    int status;
    long count = 0;
    CHECK(waitpid(child, &status, 0) == child);
    for (; WIFSTOPPED(status) && count <= most; count++) {
        CHECK(ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) == 0);
        CHECK(waitpid(child, &status, 0) == child);
    }
    if (WIFSTOPPED(status)) {
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
    } else if (WIFEXITED(status) && WEXITSTATUS(status) == TEST_SKIPPED) {
        test_skip("this process may not be traced");
    } else {
        CHECK_EQUAL(status, 0);
    }
    return count;
}

static void check_cost_stays(void (*prepare)(void), void (*measured)(void), size_t few,
                             size_t many) {
    block_count = few;
    const long usual = count_instructions(prepare, measured, LONG_MAX);
    block_count = many;
    CHECK_THAT(count_instructions(prepare, measured, 3 * usual) <= 3 * usual,
               "it takes %ld instructions among %zu blocks, and over three times that among %zu",
               usual, few, many);
}

static void allocate_blocks(size_t bytes) {
    for (size_t i = 0; i < block_count; i++) {
        CHECK_EQUAL(rondo_mem_alloc(&blocks[i], bytes, RONDO_DEVICE_HOST), RONDO_OK);
    }
}

static void allocate_small_blocks(void) {
    allocate_blocks(256);
}

/* From the oldest to the newest, so that no order of freeing is favoured. */
static size_t sample(size_t index) {
    return index * (block_count - 1) / (SAMPLES - 1);
}

static void free_blocks(void) {
    for (size_t i = 0; i < SAMPLES; i++) {
        CHECK_EQUAL(rondo_mem_free(blocks[sample(i)]), RONDO_OK);
    }
}

static void allocate_one_more(void) {
    CHECK_EQUAL(rondo_mem_alloc(&blocks[0], 256, RONDO_DEVICE_HOST), RONDO_OK);
}

static void a_block_costs_no_more_among_100000(void) {
    check_cost_stays(allocate_small_blocks, free_blocks, FEW, MANY);
    check_cost_stays(allocate_small_blocks, allocate_one_more, FEW, MANY);
}

static void allocate_shared_blocks(void) {
    allocate_blocks(HEAP_SMALLEST_SHARED);
}

static void find_blocks(void) {
    for (size_t i = 0; i < SAMPLES; i++) {
        struct shared_allocation found;
        CHECK(heap_find(blocks[sample(i)], 1, &found));
    }
}

static void a_lookup_does_not_walk_the_shared_blocks(void) {
    check_cost_stays(allocate_shared_blocks, find_blocks, 4, HEAP_SHARED_ALLOCATIONS);
}

static bool is_found(const char *buffer, size_t bytes, const void *base) {
    struct shared_allocation found;
    return heap_find(buffer, bytes, &found) && found.base == base;
}

/* Blocks come and go at random, and are at times more than can be shared. */
static void lookups_follow_blocks_in_any_order(void) {
    enum {
        PLACES = 2 * HEAP_SHARED_ALLOCATIONS
    };
    const size_t bytes = HEAP_SMALLEST_SHARED;
    bool is_shared[PLACES] = {0};
    int shared_count = 0;
    uint64_t state = 1;
    for (int round = 0; round < 4000; round++) {
        const size_t place = random_below(&state, PLACES);
        char *block = blocks[place];
        if (!block) {
            CHECK_EQUAL(rondo_mem_alloc(&blocks[place], bytes, RONDO_DEVICE_HOST), RONDO_OK);
            is_shared[place] = shared_count < HEAP_SHARED_ALLOCATIONS;
            shared_count += is_shared[place];
            continue;
        }
        CHECK_EQUAL(is_found(block, bytes, block), is_shared[place]);
        CHECK_EQUAL(is_found(block + bytes - 1, 1, block), is_shared[place]);
        CHECK(!is_found(block + 1, bytes, block));
        CHECK_EQUAL(rondo_mem_free(block), RONDO_OK);
        CHECK(!is_found(block, 1, block));
        shared_count -= is_shared[place];
        blocks[place] = NULL;
    }
}

static void only_the_start_of_a_live_block_can_be_freed(void) {
    static const size_t sizes[] = {256, HEAP_SMALLEST_SHARED};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        CHECK_EQUAL(rondo_mem_alloc(&blocks[0], sizes[i], RONDO_DEVICE_HOST), RONDO_OK);
        CHECK_EQUAL(rondo_mem_free((char *)blocks[0] + 1), RONDO_ERROR_ARGUMENT);
        CHECK_EQUAL(rondo_mem_free(blocks[0]), RONDO_OK);
        CHECK_EQUAL(rondo_mem_free(blocks[0]), RONDO_ERROR_ARGUMENT);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_block_costs_no_more_among_100000),
        CASE(a_lookup_does_not_walk_the_shared_blocks),
        CASE(lookups_follow_blocks_in_any_order),
        CASE(only_the_start_of_a_live_block_can_be_freed),
    };
    return RUN_CASES(cases, argc, argv);
}

/* What communicators hold and give back, and memory that peers read in place. */
#include "support/expect.h"
#include "support/process.h"
#include "support/trial.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define LENT_MEMORY "memfd:rondo-heap"

static void make_use_and_end(const struct rank *rank, int turn) {
    rondo_comm *comm;
    if (turn % 3 == 0) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &comm, NULL));
    } else {
        rondo_unique_id id;
        if (rank->rank == 0) {
            CHECK_OK(rondo_unique_id_create(&id));
        }
        CHECK_OK(rondo_broadcast(rank->comm, &id, &id, sizeof id, RONDO_UINT8, 0, NULL));
        CHECK_OK(rondo_comm_create(&comm, &id, rank->rank, rank->size, rank->device, NULL));
    }
    rondo_op op;
    CHECK_OK(rondo_op_create_premul_sum(comm, &op, &turn, RONDO_INT32, 0));
    check_usable(comm);
    if (turn % 50 == 0) {
        char *lent = rank->workspace.base;
        CHECK_OK(rondo_all_reduce(comm, lent, lent, 2 * MIB, RONDO_INT8, RONDO_SUM, NULL));
    }
    rank_barrier(rank);
    CHECK_OK(turn % 4 ? rondo_comm_destroy(comm) : rondo_comm_abort(comm));
}

static void make_a_thousand(struct rank *rank) {
    for (int turn = 0; turn < 20; turn++) { /* the C library's caches fill */
        make_use_and_end(rank, turn);
    }
    const int descriptors = count_descriptors();
    const int shared_mappings = find_mappings("memfd:").count;
    const int all_mappings = find_mappings("").count;
    const size_t heap = heap_bytes();
    for (int turn = 0; turn < 1000; turn++) {
        make_use_and_end(rank, turn);
    }
    /* The smallest block, lost each time, would make 32,000 bytes. */
    CHECK_THAT(heap_bytes() < heap + 16000, "the heap grew by %zu bytes", heap_bytes() - heap);
    /* A live communicator's connections vary, so tests/network counts those between lives. */
    if (!hosts_are_spread()) {
        CHECK_EQUAL(count_descriptors(), descriptors);
    }
    CHECK_EQUAL(find_mappings("memfd:").count, shared_mappings);
    CHECK(UNDER_SANITIZER || find_mappings("").count <= all_mappings);
    /* The proxy, and across hosts the network's thread. */
    CHECK_EVENTUALLY(count_library_threads() == (hosts_are_spread() ? 2 : 1));
}

static void a_thousand_communicators_leak_nothing(void) {
    run_job(&(struct job){.size = 2, .memory = MEMORY_SHARED, .body = make_a_thousand});
}

static bool holds_a_file_in_dev_shm(void) {
    for (int descriptor = 3; descriptor < 1024; descriptor++) {
        char link[64];
        char target[64] = {0};
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/dev/shm/")) {
            return true;
        }
    }
    return find_mappings("/dev/shm/").count > 0;
}

static void fill_every_link(struct rank *rank) {
    const size_t heap = heap_bytes();
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    rondo_comm *comm = rank->comm;
    char *input = workspace_take(&rank->workspace, 8 * MIB);
    char *output = workspace_take(&rank->workspace, 8 * MIB);
    const size_t counts[] = {MIB, MIB, MIB, MIB, MIB, MIB, MIB, MIB};
    memset(input, 1, 8 * MIB);
    CHECK_OK(rondo_all_reduce(comm, input, output, 4 * MIB, RONDO_BFLOAT16, RONDO_SUM, NULL));
    CHECK_OK(rondo_all_to_all(comm, input, output, MIB, RONDO_INT8, NULL));
    CHECK_OK(rondo_all_to_all_v(comm, input, counts, NULL, output, counts, NULL, RONDO_INT8, NULL));
    rank_barrier(rank);

    const struct mappings shared = find_mappings("memfd:rondo");
    const size_t held = shared.share_bytes + (heap_bytes() - heap);
    CHECK(shared.count > 0);
    CHECK_THAT(held <= 8 * MIB, "rank %d holds %zu bytes", rank->rank, held);
    CHECK(!holds_a_file_in_dev_shm());
    rank_barrier(rank);
}

static void eight_ranks_hold_little_and_nothing_in_dev_shm(void) {
    run_job(&(struct job){.size = 8, .without_comm = true, .body = fill_every_link});
}

static char *allocate(size_t bytes, int contents) {
    void *memory;
    CHECK_OK(rondo_mem_alloc(&memory, bytes, RONDO_DEVICE_HOST));
    memset(memory, contents, bytes);
    return memory;
}

static void check_filled(const char *memory, size_t bytes, int contents) {
    CHECK_EQUAL(memory[0], (char)contents);
    CHECK(memcmp(memory, memory + 1, bytes - 1) == 0);
}

/* Only rank 0 allocates, so whatever rank 1 has mapped is rank 0's. */
static void share_and_free(struct rank *rank) {
    const size_t bytes = 16 * MIB;
    for (int turn = 1; turn <= 2; turn++) {
        char *data = rank->rank == 0 ? allocate(bytes, turn) : rank->workspace.base;
        if (turn == 1) {
            CHECK_OK(rondo_broadcast(rank->comm, data, data, bytes, RONDO_INT8, 0, NULL));
        } else if (rank->rank == 0) {
            CHECK_OK(rondo_send(rank->comm, data, bytes, RONDO_INT8, 1, NULL));
        } else {
            CHECK_OK(rondo_recv(rank->comm, data, bytes, RONDO_INT8, 0, NULL));
        }
        check_filled(data, bytes, turn);
        CHECK(find_mappings(LENT_MEMORY).resident_bytes >= bytes);
        CHECK(!holds_a_file_in_dev_shm());
        rank_barrier(rank);
        CHECK_OK(rondo_mem_free(rank->rank == 0 ? data : NULL));
        rank_barrier(rank);
        CHECK_EQUAL(find_mappings(LENT_MEMORY).resident_bytes, 0);
    }
}

static void skip_across_hosts(void) {
    if (hosts_are_spread()) {
        test_skip("memory is lent only within a host");
    }
}

static void peers_read_in_place_and_the_pages_come_back(void) {
    skip_across_hosts();
    run_job(&(struct job){.size = 2, .body = share_and_free});
}

/* The input is spoilt and freed as soon as the call returns, and its address soon serves again. */
static void reallocate(struct rank *rank) {
    char *output = rank->workspace.base;
    for (int turn = 0; turn < 40; turn++) {
        const size_t bytes = (size_t)(2 + turn / 2 % 2) * MIB;
        char *input = allocate(bytes, turn + rank->rank);
        CHECK_OK(rondo_all_reduce(rank->comm, input, output, bytes, RONDO_INT8, RONDO_SUM, NULL));
        memset(input, 0xff, bytes);
        CHECK_OK(rondo_mem_free(input));
        check_filled(output, bytes, 3 * turn + 3);
    }
    /* Old mappings do not pile up: at most one for each pair of ranks is left. */
    CHECK(find_mappings(LENT_MEMORY).count <= rank->size * rank->size);
}

static void freed_memory_is_never_read_again(void) {
    run_job(&(struct job){.size = 3, .threads_per_process = 2, .body = reallocate});
}

/* More than can be lent at once, all on their way before the receiver looks. */
static void hold_many(struct rank *rank) {
    const size_t bytes = MIB / 2;
    const int descriptors = count_descriptors();
    char *buffers[150];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < (int)LENGTH(buffers); i++) {
        buffers[i] = allocate(bytes, rank->rank == 0 ? i : -1);
        CHECK_OK(rank->rank == 0 ? rondo_send(rank->comm, buffers[i], bytes, RONDO_INT8, 1, NULL)
                                 : rondo_recv(rank->comm, buffers[i], bytes, RONDO_INT8, 0, NULL));
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < (int)LENGTH(buffers); i++) {
        check_filled(buffers[i], bytes, i);
        CHECK_OK(rondo_mem_free(buffers[i]));
    }
    CHECK_EQUAL(count_descriptors(), descriptors);
}

static void many_allocations(void) {
    skip_across_hosts();
    run_job(&(struct job){.size = 2, .body = hold_many});
}

enum {
    PERIOD = 65521, /* a prime, so that an offset that wraps lands on other values */
    PERIODS = 32800 /* which makes a little over 2^31 */
};

static void sum_past_two_billion(struct rank *rank) {
    static uint8_t inputs[2][PERIOD];
    static uint8_t sum[PERIOD];
    reference_fill(inputs[0], PERIOD, RONDO_UINT8, 0);
    reference_fill(inputs[1], PERIOD, RONDO_UINT8, 1);
    reference_reduce(sum, (const void *[]){inputs[0], inputs[1]}, 2, PERIOD, RONDO_UINT8, RONDO_SUM,
                     NULL);
    char *data = rank->workspace.base;
    for (size_t i = 0; i <= PERIODS; i++) {
        memcpy(data + i * PERIOD, inputs[rank->rank], PERIOD);
    }
    const size_t count = (size_t)PERIODS * PERIOD;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_UINT8, RONDO_SUM, NULL));
    for (size_t i = 0; i < PERIODS; i++) {
        CHECK_THAT(memcmp(data + i * PERIOD, sum, PERIOD) == 0, "period %zu is wrong", i);
    }
    CHECK(memcmp(data + count, inputs[rank->rank], PERIOD) == 0);
}

static void a_count_past_two_to_the_31(void) {
    const size_t bytes = (size_t)(PERIODS + 1) * PERIOD;
    if (UNDER_SANITIZER) {
        test_skip("too large for a sanitizer");
    }
    if ((size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE) < 3 * bytes) {
        test_skip("it needs more than 6 GiB of memory");
    }
    run_job(&(struct job){.size = 2, .workspace_bytes = bytes, .body = sum_past_two_billion});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_thousand_communicators_leak_nothing),
        CASE(eight_ranks_hold_little_and_nothing_in_dev_shm),
        CASE(peers_read_in_place_and_the_pages_come_back),
        CASE(freed_memory_is_never_read_again),
        CASE(many_allocations),
        CASE(a_count_past_two_to_the_31),
    };
    return RUN_CASES(cases, argc, argv);
}

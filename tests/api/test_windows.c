/* Registering windows on the host. test_puts.c moves data through them. */
#include "support/expect.h"
#include "support/process.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

/* Where this is inlined, GCC 12 takes the result for the address of `memory`. */
static __attribute__((noinline)) char *allocate(size_t bytes) {
    void *memory = NULL;
    CHECK_OK(rondo_mem_alloc(&memory, bytes, RONDO_DEVICE_HOST));
    return memory;
}

static int count_heap_mappings(void) {
    return find_mappings("rondo-heap").count;
}

static void check_all_are(const char *bytes, size_t count, int value) {
    for (size_t i = 0; i < count; i++) {
        CHECK_THAT(bytes[i] == value, "byte %zu is %d, not %d", i, bytes[i], value);
    }
}

/* The job has two hosts, with two ranks and with one. */
static void map_and_unmap(struct rank *rank) {
    const int ranks_on_host = rank->rank < 2 ? 2 : 1;
    const size_t sizes[] = {100 + (size_t)rank->rank, MIB};
    const int descriptors = count_descriptors();
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        char *buffer = memset(allocate(sizes[i]), 7, sizes[i]);
        rondo_window *window;
        void *found;
        CHECK_OK(rondo_window_register(rank->comm, buffer, sizes[i], 0, &window));
        CHECK_EQUAL(count_heap_mappings(), ranks_on_host);
        CHECK_OK(rondo_window_buffer(rank->comm, window, &found));
        CHECK(found == buffer);
        check_all_are(buffer, sizes[i], 7);
        CHECK_OK(rondo_window_deregister(rank->comm, window));
        CHECK_FAILS(rondo_window_deregister(rank->comm, window), RONDO_ERROR_ARGUMENT,
                    "not a window of comm");
        CHECK_OK(rondo_mem_free(buffer));
        CHECK_EQUAL(count_heap_mappings(), 0);
    }
    rank_barrier(rank);
    CHECK_EVENTUALLY(count_descriptors() <= descriptors + 4); /* the overlay may still connect */
}

static void peers_map_memory_of_any_size_until_it_is_deregistered(void) {
    run_job(&(struct job){.size = 3, .body = map_and_unmap, .hosts = "001"});
}

static void register_plain_memory(struct rank *rank) {
    char on_the_stack[64];
    char *buffer = rank->rank == 1 ? on_the_stack : allocate(MIB);
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, buffer, sizeof on_the_stack, 0, &window));
    CHECK(window);
    CHECK_EQUAL(count_heap_mappings(), rank->rank != 1);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    CHECK_OK(rondo_window_deregister(rank->comm, window));
    CHECK_OK(rondo_mem_free(rank->rank == 1 ? NULL : buffer));
    rank->comm = NULL;
}

static void any_memory_makes_a_window(void) {
    run_job(&(struct job){.size = 3, .body = register_plain_memory});
}

/* More ranks than a datagram socket queues messages for. */
static void one_thread_registers_for_many_ranks(void) {
    enum {
        RANKS = 14
    };
    rondo_comm *comms[RANKS];
    int devices[RANKS];
    rondo_window *windows[RANKS][2];
    char *buffer = allocate(MIB);
    for (int rank = 0; rank < RANKS; rank++) {
        devices[rank] = RONDO_DEVICE_HOST;
    }
    CHECK_OK(rondo_comm_create_all(comms, RANKS, devices));
    CHECK_OK(rondo_group_start());
    for (int rank = 0; rank < RANKS; rank++) {
        char *own = buffer + (size_t)rank * 2000;
        CHECK_OK(rondo_window_register(comms[rank], own, 1000, 0, &windows[rank][0]));
        CHECK_OK(rondo_window_register(comms[rank], own + 1000, 1000, 0, &windows[rank][1]));
    }
    CHECK_OK(rondo_group_end());
    for (int rank = 0; rank < RANKS; rank++) {
        void *found;
        CHECK_OK(rondo_window_buffer(comms[rank], windows[rank][1], &found));
        CHECK(found == buffer + (size_t)rank * 2000 + 1000);
    }
    CHECK(count_heap_mappings() > RANKS);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(rondo_comm_destroy(comms[rank]));
    }
    CHECK_OK(rondo_mem_free(buffer));
    CHECK_EQUAL(count_heap_mappings(), 0);
}

static void fork_with_a_small_window(struct rank *rank) {
    char *buffer = memset(allocate(64), 1, 64);
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, buffer, 64, 0, &window));
    const pid_t child = fork();
    if (child == 0) {
        check_all_are(buffer, 64, 1);
        memset(buffer, 2, 64);
        _exit(rondo_window_deregister(rank->comm, window) != RONDO_OK ||
              rondo_mem_free(buffer) != RONDO_OK);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_all_are(buffer, 64, 1);
    CHECK_OK(rondo_window_deregister(rank->comm, window));
    CHECK_OK(rondo_mem_free(buffer));
}

static void a_forked_child_gets_a_copy_of_the_buffer(void) {
    run_job(&(struct job){.size = 1, .body = fork_with_a_small_window});
}

static void try_bad_arguments(struct rank *rank) {
    char byte;
    void *found;
    rondo_window *window;
    rondo_request *request;
    const rondo_status bad = RONDO_ERROR_ARGUMENT;
    CHECK_FAILS(rondo_window_register(NULL, &byte, 1, 0, &window), bad, "comm is NULL");
    CHECK_FAILS(rondo_window_register(rank->comm, NULL, 1, 0, &window), bad, "buffer is NULL");
    CHECK_FAILS(rondo_window_register(rank->comm, &byte, 0, 0, &window), bad, "bytes is 0");
    CHECK_FAILS(rondo_window_register(rank->comm, &byte, 1, 2, &window), bad, "flags is 2");
    CHECK_FAILS(rondo_window_register(rank->comm, &byte, 1, 0, NULL), bad, "window is NULL");
    CHECK_FAILS(rondo_window_buffer(rank->comm, (rondo_window *)&byte, &found), bad,
                "not a window of comm");
    CHECK_OK(rondo_window_deregister(rank->comm, NULL));
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_window_register(rank->comm, &byte, 1, 0, &window));
    CHECK_FAILS(rondo_group_end_async(&request), RONDO_ERROR_USAGE, "call of window_register");
    CHECK(!window);
    check_usable(rank->comm);
}

static void bad_arguments_are_refused(void) {
    run_job(&(struct job){.size = 2, .body = try_bad_arguments});
}

static void register_without_the_last_rank(struct rank *rank) {
    const char *name = name_of_rank(2, share_pid(rank, 2));
    rank_barrier(rank);
    if (rank->rank == 2) {
        raise(SIGKILL);
    }
    char byte;
    rondo_window *window;
    CHECK_FAILS(rondo_window_register(rank->comm, &byte, 1, 0, &window), RONDO_ERROR_PEER, name);
    CHECK(!window);
}

static void a_dead_rank_is_named(void) {
    run_job(&(struct job){.size = 3, .body = register_without_the_last_rank, .dying_ranks = 4});
}

static void register_alone(struct rank *rank) {
    const char *name = name_of_rank(1, share_pid(rank, 1));
    if (rank->rank == 0) {
        char byte;
        rondo_window *window;
        CHECK_FAILS(rondo_window_register(rank->comm, &byte, 1, 0, &window), RONDO_ERROR_TIMEOUT,
                    name);
    }
    rank_barrier(rank);
}

static void a_late_rank_is_named(void) {
    setenv("RONDO_INIT_TIMEOUT", "5", 1);
    run_job(&(struct job){.size = 2, .body = register_alone});
}

static void register_or_split(struct rank *rank) {
    char byte;
    rondo_window *window;
    rondo_comm *child;
    const rondo_status status = rank->rank == 0
                                    ? rondo_window_register(rank->comm, &byte, 1, 0, &window)
                                    : rondo_comm_split(rank->comm, 0, 0, &child, NULL);
    CHECK_FAILS(status, RONDO_ERROR_MISMATCH, "registers a window");
}

static void a_split_does_not_match_a_registration(void) {
    run_job(&(struct job){.size = 2, .body = register_or_split});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(peers_map_memory_of_any_size_until_it_is_deregistered),
        CASE(any_memory_makes_a_window),
        CASE(one_thread_registers_for_many_ranks),
        CASE(a_forked_child_gets_a_copy_of_the_buffer),
        CASE(bad_arguments_are_refused),
        CASE(a_dead_rank_is_named),
        CASE_ON_CLOCK(a_late_rank_is_named),
        CASE(a_split_does_not_match_a_registration),
    };
    return RUN_CASES(cases, argc, argv);
}

/* Large messages over TCP with helper threads: results, failures, and what a rank holds. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define HELPER "rondo-socket"

enum {
    BYTES = 3 << 20,       /* more messages than a link holds */
    FEW_BYTES = 384 << 10, /* two messages, which the sockets take with no reader */
    HELPERS = 4,           /* of a host whose name is a letter */
    SMALL_BYTES = 60000,
    LONGER_THAN_A_VERDICT_MS = 1300
};

/* ---- A helper that is slow in the middle of a receive, as if it had lost its core ---- */

static atomic_int next_delay_ms; /* of the next helper that receives */
static atomic_bool was_delayed;
static atomic_bool is_delayed;

/* The library's calls come here. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) ssize_t recv(int file, void *to, size_t bytes, int flags) {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    const int delay_ms = strcmp(name, HELPER) == 0 ? atomic_exchange(&next_delay_ms, 0) : 0;
    if (delay_ms > 0) {
        atomic_store(&is_delayed, true);
        atomic_store(&was_delayed, true);
        sleep_milliseconds(delay_ms);
    }
    const ssize_t received = recvfrom(file, to, bytes, flags, NULL, NULL);
    if (delay_ms > 0) {
        atomic_store(&is_delayed, false);
    }
    return received;
}

/* ---- Jobs ---- */

/* A host's name is its number of threads. A letter stands for the same as "2". */
static void enter_host(char name) {
    setenv("NCCL_HOSTID", (char[]){name, '\0'}, 1);
    setenv("NCCL_SOCKET_NTHREADS", name <= '9' ? (char[]){name, '\0'} : "2", 1);
}

static void run_on(const char *hosts, void (*body)(struct rank *rank), uint64_t dying_ranks) {
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = enter_host,
                          .dying_ranks = dying_ranks,
                          .body = body});
}

static rondo_status send_to(const struct rank *rank, int peer, size_t bytes) {
    return rondo_send(rank->comm, rank->workspace.base, bytes, RONDO_INT8, peer, NULL);
}

static rondo_status receive_from(const struct rank *rank, int peer, size_t bytes) {
    return rondo_recv(rank->comm, rank->workspace.base, bytes, RONDO_INT8, peer, NULL);
}

static rondo_status sum(const struct rank *rank, rondo_comm *comm, size_t bytes) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(comm, data, data, bytes, RONDO_INT8, RONDO_SUM, NULL);
}

static bool holds_on_all(const struct rank *rank, bool condition) {
    int value = condition;
    CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_MIN, NULL));
    return value;
}

/* ---- Results ---- */

static void try_all(struct rank *rank) {
    try_large(rank, rank->size == 2 ? BYTES : BYTES / 3);
    try_transfers(rank, BYTES / 2);
    trial_run(rank, (struct trial_shape){.type = RONDO_BFLOAT16, .count = 400001});
}

static void results_are_the_references(void) {
    run_on("34", try_all, 0);
    run_on("abab", try_all, 0);
}

static void try_both_ways(struct rank *rank) {
    trial_run(rank,
              (struct trial_shape){.type = RONDO_INT32, .count = BYTES / 4 + 1, .in_place = true});
    try_transfers(rank, BYTES);
}

static void one_end_may_have_no_threads(void) {
    run_on("03", try_both_ways, 0);
    run_on("10", try_both_ways, 0); /* with one channel */
}

/* The caller does a job itself if no helper comes soon, so a loaded machine may take some rounds.
 */
static void sum_until_helped(struct rank *rank) {
    for (bool was_helped = false; !holds_on_all(rank, was_helped);) {
        const struct capture capture = capture_begin(STDERR_FILENO);
        struct rank child = *rank;
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &child.comm, NULL));
        trial_run(&child, (struct trial_shape){.type = RONDO_INT32, .count = BYTES / 4});
        CHECK_OK(rondo_comm_destroy(child.comm));
        const char *log = capture_end(capture);
        CHECK_CONTAINS(log, "helper threads sent ");
        was_helped |= !strstr(log, "threads sent 0 ") && !strstr(log, "and received 0");
    }
}

static void helpers_send_and_receive(void) {
    setenv("RONDO_LOG", "info", 1);
    run_on("ab", sum_until_helped, 0);
}

/* ---- Failures ---- */

static void *abort_during_delay(void *comm) {
    CHECK_EVENTUALLY(atomic_load(&was_delayed));
    CHECK_OK(rondo_comm_abort(comm));
    CHECK(!atomic_load(&is_delayed));
    return NULL;
}

static rondo_status receive_in_a_group(const struct rank *rank, int peer, size_t bytes) {
    rondo_group_start();
    receive_from(rank, peer, bytes);
    rondo_send(rank->comm, "", 1, RONDO_INT8, peer, NULL);
    return rondo_group_end();
}

static bool is_grouped;

static void abort_in_mid_transfer(struct rank *rank) {
    rondo_status status = RONDO_OK;
    if (rank->rank == 0) {
        while (status == RONDO_OK) {
            status = send_to(rank, 1, BYTES);
        }
        CHECK_FAILS(status, RONDO_ERROR_PEER, "aborted");
        return;
    }
    pthread_t aborter;
    CHECK(pthread_create(&aborter, NULL, abort_during_delay, rank->comm) == 0);
    atomic_store(&next_delay_ms, 300);
    while (status == RONDO_OK) {
        status = is_grouped ? receive_in_a_group(rank, 0, BYTES) : receive_from(rank, 0, BYTES);
    }
    CHECK_EQUAL(status, RONDO_ERROR_ABORTED);
    CHECK(!atomic_load(&is_delayed));
    memset(rank->workspace.base, 'x', BYTES);
    CHECK(pthread_join(aborter, NULL) == 0);
    CHECK_EVENTUALLY(count_threads_named(HELPER) == 0);
    CHECK(memcmp(rank->workspace.base, rank->workspace.base + 1, BYTES - 1) == 0);
    rank->comm = NULL;
}

static void no_helper_writes_after_an_abort(void) {
    run_on("ab", abort_in_mid_transfer, 0);
    is_grouped = true;
    run_on("ab", abort_in_mid_transfer, 0);
}

static void *die_during_delay(void *unused) {
    CHECK_EVENTUALLY(atomic_load(&was_delayed));
    raise(SIGKILL);
    return unused;
}

static void sum_until_a_death(struct rank *rank) {
    const int descriptors = count_descriptors();
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    const int pid = share_pid(rank, 1);
    if (rank->rank == 1) {
        pthread_t killer;
        CHECK(pthread_create(&killer, NULL, die_during_delay, NULL) == 0);
        atomic_store(&next_delay_ms, 60000);
    }
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        status = sum(rank, rank->comm, BYTES);
    }
    CHECK_FAILS(status, RONDO_ERROR_PEER, name_of_rank(1, pid));
    CHECK_CONTAINS(rondo_last_error(), "died");
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    check_nothing_is_held(descriptors);
}

static void a_killed_rank_is_named(void) {
    run_job(&(struct job){.size = 3,
                          .hosts = "abc",
                          .enter_host = enter_host,
                          .without_comm = true,
                          .dying_ranks = 1 << 1,
                          .body = sum_until_a_death});
}

static int count_lost(const struct rank *rank) {
    int lost[2];
    int count = 0;
    CHECK_OK(rondo_comm_lost_ranks(rank->comm, lost, &count));
    return count;
}

static void send_and_die(struct rank *rank) {
    int *numbers = (int *)rank->workspace.base;
    const int count = FEW_BYTES / sizeof *numbers;
    for (int i = 0; i < count; i++) {
        numbers[i] = rank->rank == 0 ? i : -1;
    }
    if (rank->rank == 0) {
        CHECK_OK(send_to(rank, 1, FEW_BYTES));
        raise(SIGKILL);
    }
    CHECK_EVENTUALLY(count_lost(rank) == 1);
    CHECK_OK(receive_from(rank, 0, FEW_BYTES));
    for (int i = 0; i < count; i++) {
        CHECK_EQUAL(numbers[i], i);
    }
    CHECK_FAILS(receive_from(rank, 0, FEW_BYTES), RONDO_ERROR_PEER, "died");
}

static void a_finished_send_outlasts_its_sender(void) {
    run_on("ab", send_and_die, 1 << 0);
}

/* Rank 0's send is finished, so each rank waits for the other while a helper has the bytes. */
static void ping_until_delayed(struct rank *rank) {
    atomic_store(&next_delay_ms, LONGER_THAN_A_VERDICT_MS);
    while (!holds_on_all(rank, rank->rank == 0 || atomic_load(&was_delayed))) {
        CHECK_OK(rank->rank == 0 ? send_to(rank, 1, FEW_BYTES) : receive_from(rank, 0, FEW_BYTES));
        CHECK_OK(rank->rank == 0 ? receive_from(rank, 1, 1) : send_to(rank, 0, 1));
    }
}

static void a_slow_helper_is_no_deadlock(void) {
    run_on("ab", ping_until_delayed, 0);
}

static void send_to_each_other(struct rank *rank) {
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        status = send_to(rank, 1 - rank->rank, BYTES);
    }
    CHECK_FAILS(status, RONDO_ERROR_MISMATCH, "deadlock: ");
}

static void a_deadlock_is_found_with_every_channel_full(void) {
    run_on("ab", send_to_each_other, 0);
}

/* ---- What a rank holds ---- */

static void use_many_communicators(struct rank *rank) {
    rondo_comm *children[6];
    for (size_t i = 0; i < LENGTH(children); i++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &children[i], NULL));
        for (int call = 0; call < 3; call++) {
            CHECK_OK(sum(rank, children[i], SMALL_BYTES));
        }
    }
    CHECK_EQUAL(count_threads_named(HELPER), 0);
    const int before = count_descriptors();
    rank_barrier(rank);
    for (size_t i = 0; i < LENGTH(children); i++) {
        CHECK_OK(sum(rank, children[i], BYTES));
        CHECK(count_threads_named(HELPER) <= HELPERS);
    }
    /* Only the large messages have opened their two channels. */
    CHECK_EVENTUALLY(count_descriptors() == before + 2 * (int)LENGTH(children));
    CHECK_EVENTUALLY(count_threads_named(HELPER) == 0);
    rank_barrier(rank);
    for (size_t i = 0; i < LENGTH(children); i++) {
        CHECK_OK(rondo_comm_destroy(children[i]));
    }
}

static void only_large_messages_take_sockets_and_threads(void) {
    run_on("ab", use_many_communicators, 0);
}

static void make_use_and_end(const struct rank *rank, int count) {
    for (int turn = 0; turn < count; turn++) {
        rondo_comm *child;
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &child, NULL));
        CHECK_OK(sum(rank, child, 2 * FEW_BYTES));
        rank_barrier(rank);
        CHECK_OK(turn % 2 ? rondo_comm_destroy(child) : rondo_comm_abort(child));
    }
    CHECK_EVENTUALLY(count_threads_named(HELPER) == 0);
}

static void make_many(struct rank *rank) {
    make_use_and_end(rank, 10); /* the C library's caches fill */
    const int descriptors = count_descriptors();
    const int mappings = find_mappings("").count;
    const size_t heap = heap_bytes();
    make_use_and_end(rank, 30);
    CHECK_EVENTUALLY(count_descriptors() <= descriptors + 2); /* control connections vary */
    CHECK_THAT(heap_bytes() < heap + 16000, "the heap grew by %zu bytes", heap_bytes() - heap);
    /* The C library keeps the stack and the guard page of each helper for the next. */
    CHECK(UNDER_SANITIZER || find_mappings("").count <= mappings + 2 * HELPERS);
    rank_barrier(rank);
}

static void communicators_leak_nothing(void) {
    run_on("ab", make_many, 0);
}

static void keep_to_cores(int count) {
    cpu_set_t cores;
    CHECK(sched_getaffinity(0, sizeof cores, &cores) == 0);
    for (int core = 0; CPU_COUNT(&cores) > count; core++) {
        CPU_CLR(core, &cores);
    }
    CHECK(sched_setaffinity(0, sizeof cores, &cores) == 0);
}

static void sum_alone(struct rank *rank) {
    CHECK_OK(sum(rank, rank->comm, BYTES));
    CHECK_EQUAL(count_threads_named(HELPER), 0);
}

static void hosts_of_one_machine_share_its_cores(void) {
    unsetenv("NCCL_SOCKET_NTHREADS");
    keep_to_cores(2);
    run_job(&(struct job){.size = 2, .hosts = "ab", .body = sum_alone});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(results_are_the_references),
        CASE(one_end_may_have_no_threads),
        CASE(helpers_send_and_receive),
        CASE(no_helper_writes_after_an_abort),
        CASE(a_killed_rank_is_named),
        CASE(a_finished_send_outlasts_its_sender),
        CASE(a_slow_helper_is_no_deadlock),
        CASE(a_deadlock_is_found_with_every_channel_full),
        CASE(only_large_messages_take_sockets_and_threads),
        CASE(communicators_leak_nothing),
        CASE(hosts_of_one_machine_share_its_cores),
    };
    return RUN_CASES(cases, argc, argv);
}

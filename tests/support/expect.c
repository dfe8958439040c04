#include "support/expect.h"

#include "support/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void check_fails(const char *file, int line, const char *call, rondo_status actual,
                 rondo_status expected, const char *part) {
    if (actual != expected) {
        test_fail(file, line, "%s gave %d, not %d: %s", call, actual, expected, rondo_last_error());
    }
    check_contains(file, line, rondo_last_error(), part);
}

void await_next_try(const char *file, int line, const char *condition, long tries) {
    if (tries == 10000) {
        dprintf(STDOUT_FILENO, "%s:%d: still waiting until %s\n", file, line, condition);
    }
    sleep_milliseconds(2);
}

static void issue_sum_of_ranks(rondo_comm *comm, int *value) {
    CHECK_OK(rondo_comm_error(comm));
    CHECK_OK(rondo_comm_rank(comm, value));
    ++*value;
    CHECK_OK(rondo_all_reduce(comm, value, value, 1, RONDO_INT32, RONDO_SUM, NULL));
}

void check_usable(rondo_comm *comm) {
    int size;
    int sum;
    CHECK_OK(rondo_comm_size(comm, &size));
    issue_sum_of_ranks(comm, &sum);
    CHECK_EQUAL(sum, size * (size + 1) / 2);
}

void check_all_usable(rondo_comm *const *comms, int size) {
    int *sums = calloc((size_t)size, sizeof *sums);
    CHECK(sums);
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < size; i++) {
        issue_sum_of_ranks(comms[i], &sums[i]);
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < size; i++) {
        CHECK_EQUAL(sums[i], size * (size + 1) / 2);
    }
    free(sums);
}

static bool holds_only_responders(int descriptors) {
    const int responders = count_threads_named("rondo-responder");
    const int sockets_and_rosters = 2 * responders;
    return count_library_threads() == responders &&
           count_descriptors() <= descriptors + sockets_and_rosters;
}

void check_nothing_is_held(int descriptors) {
    CHECK_EVENTUALLY(holds_only_responders(descriptors));
    CHECK_EQUAL(find_mappings("memfd:rondo").count, 0);
    CHECK_EQUAL(find_mappings("/dev/shm/").count, 0);
}

const char *name_of_rank(int rank, int pid) {
    static _Thread_local char name[128];
    char host[64] = {0};
    gethostname(host, sizeof host - 1);
    snprintf(name, sizeof name, "rank %d (host %s, pid %d)", rank, host, pid);
    return name;
}

int share_pid(const struct rank *rank, int whose) {
    int pid = getpid();
    CHECK_OK(rondo_broadcast(rank->comm, &pid, &pid, 1, RONDO_INT32, whose, NULL));
    rank_barrier(rank);
    return pid;
}

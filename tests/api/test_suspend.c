/* What a suspended communicator allows. On the host it has no memory to free. */
#include "support/expect.h"

#include <pthread.h>

static void sleep_and_wake(struct rank *rank) {
    CHECK_FAILS(rondo_comm_resume(rank->comm), RONDO_ERROR_USAGE, "comm is not suspended");
    CHECK_OK(rondo_comm_suspend(rank->comm));
    rondo_memory_use use;
    CHECK_OK(rondo_comm_memory(rank->comm, &use));
    CHECK(use.is_suspended && use.suspendable_bytes == 0 && use.persistent_bytes == 0);
    CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_USAGE, "barrier: comm is suspended");
    CHECK_FAILS(rondo_comm_suspend(rank->comm), RONDO_ERROR_USAGE, "comm is suspended");
    CHECK_OK(rondo_comm_resume(rank->comm));
    check_usable(rank->comm);
}

static void it_refuses_operations_until_the_resume(void) {
    run_job(&(struct job){.size = 3, .hosts = "001", .body = sleep_and_wake});
}

static void suspend_against_a_split(struct rank *rank) {
    rondo_comm *child;
    const rondo_status status = rank->rank == 0 ? rondo_comm_suspend(rank->comm)
                                                : rondo_comm_split(rank->comm, 0, 0, &child, NULL);
    CHECK_FAILS(status, RONDO_ERROR_MISMATCH, "suspends the communicator");
    CHECK_CONTAINS(rondo_last_error(), "splits or grows");
}

static void another_call_is_a_mismatch(void) {
    run_job(&(struct job){.size = 2, .body = suspend_against_a_split});
}

static void *abort_once_suspended(void *comm) {
    rondo_memory_use use;
    CHECK_EVENTUALLY(rondo_comm_memory(comm, &use) == RONDO_OK && use.is_suspended);
    CHECK_OK(rondo_comm_abort(comm));
    return NULL;
}

static void suspend_alone(struct rank *rank) {
    if (rank->rank == 0) {
        pthread_t thread;
        CHECK_EQUAL(pthread_create(&thread, NULL, abort_once_suspended, rank->comm), 0);
        CHECK_EQUAL(rondo_comm_suspend(rank->comm), RONDO_ERROR_ABORTED);
        pthread_join(thread, NULL);
    }
    rank_barrier(rank);
}

static void an_abort_ends_the_wait(void) {
    run_job(&(struct job){.size = 2, .body = suspend_alone});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(it_refuses_operations_until_the_resume),
        CASE(another_call_is_a_mismatch),
        CASE(an_abort_ends_the_wait),
    };
    return RUN_CASES(cases, argc, argv);
}

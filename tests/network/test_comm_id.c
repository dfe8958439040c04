/* NCCL_COMM_ID serves a job's first communicator, and never joins the ranks of two. */
#include "support/expect.h"
#include "support/namespaces.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    HOST = RONDO_DEVICE_HOST
};

static rondo_unique_id *ids; /* one for each process, which all can read */

static void run_on(const char *hosts, void (*body)(struct rank *rank), const void *argument) {
    const size_t bytes = strlen(hosts) * sizeof *ids;
    ids = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(ids != MAP_FAILED);
    setenv("NCCL_COMM_ID", "10.77.0.1:7000", 0);
    setenv("RONDO_INIT_TIMEOUT", "60", 0);
    setenv("HOME", "", 1); /* no key is needed */
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .body = body,
                          .argument = argument});
}

static void join_with_own_id(struct rank *rank) {
    rondo_unique_id id;
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_OK(rondo_comm_create(&rank->comm, &id, rank->rank, rank->size, HOST, NULL));
    check_usable(rank->comm);
}

static void join_with_rank_0_last(struct rank *rank) {
    sleep_milliseconds(rank->rank == 0 ? 100 : 0);
    join_with_own_id(rank);
}

static void the_first_communicator_needs_no_id_passed(void) {
    hosts_make("01");
    setenv("RONDO_PORTS", "7000-7009", 1);
    run_on("0011", join_with_rank_0_last, NULL);
    unsetenv("RONDO_PORTS");
    setenv("NCCL_COMM_ID", "[fd77::1]:7000", 1);
    run_on("0101", join_with_rank_0_last, NULL);
    rondo_unique_id id;
    setenv("NCCL_COMM_ID", "10.77.0.1", 1);
    CHECK_FAILS(rondo_unique_id_create(&id), RONDO_ERROR_ARGUMENT, "NCCL_COMM_ID gives");
}

static void join_two_ranks_each(struct rank *rank) {
    const bool *is_passed = rank->argument;
    CHECK_OK(rondo_unique_id_create(&ids[rank->rank]));
    rank_barrier(rank);
    sleep_milliseconds(*is_passed && rank->rank == 1 ? 1500 : 0);
    rondo_comm *comms[2];
    rondo_group_start();
    for (int i = 0; i < 2; i++) {
        rondo_comm_create(&comms[i], &ids[*is_passed ? 0 : rank->rank], 2 * rank->rank + i, 4, HOST,
                          NULL);
    }
    CHECK_OK(rondo_group_end());
    int32_t sums[2] = {1, 1};
    rondo_group_start();
    for (int i = 0; i < 2; i++) {
        rondo_all_reduce(comms[i], &sums[i], &sums[i], 1, RONDO_INT32, RONDO_SUM, NULL);
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < 2; i++) {
        CHECK_EQUAL(sums[i], 4);
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void a_process_may_hold_several_ranks(void) {
    hosts_make("01");
    run_on("01", join_two_ranks_each, &(bool){false});
    run_on("01", join_two_ranks_each, &(bool){true});
}

struct pairs {
    bool follow_the_world;
    int makers[2];
    int delay; /* of processes 1 and 2, so that 0 and 3 would make a pair */
};

static void join_pair(struct rank *rank) {
    const struct pairs *pairs = rank->argument;
    const int pair = rank->rank / 2;
    if (pairs->follow_the_world) {
        /* The pair's id is made first, and used last. */
        CHECK_OK(rondo_unique_id_create(&ids[rank->rank]));
        join_with_own_id(rank);
    } else if (rank->rank == pairs->makers[pair]) {
        CHECK_OK(rondo_unique_id_create(&ids[rank->rank]));
    }
    rank_barrier(rank);
    sleep_milliseconds(rank->rank == 1 || rank->rank == 2 ? pairs->delay : 0);
    rondo_comm *comm;
    CHECK_OK(rondo_comm_create(&comm, &ids[pairs->makers[pair]], rank->rank % 2, 2, HOST, NULL));
    int32_t sum = rank->rank;
    CHECK_OK(rondo_all_reduce(comm, &sum, &sum, 1, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_EQUAL(sum, pair == 0 ? 1 : 5);
    CHECK_OK(rondo_comm_destroy(comm));
    rank_barrier(rank);
}

static void later_communicators_stay_apart(void) {
    hosts_make("01");
    run_on("0011", join_pair, &(struct pairs){true, {0, 3}, 1300});
}

/* As under PyTorch, which makes a group's communicator when it is first used. */
static void first_communicators_with_passed_ids_stay_apart(void) {
    hosts_make("01");
    run_on("0000", join_pair, &(struct pairs){false, {0, 2}, 1300});
    run_on("0101", join_pair, &(struct pairs){false, {1, 2}, 100});
}

static void try_again_with_own_id(struct rank *rank) {
    join_with_own_id(rank);
    setenv("RONDO_INIT_TIMEOUT", "1.5", 1);
    rondo_unique_id id;
    CHECK_OK(rondo_unique_id_create(&id));
    rondo_comm *comm;
    CHECK_FAILS(rondo_comm_create(&comm, &id, rank->rank, 2, HOST, NULL), RONDO_ERROR_TIMEOUT,
                "NCCL_COMM_ID serves only the first communicator");
}

static void a_later_id_that_is_not_passed_is_explained(void) {
    hosts_make("01");
    run_on("01", try_again_with_own_id, NULL);
}

static void join_from_environment(struct rank *rank) {
    setenv("RANK", rank->rank == 0 ? "0" : "1", 1);
    CHECK_OK(rondo_comm_create_from_environment(&rank->comm, HOST, NULL));
    check_usable(rank->comm);
    setenv("RONDO_INIT_TIMEOUT", "1", 1);
    rondo_comm *second;
    CHECK_FAILS(rondo_comm_create_from_environment(&second, HOST, NULL), RONDO_ERROR_SYSTEM,
                "no key");
}

static void a_launched_job_needs_no_key_only_at_first(void) {
    hosts_make("01");
    setenv("WORLD_SIZE", "2", 1);
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    run_on("01", join_from_environment, NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(the_first_communicator_needs_no_id_passed),
        CASE_ON_CLOCK(a_process_may_hold_several_ranks),
        CASE_ON_CLOCK(later_communicators_stay_apart),
        CASE_ON_CLOCK(first_communicators_with_passed_ids_stay_apart),
        CASE_ON_CLOCK(a_later_id_that_is_not_passed_is_explained),
        CASE_ON_CLOCK(a_launched_job_needs_no_key_only_at_first),
    };
    return RUN_CASES(cases, argc, argv);
}

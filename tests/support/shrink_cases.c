#include "support/elasticity.h"
#include "support/gpu.h"

#include <signal.h>

enum {
    COUNT = 1000,
    MOST_RANKS = 4
};

static enum memory memory_under_test;

static void run(int size, void (*body)(struct rank *), uint64_t dying_ranks) {
    run_job(&(struct job){.size = size,
                          .memory = memory_under_test,
                          .body = body,
                          .argument = &dying_ranks,
                          .dying_ranks = dying_ranks});
}

static rondo_comm *shrunk_without(rondo_comm *parent, int excluded, int flags) {
    rondo_comm *child;
    CHECK_OK(rondo_comm_shrink(parent, &excluded, 1, flags, &child, NULL));
    return child;
}

static int place_without(const struct rank *rank, int excluded) {
    return rank->rank - (rank->rank > excluded);
}

static int count_lost(const rondo_comm *comm, int *lost) {
    int count;
    CHECK_OK(rondo_comm_lost_ranks(comm, lost, &count));
    return count;
}

static void lose_one_and_shrink(struct rank *rank) {
    const int victim = __builtin_ctzll(*(const uint64_t *)rank->argument);
    int lost[MOST_RANKS];
    check_member(rank, rank->comm, rank->rank, rank->size);
    CHECK_EQUAL(count_lost(rank->comm, lost), 0);
    rank_barrier(rank);
    if (rank->rank == victim) {
        raise(SIGKILL);
    }
    check_sum_fails(rank, COUNT, RONDO_ERROR_PEER, "died");
    CHECK_EQUAL(count_lost(rank->comm, lost), 1);
    CHECK_EQUAL(lost[0], victim);
    rondo_comm *child = shrunk_without(rank->comm, victim, 0);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = child;
    check_member(rank, child, place_without(rank, victim), rank->size - 1);
}

static void after_a_death(void) {
    run(3, lose_one_and_shrink, 1 << 1);
}

static void after_the_death_of_rank_zero(void) {
    run(3, lose_one_and_shrink, 1 << 0);
}

static void after_a_death_that_leaves_one_rank(void) {
    run(2, lose_one_and_shrink, 1 << 0);
}

static void disagree_and_shrink(struct rank *rank) {
    int lost[MOST_RANKS];
    check_sum_fails(rank, COUNT + (rank->rank == 1), RONDO_ERROR_MISMATCH, "count of call 1");
    CHECK_EQUAL(count_lost(rank->comm, lost), 0);
    if (rank->rank != 1) {
        rondo_comm *child = shrunk_without(rank->comm, 1, RONDO_SHRINK_REVOKE);
        CHECK_OK(rondo_comm_error(rank->comm));
        CHECK_FAILS(issue_sum(rank, rank->comm, COUNT), RONDO_ERROR_USAGE, "revoked");
        CHECK_OK(rondo_comm_finalize(rank->comm));
        check_member_and_destroy(rank, child, place_without(rank, 1), 2);
    }
    rank_barrier(rank);
}

static void after_a_mismatch(void) {
    run(3, disagree_and_shrink, 0);
}

static void shrink_again_and_again(struct rank *rank) {
    static const int exclusions[] = {2, 2, 0, 2};
    rondo_comm *children[LENGTH(exclusions)] = {0};
    for (size_t i = 0; i < LENGTH(exclusions); i++) {
        if (rank->rank != exclusions[i]) {
            children[i] = shrunk_without(rank->comm, exclusions[i], 0);
        }
    }
    for (size_t i = 0; i < LENGTH(exclusions); i++) {
        if (children[i]) {
            check_member(rank, children[i], place_without(rank, exclusions[i]), 2);
        }
    }
    if (rank->rank == 1) {
        check_member_and_destroy(rank, shrunk_without(children[0], 0, 0), 0, 1);
        rondo_comm *alone;
        CHECK_OK(rondo_comm_shrink(rank->comm, (const int[]){2, 0, 2}, 3, 0, &alone, NULL));
        check_member_and_destroy(rank, alone, 0, 1);
    }
    for (size_t i = 0; i < LENGTH(exclusions); i++) {
        CHECK_OK(rondo_comm_destroy(children[i]));
    }
    check_member(rank, rank->comm, rank->rank, rank->size);
}

static void a_healthy_parent_shrinks_often_and_stays_usable(void) {
    run(3, shrink_again_and_again, 0);
}

static rondo_comm *begin_shrink_without(rondo_comm *parent, int excluded) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.nonblocking = 1;
    rondo_comm *child;
    CHECK_EQUAL(rondo_comm_shrink(parent, &excluded, 1, 0, &child, &config), RONDO_IN_PROGRESS);
    return child;
}

static void shrink_in_the_background(struct rank *rank) {
    rondo_comm *child = NULL;
    if (rank->rank == 0) {
        child = begin_shrink_without(rank->comm, 1);
        CHECK_EQUAL(rondo_comm_error(child), RONDO_IN_PROGRESS);
        CHECK_EQUAL(rondo_comm_error(rank->comm), RONDO_IN_PROGRESS);
    }
    rank_barrier(rank);
    if (rank->rank == 2) {
        child = begin_shrink_without(rank->comm, 1);
    }
    if (child) {
        CHECK_OK(await_comm(rank->comm));
        check_member_and_destroy(rank, child, place_without(rank, 1), 2);
    }
    if (rank->rank == 0) { /* nobody joins this one */
        CHECK_OK(rondo_comm_abort(begin_shrink_without(rank->comm, 2)));
        CHECK_OK(await_comm(rank->comm));
    }
    check_member(rank, rank->comm, rank->rank, rank->size);
}

static void without_blocking(void) {
    run(3, shrink_in_the_background, 0);
}

static void shrink_every_rank(struct rank *rank) {
    rondo_comm *parents[3];
    CHECK_OK(
        rondo_comm_create_all(parents, 3, (const int[]){rank->device, rank->device, rank->device}));
    struct rank members[2] = {*rank, *rank};
    struct trial trials[2];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 2; i++) {
        CHECK_OK(rondo_comm_shrink(parents[i + 1], (const int[]){0}, 1, RONDO_SHRINK_REVOKE,
                                   &members[i].comm, NULL));
    }
    CHECK_OK(rondo_group_end());

    members[1].workspace.used = rank->workspace.bytes / 2;
    members[1].stream = rank->device == RONDO_DEVICE_HOST ? NULL : gpu_stream_new();
    for (int i = 0; i < 2; i++) {
        members[i].rank = i;
        members[i].size = 2;
        trials[i] = trial_prepare(&members[i], (struct trial_shape){.count = COUNT});
    }
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 2; i++) {
        CHECK_OK(trial_issue(&trials[i], members[i].stream));
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < 2; i++) {
        rank_synchronize(&members[i]);
        trial_verify(&trials[i]);
        CHECK_OK(rondo_comm_destroy(members[i].comm));
    }
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_comm_destroy(parents[i]));
    }
}

static void in_a_group_by_one_thread(void) {
    run(1, shrink_every_rank, 0);
}

/* Rank 2 dies after it has shared the parent's error. Rank 1 comes when rank 0 has given up. */
static void lose_a_survivor(struct rank *rank) {
    check_sum_fails(rank, COUNT + (rank->rank == 3), RONDO_ERROR_MISMATCH, "count");
    rank_barrier(rank);
    if (rank->rank >= 2) {
        sleep_milliseconds(rank->rank == 2 ? 100 : 0);
        raise(SIGKILL);
    }
    sleep_milliseconds(rank->rank == 1 ? 400 : 0);
    rondo_comm *child = rank->comm;
    CHECK_FAILS(rondo_comm_shrink(rank->comm, (const int[]){3}, 1, 0, &child, NULL),
                RONDO_ERROR_PEER, "rank 2 (");
    CHECK(child == NULL);
    int lost[MOST_RANKS];
    CHECK_EVENTUALLY(count_lost(rank->comm, lost) == 2);
    CHECK_OK(rondo_comm_shrink(rank->comm, lost, 2, 0, &child, NULL));
    check_member_and_destroy(rank, child, rank->rank, 2);
}

static void a_survivor_that_dies_meanwhile_is_named_and_a_second_try_works(void) {
    run(4, lose_a_survivor, 1 << 2 | 1 << 3);
}

static void pass_bad_arguments(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    rondo_comm *child;
    int other = 1 - rank->rank;
    const int flags = RONDO_SHRINK_REVOKE; /* which a refused call must not act on */
    const rondo_status bad = RONDO_ERROR_ARGUMENT;
    CHECK_FAILS(rondo_comm_shrink(NULL, &other, 1, flags, &child, NULL), bad, "parent is NULL");
    CHECK_FAILS(rondo_comm_shrink(comm, &other, 1, flags, NULL, NULL), bad, "child is NULL");
    CHECK_FAILS(rondo_comm_shrink(comm, NULL, 1, flags, &child, NULL), bad, "no ranks");
    CHECK_FAILS(rondo_comm_shrink(comm, &other, 0, flags, &child, NULL), bad, "no ranks");
    CHECK_FAILS(rondo_comm_shrink(comm, &rank->rank, 1, flags, &child, NULL), bad, "this rank");
    CHECK_FAILS(rondo_comm_shrink(comm, (const int[]){other, 2}, 2, flags, &child, NULL), bad,
                "excluded[1] is 2");
    CHECK_FAILS(rondo_comm_shrink(comm, (const int[]){-1}, 1, flags, &child, NULL), bad, "is -1");
    CHECK_FAILS(rondo_comm_shrink(comm, &other, 1, 3, &child, NULL), bad, "flags is 3");
    CHECK_FAILS(rondo_comm_shrink(comm, &other, 1, flags, &child, &(rondo_comm_config){0}), bad,
                "config->size");
    CHECK_FAILS(rondo_comm_lost_ranks(NULL, &other, &other), bad, "comm is NULL");
    CHECK_FAILS(rondo_comm_lost_ranks(comm, NULL, &other), bad, "ranks is NULL");
    CHECK_FAILS(rondo_comm_lost_ranks(comm, &other, NULL), bad, "count is NULL");
    check_member(rank, comm, rank->rank, 2);
    CHECK_OK(rondo_comm_finalize(comm));
    CHECK_FAILS(rondo_comm_shrink(comm, &other, 1, 0, &child, NULL), RONDO_ERROR_USAGE,
                "finalized");
}

static void bad_arguments_leave_the_parent_alone(void) {
    run(2, pass_bad_arguments, 0);
}

int run_shrink_cases(enum memory memory, int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(after_a_death),
        CASE(after_the_death_of_rank_zero),
        CASE(after_a_death_that_leaves_one_rank),
        CASE(after_a_mismatch),
        CASE(a_healthy_parent_shrinks_often_and_stays_usable),
        CASE(without_blocking),
        CASE(in_a_group_by_one_thread),
        CASE_ON_CLOCK_IF(!memory_is_for_gpu(memory),
                         a_survivor_that_dies_meanwhile_is_named_and_a_second_try_works),
        CASE(bad_arguments_leave_the_parent_alone),
    };
    memory_under_test = memory;
    return RUN_CASES(cases, argc, argv);
}

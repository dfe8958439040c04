/* Making, splitting and ending communicators. */
#include "support/expect.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    HOST = RONDO_DEVICE_HOST
};

static const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

static void check_place(rondo_comm *comm, int rank, int size) {
    int answer;
    CHECK_OK(rondo_comm_rank(comm, &answer));
    CHECK_EQUAL(answer, rank);
    CHECK_OK(rondo_comm_size(comm, &answer));
    CHECK_EQUAL(answer, size);
    check_usable(comm);
}

static void await_ready(rondo_comm *comm) {
    CHECK_EVENTUALLY(rondo_comm_error(comm) != RONDO_IN_PROGRESS);
    CHECK_OK(rondo_comm_error(comm));
}

static void check_in_progress(rondo_comm *comm) {
    CHECK(comm);
    CHECK_EQUAL(rondo_comm_error(comm), RONDO_IN_PROGRESS);
    CHECK_FAILS(rondo_barrier(comm, NULL), RONDO_ERROR_ARGUMENT, "still being made");
    CHECK_FAILS(rondo_comm_finalize(comm), RONDO_ERROR_ARGUMENT, "still being made");
    CHECK_EQUAL(rondo_comm_error(comm), RONDO_IN_PROGRESS);
}

/* Rank 0 always calls first and alone, so it would hang here if it blocked. */
static void make_without_blocking(struct rank *rank) {
    if (rank->rank == 0) {
        CHECK_EQUAL(rondo_comm_create(&rank->comm, &rank->id, 0, rank->size, HOST, &nonblocking),
                    RONDO_IN_PROGRESS);
        check_in_progress(rank->comm);
    }
    rank_barrier(rank);
    if (rank->rank != 0) {
        CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, HOST, NULL));
    }
    await_ready(rank->comm);
    check_place(rank->comm, rank->rank, rank->size);

    rondo_comm *child = NULL;
    if (rank->rank == 0) {
        CHECK_EQUAL(rondo_comm_split(rank->comm, 0, 0, &child, NULL), RONDO_IN_PROGRESS);
        CHECK_EQUAL(rondo_comm_error(rank->comm), RONDO_IN_PROGRESS);
        check_in_progress(child);
    }
    rank_barrier(rank);
    if (rank->rank != 0) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, -rank->rank, &child, NULL));
    }
    await_ready(rank->comm);
    await_ready(child);
    check_place(child, rank->size - 1 - rank->rank, rank->size);
    CHECK_OK(rondo_comm_destroy(child));

    /* With no color there is only the parent to poll. */
    CHECK(rondo_comm_split(rank->comm, RONDO_NO_COLOR, 0, &child, &nonblocking) <=
          RONDO_IN_PROGRESS);
    CHECK(!child);
    await_ready(rank->comm);
    check_usable(rank->comm);
}

static void nonblocking_create_and_split(void) {
    run_job(&(struct job){.size = 3, .without_comm = true, .body = make_without_blocking});
}

static void check_nothing_is_left(int descriptors) {
    CHECK_EVENTUALLY(count_library_threads() == 0);
    CHECK_EVENTUALLY(count_descriptors() == descriptors);
    CHECK_EVENTUALLY(find_mappings("memfd:rondo").count == 0);
}

/* The pauses let the abort land in different stages. */
static void abort_during_create(void) {
    const int descriptors = count_descriptors();
    for (int turn = 0; turn < 30; turn++) {
        rondo_unique_id id;
        rondo_comm *comms[2];
        CHECK_OK(rondo_unique_id_create(&id));
        for (int i = 0; i < 2; i++) {
            CHECK_EQUAL(rondo_comm_create(&comms[i], &id, i, 3, HOST, &nonblocking),
                        RONDO_IN_PROGRESS);
        }
        usleep((useconds_t)(turn * turn * 5));
        CHECK_OK(rondo_comm_abort(comms[turn % 2]));
        CHECK_OK(rondo_comm_abort(comms[1 - turn % 2]));
    }
    check_nothing_is_left(descriptors);
}

static void abort_during_split(void) {
    const int descriptors = count_descriptors();
    for (int turn = 0; turn < 12; turn++) {
        rondo_comm *parents[2];
        rondo_comm *child;
        CHECK_OK(rondo_comm_create_all(parents, 2, (int[]){HOST, HOST}));
        CHECK_EQUAL(rondo_comm_split(parents[0], 0, 0, &child, &nonblocking), RONDO_IN_PROGRESS);
        usleep((useconds_t)(turn * 200));
        if (turn % 2) {
            CHECK_OK(rondo_comm_abort(child));
            CHECK_OK(rondo_comm_abort(parents[0]));
        } else {
            CHECK_OK(rondo_comm_abort(parents[0]));
            CHECK_EVENTUALLY(rondo_comm_error(child) != RONDO_IN_PROGRESS);
            CHECK_FAILS(rondo_comm_error(child), RONDO_ERROR_ABORTED, "aborted");
            CHECK_OK(rondo_comm_destroy(child));
        }
        CHECK_OK(rondo_comm_destroy(parents[1]));
    }
    check_nothing_is_left(descriptors);
}

static void split_by_table(struct rank *rank) {
    static const struct {
        int color, key, rank, size;
    } table[] = {
        {7, 5, 1, 4},       {RONDO_NO_COLOR, 0, 0, 0},
        {7, INT_MAX, 3, 4}, {INT_MAX, 0, 0, 1},
        {7, INT_MIN, 0, 4}, {7, 5, 2, 4},
        {0, 1, 1, 2},       {0, -1, 0, 2},
    };
    rondo_comm *child = rank->comm;
    CHECK_OK(
        rondo_comm_split(rank->comm, table[rank->rank].color, table[rank->rank].key, &child, NULL));
    if (table[rank->rank].color == RONDO_NO_COLOR) {
        CHECK(!child);
    } else {
        check_place(child, table[rank->rank].rank, table[rank->rank].size);
    }
    check_usable(rank->comm);
    CHECK_OK(rondo_comm_destroy(child));
}

static void colors_and_keys(void) {
    run_job(&(struct job){.size = 8, .threads_per_process = 3, .body = split_by_table});
}

/* Each child outlives its parent. */
static void halve_repeatedly(struct rank *rank) {
    for (int size = rank->size / 2; size >= 1; size /= 2) {
        rondo_comm *child;
        CHECK_OK(rondo_comm_split(rank->comm, rank->rank / size, 0, &child, NULL));
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = child;
        check_place(child, rank->rank % size, size);
    }
}

static void nested_splits(void) {
    run_job(&(struct job){.size = 8, .body = halve_repeatedly});
}

static void split_into_a_grid(struct rank *rank) {
    for (int turn = 0; turn < 10; turn++) {
        const rondo_comm_config *config = turn % 2 ? &nonblocking : NULL;
        rondo_comm *row;
        rondo_comm *column;
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_comm_split(rank->comm, rank->rank / 3, 0, &row, config));
        CHECK_OK(rondo_comm_split(rank->comm, rank->rank % 3, 0, &column, config));
        CHECK(rondo_group_end() <= (config ? RONDO_IN_PROGRESS : RONDO_OK));
        await_ready(row);
        await_ready(column);
        check_place(row, rank->rank % 3, 3);
        check_place(column, rank->rank / 3, 2);
        CHECK_OK(rondo_comm_destroy(row));
        CHECK_OK(rondo_comm_destroy(column));
    }
}

static void two_splits_in_one_group(void) {
    run_job(&(struct job){.size = 6, .threads_per_process = 2, .body = split_into_a_grid});
}

static void one_thread_splits_all_ranks(void) {
    rondo_comm *parents[3];
    rondo_comm *children[3];
    CHECK_OK(rondo_comm_create_all(parents, 3, (int[]){HOST, HOST, HOST}));
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_comm_split(parents[i], i < 2 ? 0 : RONDO_NO_COLOR, 0, &children[i], NULL));
    }
    CHECK_OK(rondo_group_end());
    CHECK(!children[2]);
    check_all_usable(children, 2);
    check_all_usable(parents, 3);
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_comm_destroy(parents[i]));
        CHECK_OK(rondo_comm_destroy(children[i]));
    }
}

/* The ranks take turns, so one that waited for a peer would hang. */
static void end_in_turn(struct rank *rank) {
    check_usable(rank->comm);
    for (int turn = 0; turn < rank->size; turn++) {
        if (turn == rank->rank) {
            rondo_comm *child;
            int size;
            CHECK_OK(rondo_comm_finalize(rank->comm));
            CHECK_OK(rondo_comm_error(rank->comm));
            CHECK_OK(rondo_comm_size(rank->comm, &size));
            CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_USAGE, "finalized");
            CHECK_FAILS(rondo_comm_split(rank->comm, 0, 0, &child, NULL), RONDO_ERROR_USAGE,
                        "finalized");
            CHECK_FAILS(rondo_comm_finalize(rank->comm), RONDO_ERROR_ARGUMENT, "finalized");
            CHECK_OK(rondo_comm_destroy(rank->comm));
            rank->comm = NULL;
            sleep_milliseconds(1000); /* for the others' monitors to take it amiss, if they would */
        }
        rank_barrier(rank);
    }
}

static void finalize_and_destroy_wait_for_no_peer(void) {
    run_job(&(struct job){.size = 3, .body = end_in_turn});
}

static void one_rank_needs_no_id(void) {
    rondo_unique_id junk;
    memset(&junk, 0xcd, sizeof junk);
    rondo_comm *comms[3];
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_comm_create(&comms[i], i < 2 ? &junk : NULL, 0, 1, HOST, NULL));
    }
    for (int i = 0; i < 3; i++) {
        check_place(comms[i], 0, 1);
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

/* One communicator is ready and one is still being made. The job checks the exit status. */
static void leave_everything_open(struct rank *rank) {
    static rondo_comm *volatile kept[2];
    rondo_unique_id id;
    rondo_comm *unfinished;
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_EQUAL(rondo_comm_create(&unfinished, &id, 0, 2, HOST, &nonblocking), RONDO_IN_PROGRESS);
    kept[0] = rank->comm;
    kept[1] = unfinished;
    check_usable(kept[0]);
    exit(0);
}

static void exit_with_live_communicators(void) {
    run_job(&(struct job){.size = 3, .body = leave_everything_open});
}

static void run_in_child(struct rank *rank, rondo_status (*end)(rondo_comm *)) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        CHECK_OK(end ? end(rank->comm) : RONDO_OK);
        workspace_free(&rank->workspace);
        /* A sanitizer's checks at exit look for threads that the child does not have. */
        (UNDER_SANITIZER ? _exit : exit)(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK_EQUAL(status, 0);
}

static void fork_between_calls(struct rank *rank) {
    rondo_status (*const ends[])(rondo_comm *) = {NULL, rondo_comm_finalize, rondo_comm_destroy,
                                                  rondo_comm_abort};
    struct trial trial = trial_prepare(
        rank, (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .type = RONDO_INT32, .count = 400000});
    for (size_t i = 0; i < LENGTH(ends); i++) {
        run_in_child(rank, ends[i]);
    }
    sleep_milliseconds(1000);
    CHECK_OK(trial_issue(&trial, NULL));
    trial_verify(&trial);
}

static void a_forked_child_harms_nothing(void) {
    run_job(&(struct job){.size = 2, .memory = MEMORY_SHARED, .body = fork_between_calls});
}

static void use_each_kind_once(struct rank *rank) {
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trial_run(rank, (struct trial_shape){.kind = (enum trial_kind)kind,
                                             .type = RONDO_BFLOAT16,
                                             .count = 301,
                                             .root = 37});
    }
    trial_run(rank, (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .count = 20011});
    halve_repeatedly(rank);
}

static void sixty_four_ranks(void) {
    run_job(&(struct job){.size = 64, .threads_per_process = 4, .body = use_each_kind_once});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(nonblocking_create_and_split),
        CASE(abort_during_create),
        CASE(abort_during_split),
        CASE(colors_and_keys),
        CASE(nested_splits),
        CASE(two_splits_in_one_group),
        CASE(one_thread_splits_all_ranks),
        CASE_ON_CLOCK(finalize_and_destroy_wait_for_no_peer),
        CASE(one_rank_needs_no_id),
        CASE(exit_with_live_communicators),
        CASE_ON_CLOCK(a_forked_child_harms_nothing),
        CASE(sixty_four_ranks),
    };
    return RUN_CASES(cases, argc, argv);
}

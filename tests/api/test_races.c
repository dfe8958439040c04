/* Aborts, deaths, forks and late ranks at awkward moments. */
#include "support/trial.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void *receive_on_both(void *argument) {
    rondo_comm **comms = argument;
    char bytes[2];
    rondo_group_start();
    rondo_recv(comms[0], &bytes[0], 1, RONDO_INT8, 1, NULL);
    rondo_recv(comms[1], &bytes[1], 1, RONDO_INT8, 1, NULL);
    CHECK_EQUAL(rondo_group_end(), RONDO_ERROR_ABORTED);
    return NULL;
}

static void abort_one_then_the_other(struct rank *rank) {
    rondo_comm *comms[2] = {rank->comm};
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &comms[1], NULL));
    if (rank->rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, receive_on_both, comms) == 0);
        sleep_milliseconds(100);
        CHECK_OK(rondo_comm_abort(comms[0]));
        CHECK_OK(rondo_comm_abort(comms[1]));
        pthread_join(thread, NULL);
        rank->comm = comms[1] = NULL;
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_destroy(comms[1]));
}

static void an_abort_waits_for_no_other_communicator(void) {
    run_job(&(struct job){.size = 2, .body = abort_one_then_the_other});
}

static void *call_until_aborted(void *comm) {
    int32_t value = 1;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        status = rondo_all_reduce(comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL);
    }
    CHECK_EQUAL(status, RONDO_ERROR_ABORTED);
    CHECK_EQUAL(rondo_comm_error(comm), RONDO_ERROR_ABORTED);
    return NULL;
}

/* One rank never waits, so the abort lands anywhere in a call, or between two. */
static void an_abort_races_with_calls(void) {
    for (int round = 0; round < 200; round++) {
        rondo_comm *comm;
        CHECK_OK(rondo_comm_create(&comm, NULL, 0, 1, RONDO_DEVICE_HOST, NULL));
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, call_until_aborted, comm) == 0);
        sleep_milliseconds(round % 2);
        CHECK_OK(rondo_comm_abort(comm));
        pthread_join(thread, NULL);
    }
}

struct double_abort {
    rondo_comm *comm;
    rondo_request *request; /* NULL while the communicator is being made */
    pthread_barrier_t start;
};

static void *abort_with_another(void *argument) {
    struct double_abort *race = argument;
    pthread_barrier_wait(&race->start);
    CHECK_OK(rondo_comm_abort(race->comm));
    CHECK_EQUAL(rondo_comm_error(race->comm), RONDO_ERROR_ABORTED);
    return NULL;
}

static void abort_twice_at_once(struct double_abort *race) {
    pthread_t thread;
    CHECK(pthread_barrier_init(&race->start, NULL, 2) == 0);
    CHECK(pthread_create(&thread, NULL, abort_with_another, race) == 0);
    abort_with_another(race);
    /* Whether or not this thread's abort was the one that closed it. */
    if (race->request) {
        CHECK_EQUAL(rondo_request_wait(race->request, 0, 0), RONDO_ERROR_ABORTED);
        rondo_request_free(race->request);
    }
    pthread_join(thread, NULL);
    pthread_barrier_destroy(&race->start);
}

static void two_aborts_at_once(void) {
    const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};
    for (int round = 0; round < 30; round++) {
        rondo_comm *comms[2];
        CHECK_OK(rondo_comm_create_all(comms, 2, (int[]){RONDO_DEVICE_HOST, RONDO_DEVICE_HOST}));
        struct double_abort race = {.comm = comms[0]};
        char byte;
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_recv(race.comm, &byte, 1, RONDO_INT8, 1, NULL));
        CHECK_OK(rondo_group_end_async(&race.request));
        abort_twice_at_once(&race);
        CHECK_OK(rondo_comm_destroy(comms[1]));

        rondo_unique_id id;
        race = (struct double_abort){0};
        CHECK_OK(rondo_unique_id_create(&id));
        CHECK_EQUAL(rondo_comm_create(&race.comm, &id, 0, 2, RONDO_DEVICE_HOST, &nonblocking),
                    RONDO_IN_PROGRESS);
        abort_twice_at_once(&race);
    }
}

/* The C library would notice a cycle of only two threads that join each other. */
enum {
    CYCLE_LENGTH = 3
};

static pthread_barrier_t all_in_callbacks;
static pthread_barrier_t all_aborted;

static void abort_with_the_other_callbacks(rondo_status status, void *comm) {
    CHECK_OK(status);
    pthread_barrier_wait(&all_in_callbacks);
    CHECK_OK(rondo_comm_abort(comm));
    pthread_barrier_wait(&all_aborted);
}

static void callbacks_abort_each_others_communicators(void) {
    rondo_comm *comms[CYCLE_LENGTH][2];
    char bytes[CYCLE_LENGTH];
    CHECK(pthread_barrier_init(&all_in_callbacks, NULL, CYCLE_LENGTH) == 0);
    CHECK(pthread_barrier_init(&all_aborted, NULL, CYCLE_LENGTH + 1) == 0);
    for (int i = 0; i < CYCLE_LENGTH; i++) {
        CHECK_OK(rondo_comm_create_all(comms[i], 2, (int[]){RONDO_DEVICE_HOST, RONDO_DEVICE_HOST}));
    }
    for (int i = 0; i < CYCLE_LENGTH; i++) {
        rondo_request *request;
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_recv(comms[i][0], &bytes[i], 1, RONDO_INT8, 1, NULL));
        CHECK_OK(rondo_group_end_async(&request));
        CHECK_OK(rondo_request_set_callback(request, abort_with_the_other_callbacks,
                                            comms[(i + 1) % CYCLE_LENGTH][0]));
        rondo_request_free(request);
        CHECK_OK(rondo_send(comms[i][1], "x", 1, RONDO_INT8, 0, NULL));
    }
    pthread_barrier_wait(&all_aborted);
    for (int i = 0; i < CYCLE_LENGTH; i++) {
        CHECK_EQUAL(rondo_comm_error(comms[i][0]), RONDO_ERROR_ABORTED);
        CHECK_OK(rondo_comm_destroy(comms[i][1]));
    }
}

static void *die_soon(void *unused) {
    sleep_milliseconds(100);
    kill(getpid(), SIGKILL);
    return unused;
}

/* Rank 1 never calls. It leaves once rank 0 has failed. */
static void lose_a_rank_behind_a_late_one(struct rank *rank) {
    char *data = rank->workspace.base;
    pthread_t killer;
    CHECK(rank->rank != 2 || pthread_create(&killer, NULL, die_soon, NULL) == 0);
    if (rank->rank == 1) {
        int lost[3];
        for (int count = 0; count < 2; sleep_milliseconds(5)) {
            CHECK_OK(rondo_comm_lost_ranks(rank->comm, lost, &count));
        }
        return;
    }
    CHECK_EQUAL(rondo_all_reduce(rank->comm, data, data, 4 << 20, RONDO_INT8, RONDO_SUM, NULL),
                RONDO_ERROR_PEER);
    CHECK_CONTAINS(rondo_last_error(), "rank 2 (");
}

static void a_late_rank_hides_no_death(void) {
    run_job(&(struct job){.size = 3, .body = lose_a_rank_behind_a_late_one, .dying_ranks = 1 << 2});
}

static void reduce_to_the_wrong_root_and_leave(struct rank *rank) {
    int32_t value = 1;
    const int root = rank->rank == 1 ? 2 : 0;
    const rondo_status status =
        rondo_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, root, NULL);
    if (rank->rank == 0) {
        CHECK_EQUAL(status, RONDO_ERROR_MISMATCH);
        CHECK_CONTAINS(rondo_last_error(), "root of call 1");
    }
}

static void leaving_hides_no_mismatch(void) {
    for (int round = 0; round < 5; round++) {
        run_job(&(struct job){.size = 3, .body = reduce_to_the_wrong_root_and_leave});
    }
}

static void shrink_early_and_again(struct rank *rank) {
    const int excluded = 2;
    struct rank child = *rank;
    child.size = 2;
    if (rank->rank == 0) {
        setenv("RONDO_INIT_TIMEOUT", "0.05", 1);
        CHECK_EQUAL(rondo_comm_shrink(rank->comm, &excluded, 1, 0, &child.comm, NULL),
                    RONDO_ERROR_TIMEOUT);
        unsetenv("RONDO_INIT_TIMEOUT");
    }
    rank_barrier(rank);
    if (rank->rank != excluded) {
        CHECK_OK(rondo_comm_shrink(rank->comm, &excluded, 1, 0, &child.comm, NULL));
        trial_run(&child, (struct trial_shape){.type = RONDO_FLOAT32, .count = 10});
        CHECK_OK(rondo_comm_destroy(child.comm));
    }
}

static void a_failed_shrink_can_be_tried_again(void) {
    run_job(&(struct job){.size = 3, .body = shrink_early_and_again});
}

static void *split_in_vain(void *comm) {
    rondo_comm *child;
    CHECK_EQUAL(rondo_comm_split(comm, 0, 0, &child, NULL), RONDO_ERROR_USAGE);
    return NULL;
}

/* Rank 1 must not take what rank 0 left in the all-gather for a live split. */
static void revoke_during_a_split(struct rank *rank) {
    rondo_comm *child;
    if (rank->rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, split_in_vain, rank->comm) == 0);
        while (pthread_tryjoin_np(thread, NULL) != 0) {
            sleep_milliseconds(50);
            CHECK_OK(rondo_comm_revoke(rank->comm));
        }
        CHECK_EQUAL(rondo_comm_split(rank->comm, 0, 0, &child, NULL), RONDO_ERROR_USAGE);
        CHECK_CONTAINS(rondo_last_error(), "can only be shrunk");
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        CHECK_EQUAL(rondo_comm_split(rank->comm, 0, 0, &child, NULL), RONDO_ERROR_PEER);
        CHECK_CONTAINS(rondo_last_error(), "rank 0 (");
    }
    rank_barrier(rank);
}

static void a_revoke_ends_a_split(void) {
    run_job(&(struct job){.size = 2, .body = revoke_during_a_split});
}

enum {
    SHARED_COUNT = 1 << 18
};

static void sum_in_inherited_memory(struct rank *rank) {
    int32_t *data = (int32_t *)rank->argument;
    for (int i = 0; i < SHARED_COUNT; i++) {
        data[i] = rank->rank + 1;
    }
    rank_barrier(rank);
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, SHARED_COUNT, RONDO_INT32, RONDO_SUM, NULL));
    for (int i = 0; i < SHARED_COUNT; i++) {
        CHECK_EQUAL(data[i], 3);
    }
    CHECK_OK(rondo_mem_free(data));
}

static void forked_ranks_do_not_share_an_allocation(void) {
    int32_t *data;
    CHECK_OK(rondo_mem_alloc((void **)&data, SHARED_COUNT * sizeof *data, RONDO_DEVICE_HOST));
    data[0] = 7;
    run_job(&(struct job){.size = 2, .body = sum_in_inherited_memory, .argument = data});
    CHECK_EQUAL(data[0], 7);
    CHECK_OK(rondo_mem_free(data));
}

static void a_forked_child_keeps_what_was_there(void) {
    int32_t *data;
    CHECK_OK(rondo_mem_alloc((void **)&data, SHARED_COUNT * sizeof *data + 1, RONDO_DEVICE_HOST));
    data[0] = 7;
    data[SHARED_COUNT - 1] = 8;
    int go[2];
    CHECK(pipe(go) == 0);
    const pid_t child = fork();
    if (child == 0) {
        char byte;
        const bool has_waited = read(go[0], &byte, 1) == 1;
        _exit(!has_waited || data[0] != 7 || data[SHARED_COUNT / 2] != 0 ||
              data[SHARED_COUNT - 1] != 8);
    }
    data[0] = data[SHARED_COUNT / 2] = 9;
    CHECK_OK(rondo_mem_free(data));
    CHECK(write(go[1], "", 1) == 1);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void call_from_a_child(struct rank *rank) {
    const pid_t child = fork();
    if (child == 0) {
        _exit(rondo_barrier(rank->comm, NULL) == RONDO_ERROR_USAGE ? 0 : 1);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 10});
}

static void a_forked_child_is_refused(void) {
    run_job(&(struct job){.size = 2, .body = call_from_a_child});
}

/*
 * In a tree of 7, rank 0 serves rank 4 in a broadcast of its own, but not in one from rank 3. So it
 * can run ahead, and come round to a multicast slot that rank 4 has yet to read.
 */
static void outrun_a_late_reader(struct rank *rank) {
    if (rank->rank == 4) {
        sleep_milliseconds(300);
    }
    for (int call = 0; call < 24; call++) {
        const int root = call == 0 ? 0 : 3;
        int32_t data[2048];
        for (size_t i = 0; i < LENGTH(data); i++) {
            data[i] = rank->rank == root ? call : -1;
        }
        CHECK_OK(rondo_broadcast(rank->comm, data, data, LENGTH(data), RONDO_INT32, root, NULL));
        for (size_t i = 0; i < LENGTH(data); i++) {
            CHECK_EQUAL(data[i], call);
        }
    }
}

static void a_late_reader_keeps_its_slot(void) {
    setenv("RONDO_ALGO", "tree", 1);
    run_job(&(struct job){.size = 7, .body = outrun_a_late_reader});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(an_abort_waits_for_no_other_communicator),
        CASE(an_abort_races_with_calls),
        CASE(two_aborts_at_once),
        CASE(callbacks_abort_each_others_communicators),
        CASE_ON_CLOCK(a_late_rank_hides_no_death),
        CASE(leaving_hides_no_mismatch),
        CASE_ON_CLOCK(a_late_reader_keeps_its_slot),
        CASE_ON_CLOCK(a_failed_shrink_can_be_tried_again),
        CASE_ON_CLOCK(a_revoke_ends_a_split),
        CASE(forked_ranks_do_not_share_an_allocation),
        CASE(a_forked_child_keeps_what_was_there),
        CASE(a_forked_child_is_refused),
    };
    return RUN_CASES(cases, argc, argv);
}

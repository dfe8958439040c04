/* The rules of groups, on the host. */
#include "support/expect.h"
#include "support/process.h"
#include "support/trial.h"

#include <stdlib.h>
#include <string.h>

enum {
    HOST = RONDO_DEVICE_HOST,
    MOST_DRIVEN = 5,
    LARGE_COUNT = 300007 /* of four bytes, which is more than a link holds */
};

static rondo_status sum_in_place(rondo_comm *comm, int *value) {
    return rondo_all_reduce(comm, value, value, 1, RONDO_INT32, RONDO_SUM, NULL);
}

static void check_no_group_is_open(void) {
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "no open group");
}

static void empty_and_unopened(void) {
    double microseconds;
    check_no_group_is_open();
    CHECK_FAILS(rondo_group_simulate_end(&microseconds), RONDO_ERROR_USAGE, "no open group");
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_group_end());
    check_no_group_is_open();
}

static void nest(struct rank *rank) {
    int values[100];
    for (size_t i = 0; i < LENGTH(values); i++) {
        values[i] = (int)i + 1;
        CHECK_OK(rondo_group_start());
        CHECK_OK(sum_in_place(rank->comm, &values[i]));
    }
    for (size_t i = 1; i < LENGTH(values); i++) {
        CHECK_OK(rondo_group_end());
    }
    CHECK_EQUAL(values[0], 1);
    CHECK_OK(rondo_group_end());
    for (size_t i = 0; i < LENGTH(values); i++) {
        CHECK_EQUAL(values[i], ((int)i + 1) * rank->size);
    }
}

static void only_the_outermost_end_acts(void) {
    run_job(&(struct job){.size = 2, .body = nest});
}

static void fail_beside_a_group(struct rank *rank) {
    int value = 1;
    CHECK_OK(rank->rank == 0 ? rondo_group_start() : RONDO_OK);
    rank_barrier(rank);
    if (rank->rank == 1) {
        check_no_group_is_open();
    }
    rank_barrier(rank);
    CHECK_OK(sum_in_place(rank->comm, &value));
    CHECK_EQUAL(value, rank->rank == 0 ? 1 : 2);
    CHECK_OK(rank->rank == 0 ? rondo_group_end() : RONDO_OK);
    CHECK_EQUAL(value, 2);
}

static void each_thread_has_its_own(void) {
    run_job(&(struct job){.size = 2, .threads_per_process = 2, .body = fail_beside_a_group});
}

/* These would take call numbers that the peer never matches. */
static void queue_unmatched_calls(rondo_comm *comm, int *value) {
    CHECK_OK(sum_in_place(comm, value));
    CHECK_OK(rondo_send(comm, value, 1, RONDO_INT32, 1, NULL));
    CHECK_OK(rondo_recv(comm, value, 1, RONDO_INT32, 1, NULL));
}

static void check_still_in_step(struct rank *rank) {
    check_no_group_is_open();
    check_usable(rank->comm);
    trial_run(rank, (struct trial_shape){.kind = TRIAL_SHIFT, .count = 9, .root = 1});
}

static void discard(struct rank *rank) {
    int value = 7;
    if (rank->rank == 0) {
        CHECK_OK(rondo_group_start());
        queue_unmatched_calls(rank->comm, &value);
        CHECK_OK(rondo_group_start());
        CHECK_FAILS(rondo_send(rank->comm, &value, 1, RONDO_INT32, 5, NULL), RONDO_ERROR_ARGUMENT,
                    "peer is 5");
        CHECK_OK(rondo_group_end());
        CHECK_FAILS(rondo_barrier(NULL, NULL), RONDO_ERROR_ARGUMENT, "comm is NULL");
        queue_unmatched_calls(rank->comm, &value);
        CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "peer is 5");

        CHECK_OK(rondo_group_start());
        queue_unmatched_calls(rank->comm, &value);
        CHECK_EQUAL(rondo_report_error(RONDO_ERROR_USAGE, "from above"), RONDO_ERROR_USAGE);
        CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "from above");

        CHECK_OK(rondo_group_start());
        queue_unmatched_calls(rank->comm, &value);
        CHECK_OK(rondo_send(rank->comm, &value, 1, RONDO_INT32, 0, NULL));
        CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "same group");
    }
    check_still_in_step(rank);
    CHECK_EQUAL(value, 7);
}

static void a_failing_call_discards_the_group(void) {
    run_job(&(struct job){.size = 2, .body = discard});
}

static double estimate(const struct rank *rank, size_t count, int calls) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < calls; i++) {
        CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT8, RONDO_SUM, NULL));
    }
    double microseconds = -1;
    CHECK_OK(rondo_group_simulate_end(&microseconds));
    return microseconds;
}

static void simulate(struct rank *rank) {
    int value = 7;
    if (rank->rank == 0) {
        CHECK(estimate(rank, 1, 0) == 0);
        CHECK(estimate(rank, 1, 1) > 0);
        CHECK(estimate(rank, 1 << 20, 1) > estimate(rank, 1, 1));
        CHECK(estimate(rank, 1 << 20, 2) > estimate(rank, 1 << 20, 1));

        CHECK_OK(rondo_group_start());
        queue_unmatched_calls(rank->comm, &value);
        CHECK_OK(rondo_group_simulate_end(NULL));

        CHECK_OK(rondo_group_start());
        CHECK_EQUAL(rondo_barrier(NULL, NULL), RONDO_ERROR_ARGUMENT);
        CHECK_FAILS(rondo_group_simulate_end(NULL), RONDO_ERROR_ARGUMENT, "comm is NULL");
    }
    check_still_in_step(rank);
    CHECK_EQUAL(value, 7);

    /* An inner one discards nothing. */
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_group_start());
    CHECK_OK(sum_in_place(rank->comm, &value));
    CHECK_OK(rondo_group_simulate_end(NULL));
    CHECK_OK(rondo_group_end());
    CHECK_EQUAL(value, 14);
}

static void a_simulated_end_runs_nothing(void) {
    run_job(&(struct job){.size = 2, .body = simulate});
}

/* All of one rank's calls are queued before any of the next one's. */
static void drive_every_kind(rondo_comm **comms, int size, enum memory memory, size_t count) {
    struct rank ranks[MOST_DRIVEN];
    struct trial trials[MOST_DRIVEN][TRIAL_KIND_COUNT];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < size; i++) {
        ranks[i] = (struct rank){.rank = i, .size = size, .comm = comms[i]};
        ranks[i].workspace = workspace_new(memory, 64 << 20);
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            const struct trial_shape shape = {.kind = (enum trial_kind)kind,
                                              .type = kind % 2 ? RONDO_FLOAT32 : RONDO_INT32,
                                              .count = count,
                                              .root = size - 1,
                                              .in_place = i % 2};
            trials[i][kind] = trial_prepare(&ranks[i], shape);
            CHECK_OK(trial_issue(&trials[i][kind], NULL));
        }
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < size; i++) {
        for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
            trial_verify(&trials[i][kind]);
        }
        workspace_free(&ranks[i].workspace);
    }
}

static void destroy_each(rondo_comm **comms, int size) {
    for (int i = 0; i < size; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void create_all(rondo_comm **comms, int size) {
    setenv("RONDO_DEVICE", "host", 1);
    CHECK_OK(rondo_comm_create_all(comms, size, NULL));
    for (int i = 0; i < size; i++) {
        int answer;
        CHECK_OK(rondo_comm_rank(comms[i], &answer));
        CHECK_EQUAL(answer, i);
        CHECK_OK(rondo_comm_device(comms[i], &answer));
        CHECK_EQUAL(answer, HOST);
    }
}

static void one_thread_drives_several_ranks(void) {
    rondo_comm *comms[MOST_DRIVEN];
    for (int size = 1; size <= MOST_DRIVEN; size++) {
        create_all(comms, size);
        drive_every_kind(comms, size, MEMORY_MALLOC, 3);
        if (size == 2 || size == 3) {
            drive_every_kind(comms, size, size == 2 ? MEMORY_MALLOC : MEMORY_SHARED, LARGE_COUNT);
        }
        destroy_each(comms, size);
    }
}

static void one_thread_drives_every_algorithm(void) {
    static const char *const algorithms[] = {"one_shot", "direct", "halving", "tree", "ring,chain"};
    rondo_comm *comms[3];
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        create_all(comms, LENGTH(comms));
        drive_every_kind(comms, LENGTH(comms), MEMORY_MALLOC, LARGE_COUNT / 3);
        destroy_each(comms, LENGTH(comms));
    }
}

/* Process 0 has ranks 2 and 0, and process 1 has ranks 3 and 1. */
static void drive_two(struct rank *process) {
    rondo_comm *comms[2];
    int values[2];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 2; i++) {
        values[i] = process->rank + 2 * (1 - i);
        CHECK_OK(rondo_comm_create(&comms[i], &process->id, values[i], 4, HOST, NULL));
        CHECK(comms[i]);
    }
    CHECK_OK(rondo_group_end());
    CHECK_OK(rondo_group_start());
    CHECK_OK(sum_in_place(comms[0], &values[0]));
    CHECK_OK(sum_in_place(comms[1], &values[1]));
    CHECK_OK(rondo_group_end());
    CHECK(values[0] == 6 && values[1] == 6);
    destroy_each(comms, 2);
}

static void two_processes_drive_two_ranks_each(void) {
    run_job(&(struct job){.size = 2, .without_comm = true, .body = drive_two});
}

static void creation_does_not_mix(void) {
    rondo_comm *ready;
    rondo_comm *made[2];
    rondo_unique_id id;
    create_all(&ready, 1);
    CHECK_OK(rondo_unique_id_create(&id));

    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_comm_create(&made[0], &id, 0, 2, HOST, NULL));
    CHECK_EQUAL(rondo_barrier(ready, NULL), RONDO_ERROR_USAGE);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "one group cannot");
    CHECK(!made[0]);

    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_barrier(ready, NULL));
    CHECK_EQUAL(rondo_comm_create(&made[0], &id, 0, 2, HOST, NULL), RONDO_ERROR_USAGE);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "one group cannot");
    CHECK(!made[0]);

    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.nonblocking = 1;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_comm_create(&made[0], &id, 0, 2, HOST, NULL));
    CHECK_EQUAL(rondo_comm_create(&made[1], &id, 1, 2, HOST, &config), RONDO_ERROR_ARGUMENT);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "non-blocking");
    CHECK(!made[0] && !made[1]);

    check_usable(ready);
    destroy_each(&ready, 1);
}

/* The ranks queue the two communicators' work in opposite orders. */
static void use_two_communicators(struct rank *rank) {
    struct rank reversed = *rank;
    reversed.rank = rank->size - 1 - rank->rank;
    reversed.workspace = workspace_new(MEMORY_MALLOC, 8 << 20);
    CHECK_OK(rondo_comm_split(rank->comm, 0, reversed.rank, &reversed.comm, NULL));
    struct trial trials[4];
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 4; i++) {
        const int which = (i + rank->rank) % 4;
        const struct trial_shape shape = {.kind = which / 2 ? TRIAL_SHIFT : TRIAL_ALL_REDUCE,
                                          .type = RONDO_INT32,
                                          .count = LARGE_COUNT,
                                          .root = 1,
                                          .seed = (uint64_t)which};
        trials[i] = trial_prepare(which % 2 ? &reversed : rank, shape);
        CHECK_OK(trial_issue(&trials[i], NULL));
    }
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < 4; i++) {
        trial_verify(&trials[i]);
    }
    workspace_free(&reversed.workspace);
    CHECK_OK(rondo_comm_destroy(reversed.comm));
}

static void several_communicators(void) {
    run_job(&(struct job){.size = 3, .body = use_two_communicators});
}

/* Rank 1 takes its message only after rank 2 has had the one that was queued behind it. */
static void send_past_a_late_peer(struct rank *rank) {
    char *data = rank->workspace.base;
    const size_t bytes = 4 << 20;
    memset(data, rank->rank == 0, bytes);
    if (rank->rank == 0) {
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_send(rank->comm, data, bytes, RONDO_INT8, 1, NULL));
        CHECK_OK(rondo_send(rank->comm, data, bytes, RONDO_INT8, 2, NULL));
        CHECK_OK(rondo_group_end());
        return;
    }
    CHECK_OK(rank->rank == 1 ? rondo_recv(rank->comm, NULL, 0, RONDO_INT8, 2, NULL) : RONDO_OK);
    CHECK_OK(rondo_recv(rank->comm, data, bytes, RONDO_INT8, 0, NULL));
    CHECK_OK(rank->rank == 2 ? rondo_send(rank->comm, NULL, 0, RONDO_INT8, 1, NULL) : RONDO_OK);
    CHECK(!memchr(data, 0, bytes));
}

static void peers_do_not_block_each_other(void) {
    run_job(&(struct job){.size = 3, .body = send_past_a_late_peer});
}

static rondo_status send_to_self(const struct rank *rank, const int *input, size_t sent,
                                 int *output, size_t received, rondo_type received_type) {
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_send(rank->comm, input, sent, RONDO_INT32, rank->rank, NULL));
    CHECK_OK(rondo_recv(rank->comm, output, received, received_type, rank->rank, NULL));
    return rondo_group_end();
}

static void talk_to_self(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    static const int input[2] = {5, 6}; /* read-only memory */
    int output[2] = {0};
    CHECK_FAILS(rondo_send(comm, input, 1, RONDO_INT32, rank->rank, NULL), RONDO_ERROR_USAGE,
                "same group");
    CHECK_FAILS(rondo_recv(comm, output, 1, RONDO_INT32, rank->rank, NULL), RONDO_ERROR_USAGE,
                "same group");
    CHECK_FAILS(send_to_self(rank, input, 2, output, 1, RONDO_INT32), RONDO_ERROR_USAGE, "2 int32");
    CHECK_FAILS(send_to_self(rank, input, 1, output, 1, RONDO_FLOAT32), RONDO_ERROR_USAGE,
                "float32");
    CHECK_OK(send_to_self(rank, input, 2, (int *)input, 2, RONDO_INT32));
    CHECK_OK(send_to_self(rank, NULL, 0, NULL, 0, RONDO_INT32));
    CHECK(output[0] == 0 && output[1] == 0);

    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_recv(comm, &output[1], 1, RONDO_INT32, rank->rank, NULL));
    CHECK_OK(rondo_send(comm, &input[0], 1, RONDO_INT32, rank->rank, NULL));
    CHECK_OK(rondo_send(comm, &input[1], 1, RONDO_INT32, rank->rank, NULL));
    CHECK_OK(rondo_recv(comm, &output[0], 1, RONDO_INT32, rank->rank, NULL));
    CHECK_OK(rondo_group_end());
    CHECK(output[0] == 6 && output[1] == 5);
    check_usable(comm);
}

static void sends_to_self(void) {
    run_job(&(struct job){.size = 1, .body = talk_to_self});
    run_job(&(struct job){.size = 2, .body = talk_to_self});
}

/* Queues a sum on each of three ranks, and after each the given end. */
static rondo_status sum_and_end(rondo_comm **comms, rondo_status (*end)(rondo_comm *), int *sums) {
    create_all(comms, 3);
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 3; i++) {
        sums[i] = 1;
        CHECK_OK(sum_in_place(comms[i], &sums[i]));
        CHECK_OK(end(comms[i]));
    }
    return rondo_group_end();
}

static void grouped_endings(void) {
    rondo_comm *comms[3];
    int sums[3];
    CHECK_OK(sum_and_end(comms, rondo_comm_finalize, sums));
    CHECK(sums[0] == 3 && sums[1] == 3 && sums[2] == 3);
    CHECK_FAILS(rondo_barrier(comms[0], NULL), RONDO_ERROR_USAGE, "finalized");
    destroy_each(comms, 3);

    CHECK_OK(sum_and_end(comms, rondo_comm_destroy, sums));
    CHECK(sums[0] == 3 && sums[1] == 3 && sums[2] == 3);

    /* An abort acts at once. */
    CHECK_FAILS(sum_and_end(comms, rondo_comm_abort, sums), RONDO_ERROR_ABORTED, "aborted");
    CHECK(sums[0] == 1 && sums[1] == 1 && sums[2] == 1);

    /* A group that fails still frees what it was told to. */
    create_all(comms, 3);
    CHECK_OK(rondo_group_start());
    CHECK_EQUAL(rondo_barrier(NULL, NULL), RONDO_ERROR_ARGUMENT);
    destroy_each(comms, 3);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_ARGUMENT, "comm is NULL");
    CHECK_EVENTUALLY(count_library_threads() == 0);
}

static rondo_op premul_sum(rondo_comm *comm, const int *scalar, int on_device) {
    rondo_op op;
    CHECK_OK(rondo_op_create_premul_sum(comm, &op, scalar, RONDO_INT32, on_device));
    CHECK(op > RONDO_AVG);
    return op;
}

static void use_short_lived_operators(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    int values[40];
    int late_scalar = 0;
    int late_value = 1;
    const rondo_op read_late = premul_sum(comm, &late_scalar, 1);
    if (rank->rank == 0) {
        premul_sum(comm, &late_scalar, 0); /* so that handles differ; destroy frees it */
    }
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < (int)LENGTH(values); i++) {
        int scalar = i * (rank->rank + 1);
        const rondo_op op = premul_sum(comm, &scalar, 0);
        memset(&scalar, 0, sizeof scalar);
        values[i] = 10;
        CHECK_OK(rondo_all_reduce(comm, &values[i], &values[i], 1, RONDO_INT32, op, NULL));
        CHECK_OK(i % 2 ? rondo_op_destroy(comm, op) : RONDO_OK);
    }
    CHECK_OK(rondo_all_reduce(comm, &late_value, &late_value, 1, RONDO_INT32, read_late, NULL));
    CHECK_OK(rondo_op_destroy(comm, read_late));
    late_scalar = 21;
    CHECK_OK(rondo_group_end());
    for (int i = 0; i < (int)LENGTH(values); i++) {
        CHECK_EQUAL(values[i], 30 * i);
    }
    CHECK_EQUAL(late_value, 42);
}

static void operators_may_end_before_the_group(void) {
    run_job(&(struct job){.size = 2, .body = use_short_lived_operators});
}

static void an_operator_serves_one_communicator_and_type(void) {
    rondo_comm *own;
    rondo_comm *other;
    create_all(&own, 1);
    create_all(&other, 1);
    int value = 3;
    const rondo_op op = premul_sum(own, &value, 0);
    premul_sum(other, &value, 0);
    CHECK_FAILS(rondo_all_reduce(other, &value, &value, 1, RONDO_INT32, op, NULL),
                RONDO_ERROR_ARGUMENT, "this communicator");
    CHECK_FAILS(rondo_op_destroy(other, op), RONDO_ERROR_ARGUMENT, "this communicator");
    CHECK_FAILS(rondo_all_reduce(own, &value, &value, 1, RONDO_UINT32, op, NULL),
                RONDO_ERROR_ARGUMENT, "uint32");
    CHECK_OK(rondo_all_reduce(own, &value, &value, 1, RONDO_INT32, op, NULL));
    CHECK_EQUAL(value, 9);
    CHECK_OK(rondo_op_destroy(own, op));
    CHECK_FAILS(rondo_op_destroy(own, op), RONDO_ERROR_ARGUMENT, "op is");
    CHECK_FAILS(rondo_all_reduce(own, &value, &value, 1, RONDO_INT32, op, NULL),
                RONDO_ERROR_ARGUMENT, "op is");

    /* A training loop makes one for each step. */
    for (int step = 0; step < 100000; step++) {
        CHECK_OK(rondo_op_destroy(own, premul_sum(own, &value, 0)));
    }
    destroy_each(&own, 1);
    destroy_each(&other, 1);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(empty_and_unopened),
        CASE(only_the_outermost_end_acts),
        CASE(each_thread_has_its_own),
        CASE(a_failing_call_discards_the_group),
        CASE(a_simulated_end_runs_nothing),
        CASE(one_thread_drives_several_ranks),
        CASE(one_thread_drives_every_algorithm),
        CASE(two_processes_drive_two_ranks_each),
        CASE(creation_does_not_mix),
        CASE(several_communicators),
        CASE(peers_do_not_block_each_other),
        CASE(sends_to_self),
        CASE(grouped_endings),
        CASE(operators_may_end_before_the_group),
        CASE(an_operator_serves_one_communicator_and_type),
    };
    return RUN_CASES(cases, argc, argv);
}

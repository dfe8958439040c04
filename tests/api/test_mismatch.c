/* Ranks that disagree get an error that names the culprit and what differs. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    CULPRIT = 1,
    LARGE = 400000
};

struct disagreement {
    struct trial_shape usual;
    struct trial_shape odd; /* the culprit's */
    const char *field;
    const char *usual_text;
    const char *odd_text;
};

/* The output is undefined after an error, but nothing else may change. */
static void check_only_the_output_changed(struct trial *trial) {
    if (trial->output) {
        const size_t at = (size_t)(trial->output - trial->memory);
        memcpy(trial->before + at, trial->output,
               trial->shape.count * reference_type_bytes(trial->shape.type));
    }
    CHECK(memcmp(trial->memory, trial->before, trial->memory_bytes) == 0);
    free(trial->before);
}

/* A rank that only gives may be done before the disagreement is known. */
static bool needs_a_peer(const struct trial *trial) {
    return trial->output && (trial->shape.kind != TRIAL_BROADCAST || !trial->input);
}

static void disagree(struct rank *rank) {
    const struct disagreement *disagreement = rank->argument;
    const int culprit_pid = share_pid(rank, CULPRIT);
    struct trial trial =
        trial_prepare(rank, rank->rank == CULPRIT ? disagreement->odd : disagreement->usual);
    rank_barrier(rank);

    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_status status = trial_issue(&trial, NULL);
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    const rondo_status later_status = rondo_barrier(rank->comm, NULL);
    sleep_milliseconds(100); /* for the monitor to repeat it, if it would */
    const char *printed = capture_end(capture);

    const bool heard_only_agreement = trial.shape.kind == TRIAL_BROADCAST && rank->rank != CULPRIT;
    if (status != RONDO_OK || (needs_a_peer(&trial) && !heard_only_agreement)) {
        CHECK_EQUAL(status, RONDO_ERROR_MISMATCH);
    }
    CHECK_EQUAL(later_status, RONDO_ERROR_MISMATCH);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, disagreement->field);
    const char *text = rondo_last_error();
    CHECK_CONTAINS(text, name_of_rank(CULPRIT, culprit_pid));
    CHECK_CONTAINS(text, "call 2");
    CHECK_CONTAINS(text, disagreement->usual_text);
    CHECK_CONTAINS(text, disagreement->odd_text);
    CHECK_THAT(occurrences(text, "pid ") == (rank->size == 2 ? 2 : 1), "who is named: %s", text);
    CHECK_CONTAINS(printed, text);
    CHECK_THAT(occurrences(printed, "\n") == 1, "stderr got: %s", printed);
    rank_barrier(rank);
    check_only_the_output_changed(&trial);
}

static void run(struct disagreement disagreement) {
    struct job job = {.size = 2, .body = disagree, .argument = &disagreement};
    run_job(&job);
    setenv("RONDO_LOG", "error", 1);
    job.size = 5;
    job.memory = MEMORY_SHARED;
    run_job(&job);
    unsetenv("RONDO_LOG");
}

static struct trial_shape sum_of(size_t count) {
    return (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .type = RONDO_INT32, .count = count};
}

static struct trial_shape rooted(enum trial_kind kind, int root) {
    return (struct trial_shape){.kind = kind, .type = RONDO_INT32, .count = 100, .root = root};
}

static void count_by_one(void) {
    run((struct disagreement){sum_of(2), sum_of(3), "count", "of 2 int32", "of 3 int32"});
    run((struct disagreement){sum_of(LARGE), sum_of(LARGE - 1), "count", "400000", "399999"});
}

static void count_that_changes_the_algorithm(void) {
    run((struct disagreement){sum_of(2), sum_of(LARGE), "count", "of 2 int32", "400000"});
    run((struct disagreement){sum_of(LARGE), sum_of(2), "count", "400000", "of 2 int32"});
}

static void count_under_each_algorithm(void) {
    static const char *const algorithms[] = {"halving", "tree", "ring"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run((struct disagreement){sum_of(5000), sum_of(5001), "count", "5000", "5001"});
    }
}

static void type_of_equal_width(void) {
    struct trial_shape odd = sum_of(100);
    odd.type = RONDO_FLOAT32;
    run((struct disagreement){sum_of(100), odd, "type", "100 int32", "100 float32"});
}

static void operators(void) {
    struct trial_shape odd = sum_of(100);
    odd.op = RONDO_MAX;
    run((struct disagreement){sum_of(100), odd, "operator", "(sum)", "(max)"});
    odd.op = REFERENCE_PREMUL_SUM;
    run((struct disagreement){sum_of(100), odd, "operator", "(sum)", "(premul_sum)"});
}

/* With two roots no message is ever read, or none is sent: only the monitors can tell. */
static void root(void) {
    run((struct disagreement){rooted(TRIAL_BROADCAST, 0), rooted(TRIAL_BROADCAST, CULPRIT), "root",
                              "root 0", "root 1"});
    run((struct disagreement){rooted(TRIAL_REDUCE, 0), rooted(TRIAL_REDUCE, CULPRIT), "root",
                              "root 0", "root 1"});
}

static void kind(void) {
    run((struct disagreement){sum_of(100), rooted(TRIAL_REDUCE_SCATTER, 0), "kind", "all_reduce",
                              "reduce_scatter"});
    run((struct disagreement){sum_of(100), rooted(TRIAL_BARRIER, 0), "kind", "all_reduce",
                              "barrier"});
}

static void disagree_on_a_transfer(struct rank *rank) {
    const struct disagreement *disagreement = rank->argument;
    const int sender_pid = share_pid(rank, 0);
    const int receiver_pid = share_pid(rank, 1);
    struct trial trial =
        trial_prepare(rank, rank->rank == 1 ? disagreement->odd : disagreement->usual);
    const size_t count = trial.shape.count;
    if (rank->rank == 0) {
        const rondo_status status =
            rondo_send(rank->comm, trial.input, count, trial.shape.type, 1, NULL);
        CHECK(status == RONDO_OK || status == RONDO_ERROR_MISMATCH);
    } else if (rank->rank == 1) {
        CHECK_EQUAL(rondo_recv(rank->comm, trial.output, count, trial.shape.type, 0, NULL),
                    RONDO_ERROR_MISMATCH);
    }
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, disagreement->field);
    CHECK_CONTAINS(rondo_last_error(), name_of_rank(0, sender_pid));
    CHECK_CONTAINS(rondo_last_error(), name_of_rank(1, receiver_pid));
    CHECK_CONTAINS(rondo_last_error(), disagreement->usual_text);
    CHECK_CONTAINS(rondo_last_error(), disagreement->odd_text);
    rank_barrier(rank);
    check_only_the_output_changed(&trial);
}

static void transfers(void) {
    struct trial_shape floats = sum_of(100);
    floats.type = RONDO_FLOAT32;
    const struct disagreement cases[] = {
        {sum_of(3), sum_of(2), "count", "of 3 int32", "of 2 int32"},
        {sum_of(0), sum_of(1), "count", "of 0 int32", "of 1 int32"},
        {sum_of(1), sum_of(0), "count", "of 1 int32", "of 0 int32"},
        {sum_of(LARGE), sum_of(LARGE - 1), "count", "400000", "399999"},
        {sum_of(2), sum_of(LARGE), "count", "of 2 int32", "400000"},
        {sum_of(100), floats, "type", "100 int32", "100 float32"},
    };
    for (size_t i = 0; i < 2 * LENGTH(cases); i++) {
        run_job(&(struct job){.size = 3,
                              .memory = i % 2 ? MEMORY_SHARED : MEMORY_MALLOC,
                              .body = disagree_on_a_transfer,
                              .argument = &cases[i / 2]});
    }
}

/* Five transfers match, and then one does not. The barriers between them are not recalled. */
static void disagree_after_five_transfers(struct rank *rank) {
    int values[7] = {0};
    for (size_t count = 1; count <= 6; count++) {
        CHECK_OK(rondo_barrier(rank->comm, NULL));
        if (rank->rank == 0) {
            rondo_send(rank->comm, values, count, RONDO_INT32, 1, NULL);
        } else {
            rondo_recv(rank->comm, values, count + (count == 6), RONDO_INT32, 0, NULL);
        }
    }
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "count of transfer 6");
    CHECK_CONTAINS(rondo_last_error(),
                   "Before that: recv 3 (transfer of 3 int32); recv 4 (transfer "
                   "of 4 int32); recv 5 (transfer of 5 int32)");
}

static void a_transfer_mismatch_recalls_the_last_matched_calls(void) {
    run_job(&(struct job){.size = 2, .body = disagree_after_five_transfers});
}

static void among_the_ranks_of_one_thread(void) {
    rondo_comm *comms[3];
    int values[3][2] = {{0}};
    setenv("RONDO_DEVICE", "host", 1);
    CHECK_OK(rondo_comm_create_all(comms, 3, NULL));
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_all_reduce(comms[i], values[i], values[i], i == CULPRIT ? 2 : 1, RONDO_INT32,
                                  RONDO_SUM, NULL));
    }
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_MISMATCH, name_of_rank(CULPRIT, getpid()));
    for (int i = 0; i < 3; i++) {
        CHECK_FAILS(rondo_comm_error(comms[i]), RONDO_ERROR_MISMATCH, "count");
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

/* Signatures change with every call, and roots run ahead, while the monitors compare. */
static void agree_at_length(struct rank *rank) {
    int values[7] = {0};
    for (int call = 0; call < (hosts_are_spread() ? 20000 : 200000); call++) {
        const size_t count = 1 + (size_t)call % LENGTH(values);
        const rondo_type type = call % 3 ? RONDO_INT32 : RONDO_UINT32;
        const int root = call / 100 % rank->size;
        values[0] = rank->rank == root ? call : -1;
        CHECK_OK(call % 100 ? rondo_broadcast(rank->comm, values, values, count, type, root, NULL)
                            : rondo_all_reduce(rank->comm, values, values, count, RONDO_INT32,
                                               RONDO_MAX, NULL));
        CHECK_EQUAL(values[0], call);
    }
    sleep_milliseconds(60); /* for them to compare the last calls too */
    check_usable(rank->comm);
}

static void no_false_alarm(void) {
    run_job(&(struct job){.size = 3, .body = agree_at_length});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(count_by_one),
        CASE_ON_CLOCK(count_that_changes_the_algorithm),
        CASE_ON_CLOCK(count_under_each_algorithm),
        CASE_ON_CLOCK(type_of_equal_width),
        CASE_ON_CLOCK(operators),
        CASE_ON_CLOCK(root),
        CASE_ON_CLOCK(kind),
        CASE(transfers),
        CASE(a_transfer_mismatch_recalls_the_last_matched_calls),
        CASE(among_the_ranks_of_one_thread),
        CASE(no_false_alarm),
    };
    return RUN_CASES(cases, argc, argv);
}

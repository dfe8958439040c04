/* Threads of one process that meet by the name of a group. */
#include "support/keyed.h"
#include "support/process.h"

#include <stdlib.h>
#include <sys/resource.h>

static void open_all(rondo_keyed **replicas, const char *group, int count) {
    for (int index = 0; index < count; index++) {
        CHECK_OK(rondo_replica_open(&replicas[index], group, index, count, NULL));
    }
}

static void close_all(rondo_keyed **replicas, int count) {
    for (int index = 0; index < count; index++) {
        CHECK_OK(rondo_replica_close(replicas[index]));
    }
}

static rondo_request *submit_sum(rondo_keyed *keyed, int *value) {
    rondo_request *request;
    CHECK_OK(rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT("sum"), value, value, 1,
                                    RONDO_INT32, RONDO_SUM, NULL, &request));
    return request;
}

static void check_pair_works(rondo_keyed **pair) {
    int values[2] = {3, 4};
    rondo_request *first = submit_sum(pair[0], &values[0]);
    CHECK_OK(finish(submit_sum(pair[1], &values[1])));
    CHECK_OK(finish(first));
    CHECK(values[0] == 7 && values[1] == 7);
}

/* No barrier: a replica may open the group again while others still finish with it. */
static void storm_as_replica(struct rank *rank) {
    for (uint64_t seed = 0; seed < 3; seed++) {
        rondo_keyed *keyed;
        CHECK_OK(rondo_replica_open(&keyed, "model", rank->rank, rank->size, NULL));
        keyed_storm_run(rank, keyed, &(struct keyed_storm){seed, 30, 2});
        CHECK_OK(rondo_replica_close(keyed));
    }
}

static void threads_meet_by_name(void) {
    run_job(&(struct job){
        .size = 4, .threads_per_process = 4, .without_comm = true, .body = storm_as_replica});
}

static void groups_share_a_communicator_but_no_keys(void) {
    const int descriptors = count_descriptors();
    rondo_keyed *first[2];
    rondo_keyed *second[2];
    rondo_keyed *larger[3];
    open_all(first, "first", 2);
    const int mappings = find_mappings("memfd:rondo").count;
    open_all(second, "second", 2);
    CHECK_EQUAL(find_mappings("memfd:rondo").count, mappings);
    open_all(larger, "larger", 3);
    CHECK(find_mappings("memfd:rondo").count > mappings);
    close_all(larger, 3);
    CHECK_EVENTUALLY(find_mappings("memfd:rondo").count == mappings);

    int values[] = {1, 20, 300, 4000};
    rondo_request *requests[4];
    requests[0] = submit_sum(first[0], &values[0]);
    requests[1] = submit_sum(second[1], &values[1]);
    requests[2] = submit_sum(second[0], &values[2]);
    requests[3] = submit_sum(first[1], &values[3]);
    for (int i = 0; i < 4; i++) {
        CHECK_OK(finish(requests[i]));
    }
    CHECK(values[0] == 4001 && values[3] == 4001 && values[1] == 320 && values[2] == 320);
    close_all(first, 2);
    check_pair_works(second);
    close_all(second, 2);
    check_nothing_is_held(descriptors);
}

static void an_abort_spares_other_groups(void) {
    rondo_keyed *aborted[2];
    rondo_keyed *spared[2];
    open_all(aborted, "aborted", 2);
    open_all(spared, "spared", 2);
    for (int pass = 0; pass < 3; pass++) {
        int value = 0;
        rondo_request *waiting = submit_barrier(spared[0], "a", NULL);
        rondo_request *doomed = submit_sum(aborted[0], &value);
        CHECK_OK(rondo_keyed_abort(aborted[1], "enough"));
        CHECK_FAILS(finish(doomed), RONDO_ERROR_ABORTED,
                    "key \"sum\" of group \"aborted\": on replica 1, keyed operations were "
                    "aborted: enough");
        CHECK_FAILS(rondo_keyed_error(aborted[0]), RONDO_ERROR_ABORTED, "enough");
        CHECK_OK(finish(submit_barrier(spared[1], "a", NULL)));
        CHECK_OK(finish(waiting));
        CHECK_OK(rondo_keyed_reset(aborted[0]));
        CHECK_OK(rondo_keyed_reset(aborted[1]));
        check_pair_works(aborted);
    }
    close_all(aborted, 2);
    close_all(spared, 2);
}

static void check_refused(rondo_keyed *keyed, const char *part) {
    rondo_request *request;
    CHECK_FAILS(rondo_keyed_barrier(keyed, &(rondo_key)RONDO_KEY_INIT("a"), NULL, &request),
                RONDO_ERROR_MISMATCH, part);
}

static void check_barrier_works(rondo_keyed **replicas, int count) {
    rondo_request *requests[4];
    for (int index = 0; index < count; index++) {
        requests[index] = submit_barrier(replicas[index], "a", NULL);
    }
    for (int index = 0; index < count; index++) {
        CHECK_OK(finish(requests[index]));
        CHECK_OK(rondo_keyed_error(replicas[index]));
    }
}

/* Replica 2 gives a count of 4. All three are told of it. */
static void disagree(rondo_keyed **replicas, bool odd_one_is_first) {
    const char *expected = "key \"a\" of group \"model\": the replicas disagree on the replica "
                           "count: replicas 0, 1 gave 3; replica 2 gave 4";
    rondo_request *request = NULL;
    for (int turn = 0; turn < 3; turn++) {
        const int index = (turn + 2 * odd_one_is_first) % 3;
        CHECK_OK(rondo_replica_open(&replicas[index], "model", index, 3 + (index == 2), NULL));
        request = request ? request : submit_barrier(replicas[index], "a", NULL);
    }
    CHECK_FAILS(finish(request), RONDO_ERROR_MISMATCH, odd_one_is_first ? "2 gave 4" : expected);
    for (int index = 0; index < 3; index++) {
        check_refused(replicas[index], expected);
    }
}

static void the_others_go_on_once_a_wrong_count_is_mended(void) {
    const int descriptors = count_descriptors();
    for (int odd_one_is_first = 0; odd_one_is_first < 2; odd_one_is_first++) {
        rondo_keyed *replicas[3];
        disagree(replicas, odd_one_is_first);
        CHECK_OK(rondo_replica_close(replicas[2]));
        check_refused(replicas[0], "replica 2 gave 4"); /* it may never come back */
        CHECK_OK(rondo_replica_open(&replicas[2], "model", 2, 3, NULL));
        CHECK_OK(rondo_keyed_error(replicas[1]));
        check_barrier_works(replicas, 3);
        close_all(replicas, 3);
    }
    check_nothing_is_held(descriptors);
}

static void all_may_open_again_in_any_order(void) {
    for (int first = 0; first < 3; first++) {
        rondo_keyed *replicas[3];
        disagree(replicas, false);
        for (int turn = 0; turn < 3; turn++) {
            const int index = (first + turn) % 3;
            CHECK_OK(rondo_replica_close(replicas[index]));
            CHECK_OK(rondo_replica_open(&replicas[index], "model", index, 3, NULL));
            CHECK_OK(rondo_keyed_error(replicas[index]));
        }
        check_barrier_works(replicas, 3);
        close_all(replicas, 3);
    }
}

static void an_abort_outlasts_a_disagreement(void) {
    rondo_keyed *replicas[3];
    disagree(replicas, false);
    CHECK_OK(rondo_keyed_abort(replicas[0], NULL));
    CHECK_OK(rondo_replica_close(replicas[2]));
    CHECK_OK(rondo_replica_open(&replicas[2], "model", 2, 3, NULL));
    for (int index = 0; index < 2; index++) {
        check_refused(replicas[index], "replica 2 gave 4");
        CHECK_OK(rondo_keyed_reset(replicas[index]));
    }
    check_barrier_works(replicas, 3);
    close_all(replicas, 3);
}

static void a_replica_too_many_harms_no_group_at_work(void) {
    rondo_keyed *replicas[3];
    open_all(replicas, "model", 2);
    CHECK_OK(rondo_replica_open(&replicas[2], "model", 2, 3, NULL));
    check_refused(replicas[0], "replicas 0, 1 gave 2; replica 2 gave 3");
    CHECK_OK(rondo_replica_close(replicas[2]));
    check_pair_works(replicas);

    rondo_request *request = submit_barrier(replicas[0], "a", NULL);
    CHECK_FAILS(rondo_replica_open(&replicas[2], "model", 2, 3, NULL), RONDO_ERROR_MISMATCH,
                "replicas 0, 1 gave 2; replica 2 gave 3");
    CHECK_OK(finish(submit_barrier(replicas[1], "a", NULL)));
    CHECK_OK(finish(request));

    /* Once that group is ending, it is the first of a larger one. */
    CHECK_OK(rondo_replica_close(replicas[0]));
    CHECK_OK(rondo_replica_open(&replicas[2], "model", 2, 3, NULL));
    CHECK_OK(rondo_replica_close(replicas[1]));
    for (int index = 0; index < 2; index++) {
        CHECK_OK(rondo_replica_open(&replicas[index], "model", index, 3, NULL));
    }
    check_barrier_works(replicas, 3);
    close_all(replicas, 3);
}

/* Each thread tries its sum until it works, and the last mends its count at the first error. */
static void retry_as_replica(struct rank *rank) {
    for (int round = 0; round < 5; round++) {
        bool is_wrong = rank->rank == rank->size - 1;
        rondo_keyed *keyed;
        CHECK_OK(rondo_replica_open(&keyed, "model", rank->rank, rank->size + is_wrong, NULL));
        for (int value = 1; value != rank->size;) {
            rondo_request *request;
            rondo_status status =
                rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT("sum"), &value, &value, 1,
                                       RONDO_INT32, RONDO_SUM, NULL, &request);
            status = status == RONDO_OK ? finish(request) : status;
            CHECK_EQUAL(status, value == 1 ? RONDO_ERROR_MISMATCH : RONDO_OK);
            if (is_wrong) {
                is_wrong = false;
                CHECK_OK(rondo_replica_close(keyed));
                CHECK_OK(rondo_replica_open(&keyed, "model", rank->rank, rank->size, NULL));
            }
            sleep_milliseconds(1);
        }
        CHECK_OK(rondo_replica_close(keyed));
        rank_barrier(rank);
    }
}

static void threads_retry_until_they_agree(void) {
    run_job(&(struct job){
        .size = 3, .threads_per_process = 3, .without_comm = true, .body = retry_as_replica});
}

static void one_replica_may_be_several_resets_ahead(void) {
    rondo_keyed *replicas[3];
    open_all(replicas, "model", 3);
    for (int index = 0; index < 3; index++) {
        for (int reset = 0; reset < 3; reset++) {
            CHECK_OK(rondo_keyed_reset(replicas[index]));
        }
    }
    check_barrier_works(replicas, 3);
    close_all(replicas, 3);
}

static void reset_as_replica(struct rank *rank) {
    rondo_keyed *keyed;
    CHECK_OK(rondo_replica_open(&keyed, "model", rank->rank, rank->size, NULL));
    keyed_reset_from_threads(rank, keyed);
    CHECK_OK(rondo_replica_close(keyed));
}

static void resets_at_once_all_count(void) {
    run_job(&(struct job){
        .size = 2, .threads_per_process = 2, .without_comm = true, .body = reset_as_replica});
}

static void closing_fails_what_waits_for_that_replica(void) {
    rondo_keyed *pair[2];
    open_all(pair, "model", 2);
    rondo_request *request = submit_barrier(pair[0], "a", NULL);
    CHECK_OK(rondo_replica_close(pair[1]));
    CHECK_FAILS(finish(request), RONDO_ERROR_PEER, "replica 1 was closed");
    CHECK_OK(rondo_replica_close(pair[0]));
}

static void a_communicator_that_has_failed_is_replaced(void) {
    rondo_keyed *pair[2];
    setenv("RONDO_TIMEOUT", "0.1", 1);
    open_all(pair, "model", 2);
    unsetenv("RONDO_TIMEOUT");
    CHECK_FAILS(finish(submit_barrier(pair[0], "a", NULL)), RONDO_ERROR_TIMEOUT, " s for rank 1 (");
    CHECK_OK(rondo_keyed_reset(pair[0]));
    CHECK_OK(rondo_keyed_reset(pair[1]));
    check_pair_works(pair);
    close_all(pair, 2);
}

static void a_failed_set_up_poisons_nothing(void) {
    rondo_keyed *pair[2];
    CHECK(rondo_replica_open(&pair[0], "model", 0, 2, (int[]){-7, -7}) != RONDO_OK && !pair[0]);

    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}) == 0);
    const rondo_status status = rondo_replica_open(&pair[0], "model", 0, 2, NULL);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK_EQUAL(status, RONDO_ERROR_SYSTEM);

    open_all(pair, "model", 2);
    check_pair_works(pair);
    close_all(pair, 2);
}

static void bad_arguments(void) {
    rondo_keyed *keyed;
    rondo_keyed *twin;
    CHECK_FAILS(rondo_replica_open(NULL, "a", 0, 1, NULL), RONDO_ERROR_ARGUMENT, "keyed is NULL");
    CHECK_FAILS(rondo_replica_open(&keyed, "", 0, 1, NULL), RONDO_ERROR_ARGUMENT, "group must be");
    CHECK_FAILS(rondo_replica_open(&keyed, "a", 1, 1, NULL), RONDO_ERROR_ARGUMENT, "index is 1");
    CHECK_FAILS(rondo_replica_open(&keyed, "a", 0, 0, NULL), RONDO_ERROR_ARGUMENT, "count is 0");
    CHECK_OK(rondo_replica_open(&keyed, "a", 0, 2, NULL));
    CHECK_FAILS(rondo_replica_open(&twin, "a", 0, 2, NULL), RONDO_ERROR_USAGE, "is open already");
    CHECK_OK(rondo_replica_open(&twin, "a", 1, 2, (int[]){0, 0}));
    CHECK_FAILS(rondo_keyed_error(keyed), RONDO_ERROR_MISMATCH, "disagree on the devices");
    CHECK_OK(rondo_replica_close(keyed));
    CHECK_OK(rondo_replica_close(twin));
    CHECK_OK(rondo_replica_close(NULL));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(threads_meet_by_name),
        CASE(groups_share_a_communicator_but_no_keys),
        CASE(an_abort_spares_other_groups),
        CASE(the_others_go_on_once_a_wrong_count_is_mended),
        CASE(all_may_open_again_in_any_order),
        CASE(an_abort_outlasts_a_disagreement),
        CASE(a_replica_too_many_harms_no_group_at_work),
        CASE(threads_retry_until_they_agree),
        CASE(one_replica_may_be_several_resets_ahead),
        CASE(resets_at_once_all_count),
        CASE(closing_fails_what_waits_for_that_replica),
        CASE(a_communicator_that_has_failed_is_replaced),
        CASE(a_failed_set_up_poisons_nothing),
        CASE(bad_arguments),
    };
    return RUN_CASES(cases, argc, argv);
}

/* Keyed collectives that go wrong: disagreements, cycles, stalls, aborts and lost ranks. */
#include "support/capture.h"
#include "support/keyed.h"
#include "support/process.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void check_still_works(rondo_keyed *keyed, const char *name) {
    CHECK_OK(rondo_keyed_error(keyed));
    CHECK_OK(finish(submit_barrier(keyed, name, NULL)));
}

static void disagree_on_each_field(struct rank *rank) {
    const struct trial_shape usual = {.kind = TRIAL_REDUCE, .type = RONDO_FLOAT32, .count = 4};
    const struct {
        const char *field;
        struct trial_shape shape;
        const char *values[2];
    } oddities[] = {
        {"kind", {.type = RONDO_FLOAT32, .count = 4}, {"all_reduce", "reduce"}},
        {"count", {TRIAL_REDUCE, RONDO_FLOAT32, .count = 0}, {"0", "4"}},
        {"type", {TRIAL_REDUCE, RONDO_INT32, .count = 4}, {"int32", "float32"}},
        {"operator", {TRIAL_REDUCE, RONDO_FLOAT32, RONDO_MAX, .count = 4}, {"max", "sum"}},
        {"root", {TRIAL_REDUCE, RONDO_FLOAT32, .count = 4, .root = 1}, {"1", "0"}},
    };
    rondo_keyed *keyed = keyed_of(rank);
    const char *culprit = name_of_rank(2, share_pid(rank, 2));
    for (size_t i = 0; i < LENGTH(oddities); i++) {
        struct trial odd = trial_prepare(rank, rank->rank == 2 ? oddities[i].shape : usual);
        struct trial reused = trial_prepare(rank, usual);
        struct trial beside = trial_prepare(rank, usual);
        const rondo_key key = RONDO_KEY_INIT("weights");
        rondo_request *requests[] = {trial_submit(&odd, keyed, &key),
                                     trial_submit(&reused, keyed, &key),
                                     trial_submit(&beside, keyed, &(rondo_key)RONDO_KEY_INIT("b"))};
        char expected[256];
        snprintf(expected, sizeof expected,
                 "key \"weights\": the ranks disagree on the %s: %s gave %s; rank 0 (",
                 oddities[i].field, culprit, oddities[i].values[0]);
        CHECK_FAILS(finish(requests[0]), RONDO_ERROR_MISMATCH, expected);
        CHECK_CONTAINS(rondo_last_error(), "), rank 1 (");
        CHECK_CONTAINS(strrchr(rondo_last_error(), ')'), oddities[i].values[1]);
        CHECK(memcmp(odd.memory, odd.before, odd.memory_bytes) == 0);
        free(odd.before);
        CHECK_OK(finish(requests[1]));
        CHECK_OK(finish(requests[2]));
        trial_verify(&reused);
        trial_verify(&beside);
    }
}

static void a_disagreement_fails_only_its_operation(void) {
    run_job(&(struct job){.size = 3, .body = disagree_on_each_field});
}

static void disagree_on_uneven_counts(struct rank *rank) {
    const size_t counts[2] = {1, 2 + (size_t)rank->rank};
    const char input[4] = "";
    char output[4];
    rondo_request *request;
    CHECK_OK(rondo_keyed_all_gather_v(keyed_of(rank), &(rondo_key)RONDO_KEY_INIT("a"), input,
                                      output, counts, NULL, RONDO_INT8, NULL, &request));
    CHECK_FAILS(finish(request), RONDO_ERROR_MISMATCH, "disagree on the count: rank 1 (");
    CHECK_CONTAINS(rondo_last_error(), ") sends 3 to rank 0 (");
    CHECK_CONTAINS(rondo_last_error(), "which expects 2");
    check_still_works(keyed_of(rank), "a");
}

static void uneven_counts_are_compared(void) {
    run_job(&(struct job){.size = 2, .body = disagree_on_uneven_counts});
}

/* No rank's own dependencies have a cycle. */
static void make_cycles(struct rank *rank) {
    static const char *const names[] = {"a", "b", "c"};
    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *requests[3];
    for (int i = 0; i < 3; i++) {
        requests[i] = submit_barrier(keyed, names[i], i == rank->rank ? names[(i + 1) % 3] : NULL);
    }
    rondo_request *follower = submit_barrier(keyed, "follower", "a");
    for (int i = 0; i < 3; i++) {
        CHECK_FAILS(finish(requests[i]), RONDO_ERROR_USAGE, "the dependencies form a cycle: ");
        CHECK_CONTAINS(rondo_last_error(), " after \"b\" (on rank 0)");
        CHECK_CONTAINS(rondo_last_error(), " after \"c\" (on rank 1)");
        CHECK_CONTAINS(rondo_last_error(), " after \"a\" (on rank 2)");
    }
    CHECK_OK(finish(follower));
    CHECK_FAILS(finish(submit_barrier(keyed, "self", "self")), RONDO_ERROR_USAGE,
                "cycle: \"self\" after \"self\" (on rank ");

    requests[0] = submit_barrier(keyed, "x", "y");
    requests[1] = submit_barrier(keyed, "x", NULL);
    requests[2] = submit_barrier(keyed, "y", "x");
    for (int i = 0; i < 3; i++) {
        CHECK_FAILS(finish(requests[i]), RONDO_ERROR_USAGE, "after \"x\" (its previous use)");
    }
    check_still_works(keyed, "a");
}

static void a_cycle_is_shown(void) {
    run_job(&(struct job){.size = 3, .body = make_cycles});
}

/* The last use of "x" lies on two cycles, and is the first that a search from "late" comes to. */
static void make_overlapping_cycles(struct rank *rank) {
    static const char *const links[][2] = {
        {"x", "b"}, {"x", "a"}, {"x", "late"}, {"b", "x"}, {"a", "x"}};
    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *requests[LENGTH(links)] = {0};
    rondo_request *late = rank->rank == 0 ? submit_barrier(keyed, "late", NULL) : NULL;
    for (int turn = 0; turn < 2; turn++) {
        for (size_t i = 0; turn == rank->rank && i < LENGTH(links); i++) {
            requests[i] = submit_barrier(keyed, links[i][0], turn == 0 ? links[i][1] : NULL);
        }
        rank_barrier(rank);
    }
    for (size_t i = 0; i < LENGTH(links); i++) {
        CHECK_FAILS(rondo_request_wait(requests[i], 20, 0), RONDO_ERROR_USAGE, "form a cycle");
        rondo_request_free(requests[i]);
    }
    CHECK_OK(finish(late ? late : submit_barrier(keyed, "late", NULL)));
}

static void cycles_that_overlap_are_all_broken(void) {
    run_job(&(struct job){.size = 2, .body = make_overlapping_cycles});
}

static void await_warning(struct capture capture, const char *part) {
    char text[8192] = "";
    for (int tries = 0; !strstr(text, part) && tries < 2000; tries++) {
        sleep_milliseconds(10);
        const ssize_t length = pread(capture.descriptor, text, sizeof text - 1, 0);
        text[length > 0 ? length : 0] = '\0';
    }
    CHECK_CONTAINS(capture_end(capture), part);
}

/* Rank 2 lacks the key: first before it has made any keyed call, and then with no thread. */
static void stall_twice(struct rank *rank) {
    const char *latecomer = name_of_rank(2, share_pid(rank, 2));
    for (int pass = 0; pass < 2; pass++) {
        const char *name = pass ? "second" : "first";
        const struct capture capture = capture_begin(STDERR_FILENO);
        rondo_request *request = rank->rank < 2 ? submit_barrier(keyed_of(rank), name, NULL) : NULL;
        char part[256] = "";
        if (request || pass == 1) {
            snprintf(part, sizeof part, " s for %s to submit it", latecomer);
        }
        await_warning(capture, part);
        rank_barrier(rank);
        CHECK_OK(finish(request ? request : submit_barrier(keyed_of(rank), name, NULL)));
        CHECK_EVENTUALLY(count_threads_named("rondo-keyed") == 0);
        rank_barrier(rank);
    }
}

static void a_stalled_key_is_warned_of_with_the_missing_ranks(void) {
    setenv("RONDO_WARN_AFTER", "0.2", 1);
    run_job(&(struct job){.size = 3, .body = stall_twice});
    run_job(&(struct job){.size = 3, .hosts = "011", .body = stall_twice});
}

static void misspell(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    check_still_works(keyed, "first");
    rondo_request *ours = submit_barrier(keyed, rank->rank ? "gard" : "grad", "never");
    rank_barrier(rank);
    CHECK_OK(rondo_comm_set_timeout(rank->comm, 1));
    rondo_request_free(submit_barrier(keyed, "with the timeout", NULL));
    CHECK_FAILS(finish(ours), RONDO_ERROR_TIMEOUT, "key \"gard\" has waited ");
    CHECK_CONTAINS(rondo_last_error(), "key \"grad\" has waited ");
    CHECK_CONTAINS(rondo_last_error(), "key \"never\", on which another depends, has waited ");
}

static void a_timeout_shows_what_each_rank_waits_for(void) {
    run_job(&(struct job){.size = 2, .body = misspell});
}

static double cpu_seconds(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           1e-6 * (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
}

static void idle(struct rank *rank) {
    check_still_works(keyed_of(rank), "a");
    CHECK_OK(rondo_comm_set_timeout(rank->comm, 0.3));
    sleep_milliseconds(300);
    const struct capture capture = capture_begin(STDERR_FILENO);
    const double before = cpu_seconds();
    sleep_milliseconds(1000);
    const double used = cpu_seconds() - before;
    CHECK_OK(rondo_keyed_error(keyed_of(rank)));
    rank_barrier(rank);
    /* Nor is it news that a peer leaves. */
    if (rank->rank == 1) {
        CHECK_EVENTUALLY(rondo_keyed_error(keyed_of(rank)) == RONDO_ERROR_PEER);
    }
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    const char *said = capture_end(capture);
    CHECK_THAT(!said[0], "it said: %s", said);
    CHECK_THAT(used < 0.1, "an idle second took %.3f s of CPU", used);
}

static void an_idle_rank_sleeps_and_says_nothing(void) {
    run_job(&(struct job){.size = 2, .body = idle});
}

static void abort_fails_everything_until_a_reset(void) {
    run_job(&(struct job){.size = 3, .body = keyed_abort_and_reset_body});
    run_job(&(struct job){.size = 3, .hosts = "010", .body = keyed_abort_and_reset_body});
}

static void reset_at_once(struct rank *rank) {
    for (int i = 0; i < 3; i++) {
        rondo_request *request = rank->rank ? submit_barrier(keyed_of(rank), "a", NULL) : NULL;
        CHECK_OK(rondo_keyed_reset(keyed_of(rank)));
        CHECK(!request || rondo_request_test(request) > RONDO_IN_PROGRESS);
        rondo_request_free(request);
        rank_barrier(rank);
    }
    check_still_works(keyed_of(rank), "a");
}

static void resets_need_no_abort_and_no_earlier_use(void) {
    run_job(&(struct job){.size = 2, .body = reset_at_once});
}

static void reset_from_threads(struct rank *rank) {
    keyed_reset_from_threads(rank, keyed_of(rank));
}

static void resets_at_once_all_count(void) {
    run_job(&(struct job){.size = 2, .body = reset_from_threads});
}

enum ending {
    ENDING_DEATH,
    ENDING_DESTROY,
    ENDING_ABORT,
    ENDING_REVOKE
};

struct loss {
    enum ending ending;
    bool after_a_key;
    const char *part;
};

static void end_rank(struct rank *rank, enum ending ending) {
    if (ending == ENDING_DEATH) {
        raise(SIGKILL);
    }
    rondo_request *own =
        ending == ENDING_DESTROY ? NULL : submit_barrier(keyed_of(rank), "z", NULL);
    if (ending == ENDING_REVOKE) {
        CHECK_OK(rondo_comm_revoke(rank->comm));
    } else {
        CHECK_OK((ending == ENDING_ABORT ? rondo_comm_abort : rondo_comm_destroy)(rank->comm));
        rank->comm = NULL;
    }
    CHECK(!own || rondo_request_test(own) > RONDO_IN_PROGRESS);
    rondo_request_free(own);
}

static void lose_rank(struct rank *rank) {
    const struct loss *loss = rank->argument;
    const char *lost = name_of_rank(1, share_pid(rank, 1));
    if (loss->after_a_key) {
        check_still_works(keyed_of(rank), "first");
    }
    rondo_request *request = rank->rank == 1 ? NULL : submit_barrier(keyed_of(rank), "a", NULL);
    rank_barrier(rank);
    if (rank->rank == 1) {
        end_rank(rank, loss->ending);
        return;
    }
    CHECK_FAILS(finish(request), RONDO_ERROR_PEER, loss->part);
    CHECK_CONTAINS(rondo_last_error(), lost);
}

static void a_lost_rank_fails_pending_keys(void) {
    static const struct loss losses[] = {
        {ENDING_DEATH, true, "died"},    {ENDING_DEATH, false, "died"},
        {ENDING_DESTROY, true, "left"},  {ENDING_DESTROY, false, "left"},
        {ENDING_ABORT, true, "aborted"}, {ENDING_REVOKE, true, "revoked"},
    };
    for (int is_remote = 0; is_remote < 2; is_remote++) {
        for (const struct loss *loss = losses; loss < losses + LENGTH(losses); loss++) {
            run_job(&(struct job){.size = 2,
                                  .hosts = is_remote ? "01" : NULL,
                                  .body = lose_rank,
                                  .argument = loss,
                                  .dying_ranks = loss->ending == ENDING_DEATH ? 2 : 0});
        }
    }
}

static void abort_beside_a_stopped_rank(struct rank *rank) {
    const int pid = share_pid(rank, 1);
    rondo_keyed *keyed = keyed_of(rank);
    check_still_works(keyed, "first");
    rank_barrier(rank);
    if (rank->rank == 0) {
        kill(pid, SIGSTOP);
        CHECK_EVENTUALLY(state_of(pid) == 'T');
        const struct capture capture = capture_begin(STDERR_FILENO);
        rondo_request *request = submit_barrier(keyed, "a", NULL);
        await_warning(capture, "rank 1 is not responding");
        CHECK_OK(rondo_keyed_abort(keyed, NULL));
        CHECK_FAILS(finish(request), RONDO_ERROR_ABORTED, "key \"a\": keyed operations were");
        kill(pid, SIGCONT);
    }
    rank_barrier(rank);
}

static void a_stopped_rank_is_named_and_holds_up_no_abort(void) {
    setenv("RONDO_WARN_AFTER", "0.2", 1);
    run_job(&(struct job){.size = 2, .body = abort_beside_a_stopped_rank});
    run_job(&(struct job){.size = 2, .hosts = "01", .body = abort_beside_a_stopped_rank});
}

static atomic_int callbacks;

static void abort_communicator(rondo_status status, void *context) {
    struct rank *rank = context;
    CHECK_EQUAL(status, RONDO_ERROR_ABORTED);
    CHECK_FAILS(rondo_keyed_reset(keyed_of(rank)), RONDO_ERROR_USAGE, "callbacks cannot call it");
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    atomic_fetch_add(&callbacks, 1);
}

static void abort_in_a_callback(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *request = submit_barrier(keyed, "a", "never");
    rondo_request *other = submit_barrier(keyed, "b", "never");
    CHECK_OK(rondo_request_set_callback(request, abort_communicator, rank));
    rondo_request_free(request);
    CHECK_OK(rondo_keyed_abort(keyed, NULL));
    CHECK_FAILS(finish(other), RONDO_ERROR_ABORTED, "key \"b\"");
    CHECK_EVENTUALLY(atomic_load(&callbacks) == 1 && count_library_threads() == 0);
}

static void a_callback_may_abort_the_communicator(void) {
    run_job(&(struct job){.size = 1, .body = abort_in_a_callback});
}

static void wait_for_another_key(rondo_status status, void *keyed) {
    CHECK_OK(status);
    rondo_request *request = submit_barrier(keyed, "b", NULL);
    CHECK_EQUAL(rondo_request_wait(request, 0.001, 0), RONDO_IN_PROGRESS);
    CHECK_FAILS(finish(request), RONDO_ERROR_USAGE, "callbacks cannot call it");
    atomic_fetch_add(&callbacks, 1);
}

static void wait_in_a_callback(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *request = submit_barrier(keyed, "a", "gate");
    CHECK_OK(rondo_request_set_callback(request, wait_for_another_key, keyed));
    rondo_request_free(request);
    check_still_works(keyed, "gate");
    CHECK_EVENTUALLY(atomic_load(&callbacks) == 1);
    check_still_works(keyed, "b");
}

static void a_callback_cannot_wait_for_ever(void) {
    run_job(&(struct job){.size = 1, .body = wait_in_a_callback});
}

static void submit_badly(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    char too_long[RONDO_KEY_MAX_LENGTH + 2] = "";
    memset(too_long, 'k', RONDO_KEY_MAX_LENGTH + 1);
    const char *no_name = NULL;
    const struct {
        rondo_key key;
        const char *part;
    } bad_keys[] = {
        {RONDO_KEY_INIT(NULL), "key->name"},
        {RONDO_KEY_INIT(""), "key->name"},
        {RONDO_KEY_INIT(too_long), "1 to 255 bytes"},
        {{0, "a", NULL, 0, 0, 0}, "RONDO_KEY_INIT"},
        {{sizeof(rondo_key), "a", NULL, 1, 0, 0}, "after[0]"},
        {{sizeof(rondo_key), "a", &no_name, 1, 0, 0}, "after[0]"},
        {{sizeof(rondo_key), "a", &no_name, -1, 0, 0}, "after_count"},
        {{sizeof(rondo_key), "a", NULL, 0, 0, 2}, "flags"},
    };
    rondo_request *request;
    for (size_t i = 0; i < LENGTH(bad_keys); i++) {
        CHECK_FAILS(rondo_keyed_barrier(keyed, &bad_keys[i].key, NULL, &request),
                    RONDO_ERROR_ARGUMENT, bad_keys[i].part);
    }
    const rondo_key key = RONDO_KEY_INIT("a");
    int value = 0;
    CHECK_FAILS(rondo_keyed_barrier(NULL, &key, NULL, &request), RONDO_ERROR_ARGUMENT, "keyed is");
    CHECK_FAILS(rondo_keyed_barrier(keyed, NULL, NULL, &request), RONDO_ERROR_ARGUMENT, "key is");
    CHECK_FAILS(rondo_keyed_barrier(keyed, &key, NULL, NULL), RONDO_ERROR_ARGUMENT, "request is");
    CHECK_FAILS(
        rondo_keyed_broadcast(keyed, &key, &value, &value, 1, RONDO_INT32, 2, NULL, &request),
        RONDO_ERROR_ARGUMENT, "key \"a\": broadcast: root is 2");
    CHECK_FAILS(rondo_keyed_all_gather_v(keyed, &key, &value, &value, NULL, NULL, RONDO_INT32, NULL,
                                         &request),
                RONDO_ERROR_ARGUMENT, "counts is NULL");
    CHECK_FAILS(rondo_replica_close(keyed), RONDO_ERROR_ARGUMENT, "not a replica's");
}

static void submit_badly_on_one_rank(struct rank *rank) {
    if (rank->rank == 0) {
        submit_badly(rank);
    }
    check_still_works(keyed_of(rank), "a");
}

static void bad_arguments_use_up_no_key(void) {
    run_job(&(struct job){.size = 2, .body = submit_badly_on_one_rank});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_disagreement_fails_only_its_operation),
        CASE(uneven_counts_are_compared),
        CASE(a_cycle_is_shown),
        CASE(cycles_that_overlap_are_all_broken),
        CASE(a_stalled_key_is_warned_of_with_the_missing_ranks),
        CASE(a_timeout_shows_what_each_rank_waits_for),
        CASE(an_idle_rank_sleeps_and_says_nothing),
        CASE(abort_fails_everything_until_a_reset),
        CASE(resets_need_no_abort_and_no_earlier_use),
        CASE(resets_at_once_all_count),
        CASE(a_lost_rank_fails_pending_keys),
        CASE(a_stopped_rank_is_named_and_holds_up_no_abort),
        CASE(a_callback_may_abort_the_communicator),
        CASE(a_callback_cannot_wait_for_ever),
        CASE(bad_arguments_use_up_no_key),
    };
    return RUN_CASES(cases, argc, argv);
}

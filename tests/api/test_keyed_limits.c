/* What keyed operations do after a failure of one, with endless keys, when idle, and so on. */
#include "support/keyed.h"
#include "support/process.h"

#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static rondo_request *sum(const struct rank *rank, const char *name, const char *after,
                          const int32_t *input, int32_t *output, size_t count) {
    rondo_key key = RONDO_KEY_INIT(name);
    key.after = &after;
    key.after_count = after != NULL;
    rondo_request *request;
    CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &key, input, output, count, RONDO_INT32,
                                    RONDO_SUM, NULL, &request));
    return request;
}

/* Only rank 1 reads the missing result. The next key reads what that one would have given. */
static void depend_on_a_failure(struct rank *rank) {
    int32_t ones[2] = {1, 1};
    int32_t missing[2] = {0};
    int32_t derived = 0;
    int32_t apart = 0;
    rondo_request *reader = sum(rank, "reader", "bad", rank->rank ? missing : ones, &derived, 1);
    rondo_request *next = sum(rank, "next", "reader", &derived, &derived, 1);
    rondo_request *bystander = sum(rank, "bystander", "bad", ones, &apart, 1);
    CHECK_FAILS(finish(sum(rank, "bad", NULL, ones, missing, 1 + (size_t)rank->rank)),
                RONDO_ERROR_MISMATCH, "disagree on the count");
    CHECK_FAILS(finish(reader), RONDO_ERROR_USAGE,
                "after key \"bad\", which failed, and on rank 1");
    CHECK_FAILS(finish(next), RONDO_ERROR_USAGE, "after key \"reader\"");
    CHECK_OK(finish(bystander));
    CHECK_EQUAL(apart, 2);
    CHECK_FAILS(finish(sum(rank, "late", "bad", missing, &derived, 1)), RONDO_ERROR_USAGE,
                "\"bad\"");

    CHECK_OK(finish(sum(rank, "bad", NULL, ones, missing, 2)));
    CHECK_OK(finish(sum(rank, "reader", "bad", missing, &derived, 1)));
    CHECK_EQUAL(derived, 4);
}

static void nothing_reads_the_output_of_a_failure(void) {
    run_job(&(struct job){.size = 2, .body = depend_on_a_failure});
}

enum {
    KEYS_PER_STEP = 1 << 10,
    STEPS_TO_FILL = 1 << 8 /* the table, which holds twice as many keys as are sure to be kept */
};

static void run_steps(const struct rank *rank, int first) {
    for (int step = first; step < first + STEPS_TO_FILL; step++) {
        rondo_request *requests[KEYS_PER_STEP];
        for (int i = 0; i < KEYS_PER_STEP; i++) {
            char name[32];
            snprintf(name, sizeof name, "%d/%d", step, rank->rank ? i : KEYS_PER_STEP - 1 - i);
            requests[i] = submit_barrier(keyed_of(rank), name, i == 0 ? "set-up" : NULL);
        }
        for (int i = 0; i < KEYS_PER_STEP; i++) {
            CHECK_OK(finish(requests[i]));
        }
    }
}

/* A key that others come after is not forgotten, nor one that waits; one that is can be reused. */
static void put_the_step_in_the_key(struct rank *rank) {
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "set-up", NULL)));
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "once", NULL)));
    rondo_request *waiting = rank->rank == 0 ? submit_barrier(keyed_of(rank), "last", NULL) : NULL;
    run_steps(rank, 0);
    const size_t before = heap_bytes();
    run_steps(rank, STEPS_TO_FILL);
    const size_t after = heap_bytes();
    CHECK_THAT(after < before + (8 << 20), "the heap grew from %zu to %zu bytes", before, after);
    CHECK_OK(finish(waiting ? waiting : submit_barrier(keyed_of(rank), "last", NULL)));
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "once", NULL)));
}

static void endless_keys_take_bounded_memory(void) {
    run_job(&(struct job){.size = 2, .body = put_the_step_in_the_key});
}

static rondo_request *sum_once(const struct rank *rank, const char *name, const char *after,
                               int32_t *value, uint64_t flags) {
    rondo_key key = RONDO_KEY_INIT(name);
    key.after = &after;
    key.after_count = after != NULL;
    key.flags = flags;
    rondo_request *request;
    CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &key, value, value, 1, RONDO_INT32, RONDO_SUM,
                                    NULL, &request));
    return request;
}

enum {
    ONCE_KEYS_PER_STEP = 250
};

static void run_step_of_once_keys(const struct rank *rank, int step) {
    rondo_request *requests[ONCE_KEYS_PER_STEP];
    int32_t values[ONCE_KEYS_PER_STEP];
    char first[32];
    snprintf(first, sizeof first, "%d/0", step);
    for (int turn = 0; turn < ONCE_KEYS_PER_STEP; turn++) {
        const int i = rank->rank ? turn : ONCE_KEYS_PER_STEP - 1 - turn;
        char name[32];
        snprintf(name, sizeof name, "%d/%d", step, i);
        values[i] = step + i;
        requests[i] = sum_once(rank, name, i % 50 == 1 ? first : NULL, &values[i], RONDO_KEY_ONCE);
    }
    for (int i = 0; i < ONCE_KEYS_PER_STEP; i++) {
        CHECK_OK(finish(requests[i]));
        CHECK_EQUAL(values[i], 2 * (step + i));
    }
}

/* The allowance is for buffers that reach their size late. It is a quarter of a byte a key. */
static void use_a_million_keys_once(struct rank *rank) {
    const int steps = (UNDER_SANITIZER ? 20000 : 1000000) / ONCE_KEYS_PER_STEP;
    run_step_of_once_keys(rank, 0);
    const size_t before = heap_bytes();
    for (int step = 1; step < steps; step++) {
        run_step_of_once_keys(rank, step);
    }
    const size_t after = heap_bytes();
    CHECK_THAT(after < before + 250000, "the heap grew from %zu to %zu bytes", before, after);
}

static void used_once_keys_leave_the_heap_flat(void) {
    run_job(&(struct job){.size = 2, .body = use_a_million_keys_once});
}

static void depend_on_once_keys(struct rank *rank) {
    int32_t value = 1;
    rondo_request *done = sum_once(rank, "done", NULL, &value, RONDO_KEY_ONCE);
    CHECK_OK(rondo_request_wait(done, RONDO_NO_TIMEOUT, 0));
    CHECK_OK(finish(sum_once(rank, "after it has run", "done", &value, 0)));
    CHECK_EQUAL(value, 4);

    /* After a reset the name stands for its next use, although the old request is still held. */
    rank_barrier(rank);
    CHECK_OK(rondo_keyed_reset(keyed_of(rank)));
    rondo_request *early = sum_once(rank, "early", "done", &value, RONDO_KEY_ONCE);
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "meanwhile", NULL)));
    CHECK_EQUAL(rondo_request_test(early), RONDO_IN_PROGRESS);
    CHECK_OK(finish(sum_once(rank, "done", NULL, &value, RONDO_KEY_ONCE)));
    CHECK_OK(finish(early));
    CHECK_EQUAL(value, 16);

    /* One that failed is remembered, so that nothing reads its output. */
    int32_t missing[2] = {0};
    rondo_key key = RONDO_KEY_INIT("bad");
    key.flags = RONDO_KEY_ONCE;
    rondo_request *bad;
    CHECK_OK(rondo_keyed_all_reduce(keyed_of(rank), &key, missing, missing, 1 + (size_t)rank->rank,
                                    RONDO_INT32, RONDO_SUM, NULL, &bad));
    CHECK_FAILS(rondo_request_wait(bad, RONDO_NO_TIMEOUT, 0), RONDO_ERROR_MISMATCH, "count");
    CHECK_FAILS(finish(sum_once(rank, "reader", "bad", missing, RONDO_KEY_ONCE)), RONDO_ERROR_USAGE,
                "after key \"bad\", which failed");
    rondo_request_free(bad);

    rank_barrier(rank);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    rondo_request_free(done);
}

static void a_used_once_key_can_be_named_while_its_request_is_held(void) {
    run_job(&(struct job){.size = 2, .body = depend_on_once_keys});
}

static void misuse_the_flag(struct rank *rank) {
    int32_t value = 1;
    CHECK_OK(finish(sum_once(rank, "disputed", NULL, &value, rank->rank ? RONDO_KEY_ONCE : 0)));
    CHECK_OK(finish(sum_once(rank, "follower", rank->rank ? NULL : "disputed", &value, 0)));
    CHECK_EQUAL(value, 4);

    /* Rank 0 has all its uses pending before rank 1 makes its first. */
    int32_t values[3] = {1, 10, 100};
    rondo_request *requests[3];
    for (int i = 0; rank->rank == 0 && i < 3; i++) {
        requests[i] = sum_once(rank, "again", NULL, &values[i], RONDO_KEY_ONCE);
    }
    rank_barrier(rank);
    for (int i = 0; i < 3; i++) {
        CHECK_OK(finish(rank->rank ? sum_once(rank, "again", NULL, &values[i], RONDO_KEY_ONCE)
                                   : requests[i]));
    }
    CHECK(values[0] == 2 && values[1] == 20 && values[2] == 200);
}

static void a_disputed_or_reused_flag_changes_no_result(void) {
    run_job(&(struct job){.size = 2, .body = misuse_the_flag});
}

/* What lies behind such a struct would be refused as flags. */
static void submit_with_a_short_struct(struct rank *rank) {
    const rondo_key key = {.size = offsetof(rondo_key, flags), .name = "a", .flags = UINT64_MAX};
    rondo_request *request;
    CHECK_OK(rondo_keyed_barrier(keyed_of(rank), &key, NULL, &request));
    CHECK_OK(finish(request));
}

static void a_key_from_an_older_header_has_no_flags(void) {
    run_job(&(struct job){.size = 1, .body = submit_with_a_short_struct});
}

static void idle_threads_end_and_start_again(void) {
    run_job(&(struct job){.size = 3, .body = keyed_idle_body});
    run_job(&(struct job){.size = 3, .hosts = "012", .body = keyed_idle_body});
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

/* Rank 1 is not traced, so the end of its thread shows that rank 0's would be due to end too. */
static void idle_while_tracing(struct rank *rank) {
    char folder[] = "/tmp/rondo-keyed-XXXXXX";
    if (rank->rank == 0) {
        CHECK(mkdtemp(folder));
        CHECK_OK(rondo_trace_start(folder));
    }
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "step", NULL)));
    CHECK_EVENTUALLY(rank->rank == 0 || count_threads_named("rondo-keyed") == 0);
    sleep_milliseconds(200);
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_EQUAL(count_threads_named("rondo-keyed"), 1);
        CHECK_OK(rondo_trace_stop());
        CHECK_EVENTUALLY(count_threads_named("rondo-keyed") == 0);
        CHECK(nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS) == 0);
    }
    rank_barrier(rank);
}

static void a_traced_thread_outlasts_a_pause(void) {
    run_job(&(struct job){.size = 2, .body = idle_while_tracing});
}

static atomic_bool has_made_all;

static void *make_operators(void *comm) {
    const float scalar = 5;
    for (int i = 0; i < 4000; i++) {
        rondo_op op;
        CHECK_OK(rondo_op_create_premul_sum(comm, &op, &scalar, RONDO_FLOAT32, 0));
    }
    atomic_store(&has_made_all, true);
    return NULL;
}

/* The table of operators moves as it grows, which ThreadSanitizer would see. */
static void submit_while_operators_are_made(struct rank *rank) {
    const float scalar = 3;
    rondo_op triple;
    CHECK_OK(rondo_op_create_premul_sum(rank->comm, &triple, &scalar, RONDO_FLOAT32, 0));
    rondo_keyed *keyed = keyed_of(rank);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, make_operators, rank->comm) == 0);
    do {
        float value = 1;
        rondo_request *request;
        CHECK_OK(rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT("a"), &value, &value, 1,
                                        RONDO_FLOAT32, triple, NULL, &request));
        CHECK_OK(finish(request));
        CHECK(value == 3);
    } while (!atomic_load(&has_made_all));
    pthread_join(thread, NULL);
}

static void operators_may_be_made_meanwhile(void) {
    run_job(&(struct job){.size = 1, .body = submit_while_operators_are_made});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(nothing_reads_the_output_of_a_failure),
        CASE(endless_keys_take_bounded_memory),
        CASE(used_once_keys_leave_the_heap_flat),
        CASE(a_used_once_key_can_be_named_while_its_request_is_held),
        CASE(a_disputed_or_reused_flag_changes_no_result),
        CASE(a_key_from_an_older_header_has_no_flags),
        CASE(idle_threads_end_and_start_again),
        CASE(a_traced_thread_outlasts_a_pause),
        CASE(operators_may_be_made_meanwhile)};
    return RUN_CASES(cases, argc, argv);
}

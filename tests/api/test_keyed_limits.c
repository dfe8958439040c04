/* What keyed operations do after a failure of one, with endless keys, and beside new operators. */
#include "support/keyed.h"
#include "support/process.h"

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
    static const struct test_case cases[] = {CASE(nothing_reads_the_output_of_a_failure),
                                             CASE(endless_keys_take_bounded_memory),
                                             CASE(operators_may_be_made_meanwhile)};
    return RUN_CASES(cases, argc, argv);
}

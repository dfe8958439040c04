/* Every algorithm's plans go through the checker, and keep the sizes that the algorithm is for. */
#include "algo/algorithm.h"
#include "plan/print.h"
#include "support/harness.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const bool is_sanitized = true;
#else
static const bool is_sanitized = false;
#endif

static bool has_plan_on_one_host(enum algorithm algorithm, enum kind kind) {
    return algo_has_plan(algorithm, kind) && !algorithm_table[algorithm]->needs_hosts;
}

static void prove(enum algorithm algorithm, enum kind kind, int rank_count, int root) {
    const struct plan_shape shape = {.kind = kind, .rank_count = rank_count, .root = root};
    CHECK_THAT(algo_check(algorithm, &shape) == RONDO_OK, "%s %s on %d ranks, root %d: %s",
               algo_name(algorithm), kind_table[kind].name, rank_count, root, rondo_last_error());
}

static void prove_with_roots(enum algorithm algorithm, enum kind kind, int rank_count) {
    const int every_root_up_to = 12;
    for (int root = 0; root < rank_count; root++) {
        const bool is_telling = root <= 1 || root == rank_count / 2 || root == rank_count - 1;
        if (root == 0 || (kind_table[kind].rooted != ROOTED_NOT &&
                          (is_telling || rank_count <= every_root_up_to))) {
            prove(algorithm, kind, rank_count, root);
        }
    }
}

static void small_rank_counts(void) {
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
            for (int ranks = 1; ranks <= 64 && has_plan_on_one_host(algorithm, kind); ranks++) {
                prove_with_roots(algorithm, kind, ranks);
            }
        }
    }
}

/* Proves each plan once, with a root that is neither first nor last. */
static void prove_large(int rank_count, bool (*is_wanted)(enum algorithm, enum kind)) {
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
            const bool is_borrowed = algorithm_table[algorithm]->build[kind] == one_shot_build;
            if (has_plan_on_one_host(algorithm, kind) && !is_borrowed &&
                is_wanted(algorithm, kind)) {
                const bool is_rooted = kind_table[kind].rooted != ROOTED_NOT;
                prove(algorithm, kind, rank_count, is_rooted ? rank_count / 3 : 0);
            }
        }
    }
}

static void large_rank_counts(void) {
    prove_large(101, algo_has_plan);
    if (!is_sanitized) {
        prove_large(257, algo_has_plan);
    }
}

/* All plans but those with a message for each pair of ranks, of which all-reduce is the sample. */
static bool is_affordable(enum algorithm algorithm, enum kind kind) {
    if (algorithm != ALGO_ONE_SHOT && algorithm != ALGO_DIRECT && algorithm != ALGO_RING) {
        return true;
    }
    if (algorithm == ALGO_ONE_SHOT && kind_table[kind].rooted != ROOTED_NOT) {
        return true;
    }
    return kind == KIND_ALL_REDUCE;
}

static void nearly_a_thousand_ranks(void) {
    if (is_sanitized) {
        test_skip("too slow under a sanitizer");
    }
    prove_large(999, is_affordable);
}

static struct plan build(enum algorithm algorithm, struct plan_shape shape) {
    struct plan plan;
    CHECK_EQUAL(algo_build(algorithm, &shape, &plan), RONDO_OK);
    return plan;
}

static void sends_meet_their_receives(void) {
    const enum algorithm algorithms[] = {ALGO_ONE_SHOT, ALGO_DIRECT, ALGO_MAPPED};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        struct plan plans[] = {
            build(algorithms[i],
                  (struct plan_shape){.kind = KIND_RECV, .rank_count = 2, .root = 1}),
            build(algorithms[i],
                  (struct plan_shape){.kind = KIND_SEND, .rank = 1, .rank_count = 2})};
        CHECK_THAT(plan_check(plans, 2, PLAN_ORDER_CONTRACT) == RONDO_OK, "%s", rondo_last_error());
        /* In place, the sender does all the work. */
        CHECK_EQUAL(plans[0].step_count, algorithms[i] == ALGO_MAPPED ? 0 : 1);
        CHECK_EQUAL(plans[1].step_count, 1);
        plan_free(&plans[0]);
        plan_free(&plans[1]);
    }
}

static int step_count(enum algorithm algorithm, enum kind kind, int rank_count) {
    struct plan plan =
        build(algorithm, (struct plan_shape){.kind = kind, .rank_count = rank_count});
    const int count = plan.step_count;
    plan_free(&plan);
    return count;
}

static void steps_are_fused(void) {
    CHECK_EQUAL(step_count(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 1), 1);
    CHECK_EQUAL(step_count(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 2), 2);
    CHECK_EQUAL(step_count(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 8), 2);
    CHECK_EQUAL(step_count(ALGO_DIRECT, KIND_ALL_REDUCE, 2), 3);
    CHECK_EQUAL(step_count(ALGO_DIRECT, KIND_ALL_REDUCE, 8), 7 + 1 + 7);
    CHECK_EQUAL(step_count(ALGO_RING, KIND_ALL_REDUCE, 8), 7 + 1 + 7);
    CHECK_EQUAL(step_count(ALGO_CHAIN, KIND_REDUCE, 8), 1);
}

static int most_links(enum algorithm algorithm, enum kind kind, int rank_count) {
    int most = 0;
    for (int rank = 0; rank < rank_count; rank++) {
        struct plan plan = build(
            algorithm, (struct plan_shape){.kind = kind, .rank = rank, .rank_count = rank_count});
        struct plan_summary summary;
        CHECK_EQUAL(plan_summarize(&plan, RONDO_INT32, 1, &summary), RONDO_OK);
        most = max_int(most, summary.local.links);
        plan_free(&plan);
    }
    return most;
}

/* 513 ranks are the hard case for binary blocks: a block of one beside a block of 512. */
static void links_stay_logarithmic(void) {
    const int rank_counts[] = {512, 513, 999};
    for (size_t i = 0; i < LENGTH(rank_counts); i++) {
        CHECK(most_links(ALGO_HALVING, KIND_ALL_REDUCE, rank_counts[i]) <= 11);
        CHECK(most_links(ALGO_HALVING, KIND_REDUCE_SCATTER, rank_counts[i]) <= 14);
        CHECK(most_links(ALGO_HALVING, KIND_ALL_GATHER, rank_counts[i]) <= 20);
        CHECK(most_links(ALGO_HALVING, KIND_BARRIER, rank_counts[i]) <= 20);
        CHECK(most_links(ALGO_TREE, KIND_ALL_REDUCE, rank_counts[i]) <= 10);
    }
}

static void a_missing_plan_is_an_error(void) {
    const struct plan_shape shape = {.kind = KIND_ALL_TO_ALL, .rank_count = 4};
    struct plan plan;
    CHECK_EQUAL(algo_build(ALGO_TREE, &shape, &plan), RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "tree algorithm has no plan for all_to_all");
    CHECK_EQUAL(algo_build(ALGO_RELAY, &shape, &plan), RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "relay algorithm needs ranks on several hosts");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(small_rank_counts),          CASE(large_rank_counts), CASE(nearly_a_thousand_ranks),
        CASE(sends_meet_their_receives),  CASE(steps_are_fused),   CASE(links_stay_logarithmic),
        CASE(a_missing_plan_is_an_error),
    };
    return RUN_CASES(cases, argc, argv);
}

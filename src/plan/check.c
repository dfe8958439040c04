#include "plan/checker.h"

#include <stdlib.h>

/* At least rank_count, which the contract's own expression needs. */
static int most_sources(const struct checker *checker) {
    int most = checker->rank_count;
    for (int rank = 0; rank < checker->rank_count; rank++) {
        const struct plan *plan = &checker->plans[rank];
        for (int i = 0; i < plan->step_count; i++) {
            most = plan->steps[i].source_count > most ? plan->steps[i].source_count : most;
        }
    }
    return most;
}

static rondo_status prepare_and_run(struct checker *checker) {
    const size_t source_count = (size_t)most_sources(checker);
    const int chunk_count = checker->plans[0].chunk_count;
    checker->sources = calloc(source_count, sizeof *checker->sources);
    checker->terms = calloc(source_count, sizeof *checker->terms);
    checker->first_results = calloc((size_t)chunk_count, sizeof *checker->first_results);
    if (checker->sources == NULL || checker->terms == NULL || checker->first_results == NULL) {
        return fail_no_memory("the plan checker");
    }
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        checker->first_results[chunk] = -1;
    }

    RETURN_IF_FAILED(expressions_init(&checker->expressions, checker->rank_count));
    for (int rank = 0; rank < checker->rank_count; rank++) {
        checker->terms[rank] = rank;
    }
    RETURN_IF_FAILED(
        expressions_combine(&checker->expressions, checker->terms, checker->rank_count));
    checker->contract = checker->terms[0];

    RETURN_IF_FAILED(memory_create(checker));
    return checker->plans[0].mapped ? run_mapped(checker) : run_over_links(checker);
}

rondo_status plan_check(const struct plan *plans, int rank_count, enum plan_order order) {
    RETURN_IF_FAILED(check_structure(plans, rank_count));

    struct checker checker = {.plans = plans, .rank_count = rank_count, .order = order};
    const rondo_status status = prepare_and_run(&checker);
    memory_free(&checker);
    expressions_free(&checker.expressions);
    free(checker.first_results);
    free(checker.terms);
    free(checker.sources);
    return status;
}

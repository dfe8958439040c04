#include "plan/checker.h"
#include "plan/print.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void checker_report(struct site site, const char *format, ...) {
    char text[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (site.step == WHOLE_PLAN) {
        status_report("rank %d: %s", site.rank, text);
    } else {
        status_report("rank %d, step %d: %s", site.rank, site.step, text);
    }
}

rondo_status checker_combine(struct checker *checker, struct site site, int offset,
                             struct symbol *outcome) {
    const struct plan *plan = &checker->plans[site.rank];
    const struct plan_step *step = step_at(checker, site);
    const int chunk = checker->sources[0].chunk;

    for (int i = 0; i < step->source_count; i++) {
        const struct symbol *symbol = &checker->sources[i];
        const enum form expected = plan_sources(plan, step)[i].form;
        if (symbol->form != expected) {
            return flaw(site, "source %d has the form %s, but is read as %s", i,
                        plan_form_name(symbol->form), plan_form_name(expected));
        }
        if (symbol->tile != site.tile) {
            return flaw(site, "source %d holds tile %d, but the step is at tile %d", i,
                        symbol->tile, site.tile);
        }
        if (symbol->chunk != chunk) {
            return flaw(site, "combines chunk %d with chunk %d", chunk, symbol->chunk);
        }
        checker->terms[i] = symbol->expression;
    }
    if (plan_splits_count(plan->shape.kind) && chunk != step->chunk + offset) {
        return flaw(site, "works on chunk %d with the length of chunk %d", chunk,
                    step->chunk + offset);
    }

    RETURN_IF_FAILED(
        expressions_combine(&checker->expressions, checker->terms, step->source_count));
    *outcome = (struct symbol){.expression = checker->terms[0],
                               .chunk = chunk,
                               .tile = site.tile,
                               .form = plan_destinations(plan, step)->form};
    return RONDO_OK;
}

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

/* Runs mapped plans. All steps run at once, so no order among them may matter. */
#include "plan/checker.h"

#include <stdlib.h>

/* For each rank and each chunk of its output, the step that writes it. */
static struct site *writer_of(const struct checker *checker, struct site *writers, int rank,
                              int chunk) {
    return &writers[(size_t)rank * (size_t)checker->plans[0].chunk_count + (size_t)chunk];
}

static rondo_status run_step(struct checker *checker, struct site site, struct site *writers) {
    const struct plan *plan = &checker->plans[site.rank];
    const struct plan_step *step = step_at(checker, site);
    for (int i = 0; i < step->source_count; i++) {
        RETURN_IF_FAILED(
            memory_read(checker, site, &plan_sources(plan, step)[i], 0, &checker->sources[i]));
    }
    struct symbol outcome;
    RETURN_IF_FAILED(checker_combine(checker, site, 0, &outcome));
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &plan_destinations(plan, step)[i];
        RETURN_IF_FAILED(memory_write(checker, site, destination, 0, outcome));
        *writer_of(checker, writers, destination->peer, destination->chunk) = site;
    }
    return RONDO_OK;
}

/* In place, only the step that overwrites a chunk of an input may read it. */
static rondo_status check_race(struct checker *checker, struct site site, struct site *writers) {
    const struct plan_step *step = step_at(checker, site);
    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(&checker->plans[site.rank], step)[i];
        const int alias = memory_alias_of_input(&checker->plans[source->peer], source->chunk);
        if (alias < 0) {
            continue;
        }
        const struct site *writer = writer_of(checker, writers, source->peer, alias);
        if (writer->rank != site.rank || writer->step != site.step) {
            return flaw(site, "in place, reads rank %d's input chunk %d while rank %d writes it",
                        source->peer, source->chunk, writer->rank);
        }
    }
    return RONDO_OK;
}

static rondo_status for_each_step(struct checker *checker, struct site *writers,
                                  rondo_status (*visit)(struct checker *, struct site,
                                                        struct site *)) {
    for (int rank = 0; rank < checker->rank_count; rank++) {
        for (int step = 0; step < checker->plans[rank].step_count; step++) {
            RETURN_IF_FAILED(visit(checker, (struct site){.rank = rank, .step = step}, writers));
        }
    }
    return RONDO_OK;
}

static rondo_status run(struct checker *checker, struct site *writers) {
    RETURN_IF_FAILED(for_each_step(checker, writers, run_step));
    for (int rank = 0; rank < checker->rank_count; rank++) {
        RETURN_IF_FAILED(memory_check_complete(checker, rank, 0));
    }
    return for_each_step(checker, writers, check_race);
}

rondo_status run_mapped(struct checker *checker) {
    const size_t count = (size_t)checker->rank_count * (size_t)checker->plans[0].chunk_count;
    struct site *writers = calloc(count, sizeof *writers);
    if (writers == NULL) {
        return fail_no_memory("the plan checker");
    }
    const rondo_status status = run(checker, writers);
    free(writers);
    return status;
}

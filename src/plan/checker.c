/*
 * The ranks' buffers. One run covers both placements: symbols move as they do out of place, and a
 * read of the input is refused if, in place, the output would have changed it by then.
 */
#include "plan/checker.h"
#include "plan/print.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    EXPRESSION_TEXT_BYTES = 200
};

/* One chunk of the output or the scratch, for one tile of the batch. */
struct cell {
    struct symbol symbol;
    int written_in_round; /* plus 1, so that 0 is never */
};

struct rank_memory {
    struct cell *output;
    struct cell *scratch;
};

static struct cell *create_cells(int chunk_count) {
    /* One more, since calloc may give NULL for nothing. */
    return calloc((size_t)chunk_count * PLAN_BATCH_TILES + 1, sizeof(struct cell));
}

rondo_status memory_create(struct checker *checker) {
    checker->memories = calloc((size_t)checker->rank_count, sizeof *checker->memories);
    if (checker->memories == NULL) {
        return fail_no_memory("the plan checker");
    }
    for (int rank = 0; rank < checker->rank_count; rank++) {
        struct rank_memory *memory = &checker->memories[rank];
        memory->output = create_cells(plan_output_chunks(&checker->plans[rank]));
        memory->scratch = create_cells(checker->plans[rank].scratch_chunks);
        if (memory->output == NULL || memory->scratch == NULL) {
            return fail_no_memory("the plan checker");
        }
    }
    return RONDO_OK;
}

void memory_free(struct checker *checker) {
    for (int rank = 0; checker->memories != NULL && rank < checker->rank_count; rank++) {
        free(checker->memories[rank].output);
        free(checker->memories[rank].scratch);
    }
    free(checker->memories);
}

int memory_alias_of_input(const struct plan *plan, int chunk) {
    const struct kind_info *kind = &kind_table[plan->shape.kind];
    if (plan_output_chunks(plan) == 0) {
        return -1;
    }
    if (plan->shape.kind == KIND_ALL_TO_ALL) {
        return plan->mapped ? -1 : chunk;
    }
    if (kind->input == EXTENT_COUNT_PER_RANK) {
        return chunk == plan->shape.rank ? 0 : -1;
    }
    return kind->output == EXTENT_COUNT_PER_RANK ? plan->shape.rank : chunk;
}

static struct cell *cell_of(struct cell *cells, int chunk, int tile) {
    return &cells[chunk * PLAN_BATCH_TILES + tile % PLAN_BATCH_TILES];
}

static bool is_written(const struct cell *cell, int tile) {
    return cell->written_in_round != 0 && cell->symbol.tile == tile;
}

static rondo_status read_input(const struct checker *checker, struct site site, int chunk) {
    const int alias = memory_alias_of_input(&checker->plans[site.rank], chunk);
    if (alias < 0) {
        return RONDO_OK;
    }
    /* An input that is only copied to the output stays as it was. */
    const struct cell *cell = cell_of(checker->memories[site.rank].output, alias, site.tile);
    const bool is_own_input =
        cell->symbol.form == FORM_INPUT && cell->symbol.expression == site.rank;
    if (is_written(cell, site.tile) && !is_own_input) {
        return flaw(site, "in place, reads input chunk %d after the output has overwritten it",
                    chunk);
    }
    return RONDO_OK;
}

rondo_status memory_read(struct checker *checker, struct site site,
                         const struct plan_operand *source, int offset, struct symbol *symbol) {
    const int chunk = source->chunk + offset;
    if (source->place == PLACE_PEER_INPUT) {
        *symbol = (struct symbol){source->peer, chunk, site.tile, FORM_INPUT};
        return RONDO_OK;
    }
    if (source->place == PLACE_INPUT) {
        *symbol = (struct symbol){site.rank, chunk, site.tile, FORM_INPUT};
        return read_input(checker, site, chunk);
    }

    const struct rank_memory *memory = &checker->memories[site.rank];
    const bool is_scratch = source->place == PLACE_SCRATCH;
    const char *name = is_scratch ? "scratch" : "output";
    const struct cell *cell =
        cell_of(is_scratch ? memory->scratch : memory->output, chunk, site.tile);
    if (!is_written(cell, site.tile)) {
        return flaw(site, "reads %s chunk %d before it is written", name, chunk);
    }
    if (cell->written_in_round == step_at(checker, site)->round + 1) {
        return flaw(site, "reads %s chunk %d in the round that writes it", name, chunk);
    }
    *symbol = cell->symbol;
    return RONDO_OK;
}

/* What the collective promises for a chunk of a rank's output. */
static struct symbol promised(const struct checker *checker, int rank, int chunk) {
    const struct plan_shape *shape = &checker->plans[rank].shape;
    const struct kind_info *kind = &kind_table[shape->kind];
    struct symbol symbol = {.expression = shape->root, .chunk = chunk};
    if (kind->reduces) {
        symbol.expression = checker->contract;
    } else if (kind->output == EXTENT_COUNT_PER_RANK) {
        symbol = (struct symbol){.expression = chunk, .chunk = 0};
    }
    if (kind->input == EXTENT_COUNT_PER_RANK) {
        symbol.chunk = rank;
    }
    return symbol;
}

/* The first rank to finish a chunk settles its order, so that all get the same NaN. */
static rondo_status settle_order(struct checker *checker, struct site site, struct symbol symbol) {
    if (checker->first_results[symbol.chunk] >= 0) {
        return RONDO_OK;
    }
    const struct expression_census census =
        expressions_census(&checker->expressions, symbol.expression);
    if (census.missing >= 0) {
        return flaw(site, "the result for chunk %d lacks rank %d", symbol.chunk, census.missing);
    }
    if (census.repeated >= 0) {
        return flaw(site, "the result for chunk %d has rank %d twice", symbol.chunk,
                    census.repeated);
    }
    checker->first_results[symbol.chunk] = symbol.expression;
    return RONDO_OK;
}

static rondo_status check_output(struct checker *checker, struct site site, int rank, int chunk,
                                 struct symbol symbol) {
    struct symbol wanted = promised(checker, rank, chunk);
    if (symbol.chunk != wanted.chunk) {
        return flaw(site, "rank %d's output chunk %d is made of input chunk %d, not %d", rank,
                    chunk, symbol.chunk, wanted.chunk);
    }
    if (symbol.form == FORM_RESULT && checker->order == PLAN_ORDER_ANY) {
        RETURN_IF_FAILED(settle_order(checker, site, symbol));
        wanted.expression = checker->first_results[symbol.chunk];
    }
    if (symbol.expression != wanted.expression) {
        char got_text[EXPRESSION_TEXT_BYTES];
        char wanted_text[EXPRESSION_TEXT_BYTES];
        expressions_format(&checker->expressions, symbol.expression, got_text, sizeof got_text);
        expressions_format(&checker->expressions, wanted.expression, wanted_text,
                           sizeof wanted_text);
        return flaw(site, "rank %d's output chunk %d is %s, not %s", rank, chunk, got_text,
                    wanted_text);
    }
    return RONDO_OK;
}

rondo_status memory_write(struct checker *checker, struct site site,
                          const struct plan_operand *destination, int offset,
                          struct symbol symbol) {
    const int rank = destination->place == PLACE_PEER_OUTPUT ? destination->peer : site.rank;
    const int chunk = destination->chunk + offset;
    const struct rank_memory *memory = &checker->memories[rank];
    const bool is_scratch = destination->place == PLACE_SCRATCH;
    struct cell *cell = cell_of(is_scratch ? memory->scratch : memory->output, chunk, site.tile);

    if (!is_scratch) {
        if (is_written(cell, site.tile)) {
            return flaw(site, "rank %d's output chunk %d is written twice", rank, chunk);
        }
        RETURN_IF_FAILED(check_output(checker, site, rank, chunk, symbol));
    }
    *cell = (struct cell){symbol, step_at(checker, site)->round + 1};
    return RONDO_OK;
}

rondo_status memory_check_complete(const struct checker *checker, int rank, int tile) {
    const int chunk_count = plan_output_chunks(&checker->plans[rank]);
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        if (!is_written(cell_of(checker->memories[rank].output, chunk, tile), tile)) {
            const struct site site = {.rank = rank, .step = WHOLE_PLAN};
            return flaw(site, "output chunk %d is never written", chunk);
        }
    }
    return RONDO_OK;
}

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

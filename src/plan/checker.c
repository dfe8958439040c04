/*
 * The ranks' buffers. One run covers both placements: symbols move as they do out of place, and a
 * read of the input is refused if, in place, the output would have changed it by then.
 */
#include "plan/checker.h"
#include "plan/print.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Expressions ---- */

struct expression_node {
    int left;
    int right;
    int traversal; /* the latest of expressions_coverage that came here */
};

static rondo_status grow(struct expressions *expressions, int capacity) {
    struct expression_node *nodes =
        reallocarray(expressions->nodes, (size_t)capacity, sizeof *nodes);
    expressions->nodes = nodes ? nodes : expressions->nodes;
    free(expressions->stack);
    expressions->stack = calloc((size_t)capacity + 1, sizeof *expressions->stack);
    if (!nodes || !expressions->stack) {
        return fail_no_memory("the plan checker");
    }
    memset(nodes + expressions->capacity, 0,
           (size_t)(capacity - expressions->capacity) * sizeof *nodes);
    expressions->capacity = capacity;
    return RONDO_OK;
}

rondo_status expressions_init(struct expressions *expressions, int rank_count) {
    *expressions = (struct expressions){.rank_count = rank_count, .count = rank_count};
    return grow(expressions, 2 * rank_count);
}

void expressions_free(struct expressions *expressions) {
    free(expressions->nodes);
    free(expressions->stack);
    hash_table_free(&expressions->by_operands);
}

/* The table holds numbers in place of pointers. None is 0, since expression 0 is an input. */
static rondo_status combine_two(struct expressions *expressions, int *left, int right) {
    const uint64_t operands = (uint64_t)*left << 32 | (uint64_t)right;
    intptr_t number = (intptr_t)hash_table_find(&expressions->by_operands, operands, NULL, NULL);
    if (number == 0) {
        if (expressions->count == expressions->capacity) {
            RETURN_IF_FAILED(grow(expressions, 2 * expressions->capacity));
        }
        number = expressions->count++;
        expressions->nodes[number] = (struct expression_node){.left = *left, .right = right};
        if (!hash_table_add(&expressions->by_operands, operands, (void *)number)) {
            return fail_no_memory("the plan checker");
        }
    }
    *left = (int)number;
    return RONDO_OK;
}

/* Pairing neighbours from the bottom up gives the tree that the contract splits from the top. */
rondo_status expressions_combine(struct expressions *expressions, int *terms, int count) {
    for (int distance = 1; distance < count; distance *= 2) {
        for (int i = 0; i + distance < count; i += 2 * distance) {
            RETURN_IF_FAILED(combine_two(expressions, &terms[i], terms[i + distance]));
        }
    }
    return RONDO_OK;
}

static int leftmost_rank(const struct expressions *expressions, int expression) {
    while (expression >= expressions->rank_count) {
        expression = expressions->nodes[expression].left;
    }
    return expression;
}

struct coverage expressions_coverage(struct expressions *expressions, int expression) {
    struct coverage found = {.missing = -1, .repeated = -1};
    const int traversal = ++expressions->traversal;
    int depth = 0;
    expressions->stack[depth++] = expression;
    while (depth > 0) {
        const int next = expressions->stack[--depth];
        struct expression_node *node = &expressions->nodes[next];
        if (node->traversal == traversal) {
            found.repeated = found.repeated < 0 ? leftmost_rank(expressions, next) : found.repeated;
            continue;
        }
        node->traversal = traversal;
        if (next >= expressions->rank_count) {
            expressions->stack[depth++] = node->left;
            expressions->stack[depth++] = node->right;
        }
    }
    for (int rank = expressions->rank_count - 1; rank >= 0; rank--) {
        if (expressions->nodes[rank].traversal != traversal) {
            found.missing = rank;
        }
    }
    return found;
}

/* On the stack of things to print, beside expressions. */
enum {
    PRINT_PLUS = -1,
    PRINT_CLOSE = -2,
    PRINT_STACK = 1024
};

/* As "((x0 + x1) + x2)", cut short with "..." if need be. `size` is at least 4. */
static void expressions_format(const struct expressions *expressions, int expression, char *text,
                               size_t size) {
    int stack[PRINT_STACK] = {expression};
    int depth = 1;
    size_t used = 0;
    while (depth > 0 && depth + 3 <= PRINT_STACK && used < size) {
        const int next = stack[--depth];
        if (next == PRINT_PLUS || next == PRINT_CLOSE) {
            used += (size_t)snprintf(text + used, size - used, next == PRINT_PLUS ? " + " : ")");
        } else if (next < expressions->rank_count) {
            used += (size_t)snprintf(text + used, size - used, "x%d", next);
        } else {
            used += (size_t)snprintf(text + used, size - used, "(");
            stack[depth++] = PRINT_CLOSE;
            stack[depth++] = expressions->nodes[next].right;
            stack[depth++] = PRINT_PLUS;
            stack[depth++] = expressions->nodes[next].left;
        }
    }
    if (depth > 0 || used >= size) {
        const size_t latest = size - sizeof "...";
        memcpy(text + (used < latest ? used : latest), "...", sizeof "...");
    }
}

/* ---- Buffers ---- */

enum {
    EXPRESSION_TEXT_BYTES = 200
};

/* One chunk of the output or the scratch, for one tile of the batch. */
struct cell {
    struct symbol symbol;
    int writer;                   /* the rank */
    const struct plan_step *step; /* that wrote it, or NULL */
};

struct rank_memory {
    struct cell *output;
    struct cell *scratch; /* in the same allocation */
};

rondo_status memory_create(struct checker *checker) {
    checker->memories = calloc((size_t)checker->rank_count, sizeof *checker->memories);
    if (checker->memories == NULL) {
        return fail_no_memory("the plan checker");
    }
    for (int rank = 0; rank < checker->rank_count; rank++) {
        const size_t output = (size_t)plan_output_chunks(&checker->plans[rank]) * PLAN_BATCH_TILES;
        const size_t scratch = (size_t)checker->plans[rank].scratch_chunks * PLAN_BATCH_TILES;
        /* One more, since calloc may give NULL for nothing. */
        struct cell *cells = calloc(output + scratch + 1, sizeof *cells);
        if (cells == NULL) {
            return fail_no_memory("the plan checker");
        }
        checker->memories[rank] = (struct rank_memory){cells, cells + output};
    }
    return RONDO_OK;
}

void memory_free(struct checker *checker) {
    for (int rank = 0; checker->memories != NULL && rank < checker->rank_count; rank++) {
        free(checker->memories[rank].output);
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
    return cell->step && cell->symbol.tile == tile;
}

static rondo_status read_input(const struct checker *checker, struct location at, int chunk) {
    const int alias = memory_alias_of_input(&checker->plans[at.rank], chunk);
    if (alias < 0) {
        return RONDO_OK;
    }
    /* An input that is only copied to the output stays as it was. */
    const struct cell *cell = cell_of(checker->memories[at.rank].output, alias, at.tile);
    const bool is_own_input = cell->symbol.form == FORM_INPUT && cell->symbol.expression == at.rank;
    if (is_written(cell, at.tile) && !is_own_input) {
        return fail_at(at, "in place, reads input chunk %d after the output has overwritten it",
                       chunk);
    }
    return RONDO_OK;
}

rondo_status memory_read(struct checker *checker, struct location at,
                         const struct plan_operand *source, int offset, struct symbol *symbol) {
    const int chunk = source->chunk + offset;
    if (source->place == PLACE_PEER_INPUT) {
        *symbol = (struct symbol){source->peer, chunk, at.tile, FORM_INPUT};
        return RONDO_OK;
    }
    if (source->place == PLACE_INPUT) {
        *symbol = (struct symbol){at.rank, chunk, at.tile, FORM_INPUT};
        return read_input(checker, at, chunk);
    }

    const struct rank_memory *memory = &checker->memories[at.rank];
    const bool is_scratch = source->place == PLACE_SCRATCH;
    const char *name = is_scratch ? "scratch" : "output";
    const struct cell *cell =
        cell_of(is_scratch ? memory->scratch : memory->output, chunk, at.tile);
    if (!is_written(cell, at.tile)) {
        return fail_at(at, "reads %s chunk %d before it is written", name, chunk);
    }
    if (cell->step->round == step_at(checker, at)->round) {
        return fail_at(at, "reads %s chunk %d in the round that writes it", name, chunk);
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
static rondo_status settle_order(struct checker *checker, struct location at,
                                 struct symbol symbol) {
    if (checker->first_results[symbol.chunk] >= 0) {
        return RONDO_OK;
    }
    const struct coverage coverage = expressions_coverage(&checker->expressions, symbol.expression);
    if (coverage.missing >= 0) {
        return fail_at(at, "the result for chunk %d lacks rank %d", symbol.chunk, coverage.missing);
    }
    if (coverage.repeated >= 0) {
        return fail_at(at, "the result for chunk %d has rank %d twice", symbol.chunk,
                       coverage.repeated);
    }
    checker->first_results[symbol.chunk] = symbol.expression;
    return RONDO_OK;
}

static rondo_status check_output(struct checker *checker, struct location at, int rank, int chunk,
                                 struct symbol symbol) {
    struct symbol wanted = promised(checker, rank, chunk);
    if (symbol.chunk != wanted.chunk) {
        return fail_at(at, "rank %d's output chunk %d is made of input chunk %d, not %d", rank,
                       chunk, symbol.chunk, wanted.chunk);
    }
    if (symbol.form == FORM_RESULT && checker->order == PLAN_ORDER_ANY) {
        RETURN_IF_FAILED(settle_order(checker, at, symbol));
        wanted.expression = checker->first_results[symbol.chunk];
    }
    if (symbol.expression != wanted.expression) {
        char got_text[EXPRESSION_TEXT_BYTES];
        char wanted_text[EXPRESSION_TEXT_BYTES];
        expressions_format(&checker->expressions, symbol.expression, got_text, sizeof got_text);
        expressions_format(&checker->expressions, wanted.expression, wanted_text,
                           sizeof wanted_text);
        return fail_at(at, "rank %d's output chunk %d is %s, not %s", rank, chunk, got_text,
                       wanted_text);
    }
    return RONDO_OK;
}

rondo_status memory_write(struct checker *checker, struct location at,
                          const struct plan_operand *destination, int offset,
                          struct symbol symbol) {
    const int rank = destination->place == PLACE_PEER_OUTPUT ? destination->peer : at.rank;
    const int chunk = destination->chunk + offset;
    const struct rank_memory *memory = &checker->memories[rank];
    const bool is_scratch = destination->place == PLACE_SCRATCH;
    struct cell *cell = cell_of(is_scratch ? memory->scratch : memory->output, chunk, at.tile);

    if (!is_scratch) {
        if (is_written(cell, at.tile)) {
            return fail_at(at, "rank %d's output chunk %d is written twice", rank, chunk);
        }
        RETURN_IF_FAILED(check_output(checker, at, rank, chunk, symbol));
    }
    *cell = (struct cell){symbol, at.rank, step_at(checker, at)};
    return RONDO_OK;
}

rondo_status memory_check_complete(const struct checker *checker, int rank, int tile) {
    const int chunk_count = plan_output_chunks(&checker->plans[rank]);
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        if (!is_written(cell_of(checker->memories[rank].output, chunk, tile), tile)) {
            const struct location at = {.rank = rank, .step = WHOLE_PLAN};
            return fail_at(at, "output chunk %d is never written", chunk);
        }
    }
    return RONDO_OK;
}

rondo_status memory_check_race(const struct checker *checker, struct location at) {
    const struct plan_step *step = step_at(checker, at);
    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(&checker->plans[at.rank], step)[i];
        const int alias = memory_alias_of_input(&checker->plans[source->peer], source->chunk);
        const struct cell *cell =
            alias < 0 ? NULL : cell_of(checker->memories[source->peer].output, alias, 0);
        if (cell && cell->step != step) {
            return fail_at(at, "in place, reads rank %d's input chunk %d while rank %d writes it",
                           source->peer, source->chunk, cell->writer);
        }
    }
    return RONDO_OK;
}

void checker_report(struct location at, const char *format, ...) {
    char text[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (at.step == WHOLE_PLAN) {
        status_report("rank %d: %s", at.rank, text);
    } else {
        status_report("rank %d, step %d: %s", at.rank, at.step, text);
    }
}

rondo_status checker_combine(struct checker *checker, struct location at, int offset,
                             struct symbol *outcome) {
    const struct plan *plan = &checker->plans[at.rank];
    const struct plan_step *step = step_at(checker, at);
    const int chunk = checker->sources[0].chunk;

    for (int i = 0; i < step->source_count; i++) {
        const struct symbol *symbol = &checker->sources[i];
        const enum form expected = plan_sources(plan, step)[i].form;
        if (symbol->form != expected) {
            return fail_at(at, "source %d has the form %s, but is read as %s", i,
                           plan_form_name(symbol->form), plan_form_name(expected));
        }
        if (symbol->tile != at.tile) {
            return fail_at(at, "source %d holds tile %d, but the step is at tile %d", i,
                           symbol->tile, at.tile);
        }
        if (symbol->chunk != chunk) {
            return fail_at(at, "combines chunk %d with chunk %d", chunk, symbol->chunk);
        }
        checker->terms[i] = symbol->expression;
    }
    if (plan_splits_count(plan->shape.kind) && chunk != step->chunk + offset) {
        return fail_at(at, "works on chunk %d with the length of chunk %d", chunk,
                       step->chunk + offset);
    }

    RETURN_IF_FAILED(
        expressions_combine(&checker->expressions, checker->terms, step->source_count));
    *outcome = (struct symbol){.expression = checker->terms[0],
                               .chunk = chunk,
                               .tile = at.tile,
                               .form = plan_destinations(plan, step)->form};
    return RONDO_OK;
}

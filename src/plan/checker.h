/* What the parts of the checker share. */
#pragma once

#include "plan/plan.h"
#include "util/hash_table.h"
#include "util/status.h"

enum {
    WHOLE_PLAN = -1
};

/* Where a rank is in its plan. */
struct location {
    int rank;
    int step; /* or WHOLE_PLAN */
    int tile;
};

/* What one tile of one chunk holds. */
struct symbol {
    int expression;
    int chunk; /* of the inputs in the expression */
    int tile;
    enum form form;
};

/*
 * Expressions over the ranks' inputs. An expression is a number: below rank_count it is that rank's
 * input. Each is stored once, so equal expressions have equal numbers.
 */
struct expressions {
    int rank_count;
    int count;
    int capacity;
    struct expression_node *nodes;
    struct hash_table by_operands;
    int *stack;    /* for expressions_coverage */
    int traversal; /* counts its calls */
};

/* The lowest rank that an expression lacks, and one that it has more than once; -1 for none. */
struct coverage {
    int missing;
    int repeated;
};

struct checker {
    const struct plan *plans;
    int rank_count;
    enum plan_order order;
    struct expressions expressions;
    int contract;           /* the contract's expression over all ranks */
    int *first_results;     /* for each chunk, the expression that some rank has output; or -1 */
    struct symbol *sources; /* room for those of any step */
    int *terms;             /* likewise */
    struct rank_memory *memories;
};

/* Reports a fault of the plans, with its location in front. */
void checker_report(struct location at, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

#define fail_at(at, ...) (checker_report((at), __VA_ARGS__), RONDO_ERROR_INTERNAL)

static inline const struct plan_step *step_at(const struct checker *checker, struct location at) {
    return &checker->plans[at.rank].steps[at.step];
}

/* ---- check_structure.c: the rules that need no run. The other parts rely on them. ---- */

rondo_status check_structure(const struct plan *plans, int rank_count);

/* ---- checker.c: the ranks' buffers, and the expressions that they hold ---- */

/* Call expressions_free even if this fails. */
rondo_status expressions_init(struct expressions *expressions, int rank_count);
void expressions_free(struct expressions *expressions);

/* Combines `count` expressions in the contract's order, leaving the outcome in terms[0]. */
rondo_status expressions_combine(struct expressions *expressions, int *terms, int count);

struct coverage expressions_coverage(struct expressions *expressions, int expression);

rondo_status memory_create(struct checker *checker);
void memory_free(struct checker *checker);

/* The chunk of a rank's output that is this chunk of its input in place, or -1. */
int memory_alias_of_input(const struct plan *plan, int chunk);

/* These act on the chunk `offset` places into the operand's range, which is not a link. */
rondo_status memory_read(struct checker *checker, struct location at,
                         const struct plan_operand *source, int offset, struct symbol *symbol);
rondo_status memory_write(struct checker *checker, struct location at,
                          const struct plan_operand *destination, int offset, struct symbol symbol);

/* Whether the rank's whole output has been written for this tile. */
rondo_status memory_check_complete(const struct checker *checker, int rank, int tile);

/* After a mapped plan has run: in place, only the step that overwrites a chunk may read it. */
rondo_status memory_check_race(const struct checker *checker, struct location at);

/* What the step makes of `checker->sources`, for the chunk `offset` places into its range. */
rondo_status checker_combine(struct checker *checker, struct location at, int offset,
                             struct symbol *outcome);

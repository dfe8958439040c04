/*
 * Expressions over the ranks' inputs, for the checker. An expression is a number: below rank_count
 * it is that rank's input. Each is stored once, so equal expressions have equal numbers.
 */
#ifndef RONDO_PLAN_EXPRESSION_H
#define RONDO_PLAN_EXPRESSION_H

#include "rondo.h"
#include "util/hash_table.h"

#include <stddef.h>

struct expressions {
    int rank_count;
    int count;
    int capacity;
    struct expression_node *nodes;
    struct hash_table by_operands;
    int *stack; /* for a census */
    int census; /* the number of the latest one */
};

/* The lowest rank that an expression lacks, and one that it has more than once; -1 for none. */
struct expression_census {
    int missing;
    int repeated;
};

/* Call expressions_free even if this fails. */
rondo_status expressions_init(struct expressions *expressions, int rank_count);
void expressions_free(struct expressions *expressions);

/* Combines `count` expressions in the contract's order, leaving the outcome in terms[0]. */
rondo_status expressions_combine(struct expressions *expressions, int *terms, int count);

struct expression_census expressions_census(struct expressions *expressions, int expression);

/* As "((x0 + x1) + x2)", cut short with "..." if need be. `size` is at least 4. */
void expressions_format(const struct expressions *expressions, int expression, char *text,
                        size_t size);

#endif

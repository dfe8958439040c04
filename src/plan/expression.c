#include "plan/expression.h"

#include "util/status.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct expression_node {
    int left;
    int right;
    int census; /* the latest that came here */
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

struct expression_census expressions_census(struct expressions *expressions, int expression) {
    struct expression_census found = {.missing = -1, .repeated = -1};
    const int census = ++expressions->census;
    int depth = 0;
    expressions->stack[depth++] = expression;
    while (depth > 0) {
        const int next = expressions->stack[--depth];
        struct expression_node *node = &expressions->nodes[next];
        if (node->census == census) {
            found.repeated = found.repeated < 0 ? leftmost_rank(expressions, next) : found.repeated;
            continue;
        }
        node->census = census;
        if (next >= expressions->rank_count) {
            expressions->stack[depth++] = node->left;
            expressions->stack[depth++] = node->right;
        }
    }
    for (int rank = expressions->rank_count - 1; rank >= 0; rank--) {
        if (expressions->nodes[rank].census != census) {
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

void expressions_format(const struct expressions *expressions, int expression, char *text,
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

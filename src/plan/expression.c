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

enum {
    EMPTY_BUCKET = 0, /* expression 0 is an input, and inputs need no bucket */
    FIRST_CAPACITY = 64
};

static int *find_bucket(const struct expressions *expressions, int left, int right) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    const uint64_t hash = (((uint64_t)left * golden_ratio) + (uint64_t)right) * golden_ratio;
    const size_t mask = 2 * (size_t)expressions->capacity - 1;
    for (size_t i = hash >> 32;; i++) {
        int *bucket = &expressions->buckets[i & mask];
        const struct expression_node *node = &expressions->nodes[*bucket];
        if (*bucket == EMPTY_BUCKET || (node->left == left && node->right == right)) {
            return bucket;
        }
    }
}

static rondo_status grow(struct expressions *expressions, int capacity) {
    struct expressions old = *expressions;
    expressions->capacity = capacity;
    expressions->nodes = calloc((size_t)capacity, sizeof *expressions->nodes);
    expressions->buckets = calloc(2 * (size_t)capacity, sizeof *expressions->buckets);
    expressions->stack = calloc((size_t)capacity + 1, sizeof *expressions->stack);
    const bool allocated = expressions->nodes && expressions->buckets && expressions->stack;
    for (int i = old.rank_count; allocated && i < old.count; i++) {
        expressions->nodes[i] = old.nodes[i];
        *find_bucket(expressions, old.nodes[i].left, old.nodes[i].right) = i;
    }
    expressions_free(&old);
    return allocated ? RONDO_OK : fail_no_memory("the plan checker");
}

rondo_status expressions_init(struct expressions *expressions, int rank_count) {
    *expressions = (struct expressions){.rank_count = rank_count, .count = rank_count};
    int capacity = FIRST_CAPACITY;
    while (capacity < 2 * rank_count) {
        capacity *= 2;
    }
    return grow(expressions, capacity);
}

void expressions_free(struct expressions *expressions) {
    free(expressions->nodes);
    free(expressions->buckets);
    free(expressions->stack);
}

static rondo_status combine_two(struct expressions *expressions, int *left, int right) {
    if (expressions->count == expressions->capacity) {
        RETURN_IF_FAILED(grow(expressions, 2 * expressions->capacity));
    }
    int *bucket = find_bucket(expressions, *left, right);
    if (*bucket == EMPTY_BUCKET) {
        *bucket = expressions->count++;
        expressions->nodes[*bucket] = (struct expression_node){.left = *left, .right = right};
    }
    *left = *bucket;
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

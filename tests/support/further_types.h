/* The types and operators that NCCL lacks, against plain scalar code. */
#pragma once

#include "support/ranks.h"

enum {
    FURTHER_MOST_RANKS = 9
};

struct further_problem {
    rondo_type type;
    rondo_op op;
    int size;
    size_t count;
    char *inputs[FURTHER_MOST_RANKS];
    char *expected;
};

typedef void further_solver(const struct further_problem *problem, void *context);

void for_each_further_problem(int size, size_t count, further_solver *solve, void *context);

/* `name` says in a failure what gave the result. */
void check_further_result(const struct further_problem *problem, const char *name,
                          const char *result);

/* The least that a buffer needs. */
size_t further_alignment(rondo_type type);

/* Reduces, scatters and gathers with each of them, with `count` elements for each rank. */
void try_further_types(struct rank *rank, size_t count);

/* The bit contract's file of result hashes, and the jobs that must reproduce it. */
#pragma once

#include "support/ranks.h"

#include <stdio.h>

#define CONTRACT_FILE "tests/data/hashes.txt"

enum {
    CONTRACT_COUNT = 2070, /* every rank count divides it, so that reduce-scatter covers it too */
    CONTRACT_SIZE_COUNT = 4
};

extern const int contract_sizes[CONTRACT_SIZE_COUNT];

/* Writes the file's text, from the scalar reference alone. */
void contract_write(FILE *file);

/*
 * Runs a job whose body is contract_compute, or calls it. Every result must have the file's hash,
 * and all ranks must have the same bits, NaNs included.
 */
void contract_check(struct job job);

/* Every type with every operator, through each reducing collective. */
void contract_compute(struct rank *rank);

/* For nine ranks. Rounding to bfloat16 at each hop would lose the ones that meet the 256. */
void try_ones_beside_256(struct rank *rank);

/* The types and operators that NCCL lacks, against plain scalar code. */
#pragma once

#include "support/ranks.h"

/* Reduces, scatters and gathers with each of them, with `count` elements for each rank. */
void try_further_types(struct rank *rank, size_t count);

/* Bodies for a job's ranks that hold on the host and on a GPU alike. */
#pragma once

#include "support/trial.h"

uint64_t random_below(uint64_t *state, uint64_t limit);

/* Every kind of operation, at awkward counts, in place and not, with ranks aligned differently. */
void try_every_kind(struct rank *rank);

/* Every kind of operation, on `count` floats. */
void try_each_kind_once(struct rank *rank, size_t count);

/* Every type with every operator. */
void try_every_type(struct rank *rank);

/* Every kind on buffers of about `bytes`. */
void try_large(struct rank *rank, size_t bytes);

/* From each root in turn, out of place. On the host only: the input is read-only memory. */
void try_read_only_broadcasts(struct rank *rank);

/* `argument` points to a uint64_t seed, from which it draws groups of operations. */
void try_random_groups(struct rank *rank);

/* Sends and receives: their order, empty ones, and sides that group them differently. */
void try_transfers(struct rank *rank, size_t large_bytes);

/* All-gather and all-to-all with uneven counts. */
void try_uneven(struct rank *rank);

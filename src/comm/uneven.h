/* Collectives with uneven counts, for the keyed layer too. */
#ifndef RONDO_COMM_UNEVEN_H
#define RONDO_COMM_UNEVEN_H

#include "exec/operation.h"

/* One buffer, cut into a block for each rank. */
struct blocks {
    const char *name;
    const char *buffer;
    const size_t *counts;
    const size_t *offsets; /* NULL: packed in rank order */
    size_t packed_offset;
};

/* Call it for each rank in turn. A NULL buffer is left for the send or receive to refuse. */
rondo_status blocks_next(struct blocks *blocks, int rank, rondo_type type, char **block);

/* Refuses what a group would, of a send to each rank and then a receive from each. */
rondo_status uneven_check(const rondo_comm *comm, enum kind kind,
                          const struct operation *transfers);

#endif

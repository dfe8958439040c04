/*
 * Peers read a rank's device buffers in place, through mappings of its allocations.
 *
 * A rank posts an allocation on its board when it first sees it. Each peer's mapper thread maps it,
 * enters the address in the table that its kernels read, and answers. Until all have answered the
 * buffer is staged, so no stream ever waits for a mapper. When the allocation is freed, the owner's
 * mapper withdraws the post, and the peers drop their mappings.
 */
#ifndef RONDO_TRANSPORT_CUDA_MAPPINGS_H
#define RONDO_TRANSPORT_CUDA_MAPPINGS_H

#include "transport/cuda/peers.h"
#include "transport/cuda/pointer.h"

enum {
    NO_MAPPING = -1,
    ALL_PEERS = -1
};

struct mappings;

/* How much shared memory the boards take. */
size_t mappings_bytes(int rank_count);

/* `table` has GPU_MAPPINGS addresses for each rank. */
rondo_status mappings_open(struct mappings **mappings, const struct gpu_peers *peers, void *boards,
                           cu_address *table);
void mappings_close(struct mappings *mappings);

/* The mapping through which `peer` reaches the allocation. Waits up to `patience` for a new one. */
int mappings_share(struct mappings *mappings, const struct pointer_facts *facts, int peer,
                   int64_t patience);

#endif

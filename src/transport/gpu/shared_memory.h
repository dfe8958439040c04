/* Device memory that each rank of a host allocates, and that some of its peers write. */
#pragma once

#include "peers/deadline.h"
#include "transport/gpu/peers.h"

struct counted_allocation;

/* Ranks go by their local indices. It starts as zeros. */
struct shared_memory {
    size_t bytes;                     /* of this rank's, also while that is freed */
    uint64_t writers[GPU_MAX_RANKS];  /* of each rank's, a bit for each; set this rank's first */
    cu_address starts[GPU_MAX_RANKS]; /* where this rank's kernels find each, or 0 */
    struct counted_allocation *in_process[GPU_MAX_RANKS];
};

/* Allocates `bytes`, unless that is 0. The memory holds anything. */
rondo_status shared_memory_allocate(struct shared_memory *memory, const struct gpu_peers *peers);

/* Called by all ranks together. It maps what this rank may write, as far as the driver will. */
rondo_status shared_memory_exchange(struct shared_memory *memory, const struct gpu_peers *peers,
                                    struct deadline *deadline);

/* These two block as a free does (see deferred_free.h). They are safe with nothing to do. */
void shared_memory_unmap_peers(struct shared_memory *memory, const struct gpu_peers *peers);
void shared_memory_free(struct shared_memory *memory, const struct gpu_peers *peers);

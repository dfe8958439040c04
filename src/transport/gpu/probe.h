/*
 * The test of peer access. An IOMMU or a switch's ACS can drop or misdirect writes between GPUs
 * although the driver has mapped the memory. So each rank writes a pattern into its peers' inboxes,
 * and each of those looks for it.
 */
#pragma once

#include "transport/gpu/memory.h"
#include "transport/gpu/peer_access.h"

struct probe {
    struct pinned states;
    cu_stream writing; /* which may be stuck, so it serves nothing else */
    cu_stream checking;
};

struct probe_setup {
    cu_function kernel;
    const cu_address *own; /* inboxes, by peer */
    const cu_address *theirs;
    size_t inbox_bytes;
    cu_address allocation; /* that holds the inboxes on this rank's GPU */
    size_t allocation_bytes;
};

/*
 * Called by all ranks together. It tests the pairs that need it, zeroes the allocation, and makes
 * the ranks agree on the outcome. `probe` starts as zeros.
 */
rondo_status probe_run(struct probe *probe, const struct probe_setup *setup,
                       struct peer_access *access);

/* Only for a deferred free to call, before the inboxes go. Safe if it never ran. */
void probe_close(struct probe *probe);

/* The memory that a communicator takes for itself. */
#pragma once

#include "gpu/driver.h"
#include "topology/locality.h"

/* Host memory that this rank's kernels and streams can reach. */
struct pinned {
    void *memory; /* a mapping of its own, since the driver pins an address only once */
    size_t bytes;
    cu_address address;
};

/* Pins a part of a memory file, or fresh zeros if `file` is -1. */
rondo_status pinned_open(struct pinned *pinned, int file, size_t offset, size_t bytes);

/* Fresh zeros, on that NUMA node. */
rondo_status pinned_open_near(struct pinned *pinned, const struct locality *locality, size_t bytes);

/* Only for a deferred free to call. Safe if it was never opened. */
void pinned_close(struct pinned *pinned);

rondo_status device_memory_alloc(cu_address *address, size_t bytes);

/* These wait on a stream of their own, which can stand behind one of the program's that waits. */
rondo_status device_memory_clear(cu_address address, size_t bytes);
rondo_status device_memory_copy(cu_address to, cu_address from, size_t bytes);

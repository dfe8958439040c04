/*
 * The driver's virtual memory. It can be passed to another process as a file descriptor, and lives
 * until the last handle, descriptor and mapping of it are gone. No call here waits for a stream.
 */
#pragma once

#include "gpu/driver.h"

struct virtual_memory {
    cu_address address;
    size_t bytes;    /* whole granules */
    uint64_t handle; /* by which it is exported */
};

/* Allocations, and the addresses at which they are mapped, are multiples of it. */
cu_result virtual_memory_granule(int ordinal, size_t *bytes);

/* Other GPUs of this process that have peer access can reach it too. */
cu_result virtual_memory_create(struct virtual_memory *memory, int ordinal, size_t bytes);
void virtual_memory_destroy(const struct virtual_memory *memory);

cu_result virtual_memory_export(const struct virtual_memory *memory, int *file);

/* Maps all of it for one GPU. The mapping does not need the descriptor afterwards. */
cu_result virtual_memory_import(int file, size_t bytes, int ordinal, cu_address *address);
void virtual_memory_unmap(cu_address address, size_t bytes);

/* Likewise, at addresses that the caller has reserved. */
cu_result virtual_memory_import_at(int file, size_t bytes, int ordinal, cu_address address);

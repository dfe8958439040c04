/*
 * The driver's virtual memory. It can be passed to another process as a file descriptor, and lives
 * until the last handle, descriptor and mapping of it are gone. No call here waits for a stream.
 */
#pragma once

#include "gpu/driver.h"

#include <stdbool.h>

struct virtual_memory {
    cu_address address;
    size_t bytes;    /* whole granules */
    uint64_t handle; /* by which it is exported */
    bool is_empty;
};

/* Whether the GPU has any that can be exported. */
bool virtual_memory_is_supported(int ordinal);

/* Allocations, and the addresses at which they are mapped, are multiples of it. */
cu_result virtual_memory_granule(int ordinal, size_t *bytes);

cu_result virtual_memory_create(struct virtual_memory *memory, int ordinal, size_t bytes);
void virtual_memory_destroy(struct virtual_memory *memory);

/* Lets the other GPUs of this process reach it, if they have peer access. */
void virtual_memory_open_to_peers(const struct virtual_memory *memory, int owner);

/* The first frees the memory, and keeps its addresses. The second puts new memory there. */
void virtual_memory_empty(struct virtual_memory *memory);
cu_result virtual_memory_refill(struct virtual_memory *memory, int ordinal);

cu_result virtual_memory_export(const struct virtual_memory *memory, int *file);

/* Maps all of it for one GPU. The mapping does not need the descriptor afterwards. */
cu_result virtual_memory_import(int file, size_t bytes, int ordinal, cu_address *address);
void virtual_memory_unmap(cu_address address, size_t bytes);

/* Likewise, at addresses that the caller has reserved. */
cu_result virtual_memory_import_at(int file, size_t bytes, int ordinal, cu_address address);

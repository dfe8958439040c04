/* The memory that the driver knows in this process, and who may touch it. */
#pragma once

#include "sim/driver/context.h"

enum memory_kind {
    MEMORY_PLAIN,
    MEMORY_POOL,
    MEMORY_VIRTUAL,
    MEMORY_IMPORTED,
    /* The CPU may touch these. */
    MEMORY_MANAGED,
    MEMORY_PINNED,
    MEMORY_REGISTERED
};

struct region {
    cu_address start;
    size_t bytes;
    enum memory_kind kind;
    int place;
    cu_context context;            /* that made or opened it */
    uint64_t ordinals_with_access; /* to virtual memory */
    int handle_types;              /* by which that may be exported */
    struct allocation allocation;
    TAILQ_ENTRY(region) in_all;
};

/* It changes whenever a GPU comes to reach more or less. */
extern atomic_uint address_space_version;

/* These need the driver's lock. */
struct region *region_add(struct region region);
void region_remove(struct region *region);
struct region *region_at(cu_address address);

/* Why the context's GPU cannot reach the region, which may be NULL. NULL if it can. */
const char *why_out_of_reach(cu_context context, const struct region *region);

/* From now on only a thread that has called `allow_device_memory` can touch the pages. */
void keep_cpu_out(void *memory, size_t bytes);
void allow_device_memory(bool is_allowed);

/* Host memory from rondo_mem_alloc. Large allocations are memory files that peers can map. */
#pragma once

#include "rondo.h"
#include "util/util.h"

#include <stdbool.h>
#include <stdint.h>

enum {
    /* Each costs a descriptor. Further allocations are ordinary memory. */
    HEAP_SHARED_ALLOCATIONS = 128
};

/* Less than this is faster to copy than to share, and fits in a link, so a send need not wait. */
#define HEAP_SMALLEST_SHARED (512 * KIB)

struct shared_allocation {
    /* Never 0, and never used twice. Live ones differ modulo HEAP_SHARED_ALLOCATIONS. */
    uint64_t number;
    char *base;
    size_t bytes;
    int file;
    bool is_from_malloc; /* its file is mapped over those pages */
};

/* Finds the shared allocation that holds all of a buffer. */
bool heap_find(const void *buffer, size_t bytes, struct shared_allocation *allocation);

/* Likewise, but a buffer that is all of a small allocation becomes shared. Nothing may write it. */
bool heap_share(void *buffer, size_t bytes, struct shared_allocation *allocation);

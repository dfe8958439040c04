/* What the driver knows of a buffer. */
#ifndef RONDO_GPU_POINTER_H
#define RONDO_GPU_POINTER_H

#include "gpu/driver.h"

#include <stdbool.h>

struct pointer_facts {
    bool is_known;      /* else it is pageable memory, or none at all */
    bool is_on_one_gpu; /* neither pinned host memory nor managed */
    bool is_plain;      /* from cuMemAlloc, so no other allocation continues it */
    int ordinal;        /* of that GPU */
    cu_address address; /* by which kernels reach it */
    cu_address allocation_start;
    size_t allocation_bytes;
};

cu_result pointer_examine(cu_address pointer, struct pointer_facts *facts);

#endif

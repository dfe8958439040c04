/* The kernels, loaded once for each context. */
#pragma once

#include "gpu/driver.h"

struct gpu_kernels {
    cu_function reduce;
    cu_function trays;
    cu_function move;
    cu_function copy;
    cu_function stamp;
    cu_function ferry;
};

/* `context` is current. It loads every kernel: a first launch would block on waiting streams. */
rondo_status gpu_kernels_load(cu_context context, struct gpu_kernels *kernels);

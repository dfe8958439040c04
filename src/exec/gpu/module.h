/* The kernels, loaded once for each context. */
#pragma once

#include "gpu/driver.h"

struct gpu_kernels {
    cu_function run;
    cu_function upload;
    cu_function probe;
    cu_function stamp;
    cu_function put;
    cu_function wait;
    cu_function land;
    cu_address landing_lock; /* as in a struct gpu_one_sided_rank */
    cu_address failures;     /* the context's count, as in a struct gpu_launch */
};

/* `context` is current. It loads every kernel: a first launch would block on waiting streams. */
rondo_status gpu_kernels_load(cu_context context, struct gpu_kernels *kernels);

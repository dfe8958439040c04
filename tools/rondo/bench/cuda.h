/* The benchmark's ranks on GPUs. Call cuda_driver_load first. */
#ifndef RONDO_BENCH_CUDA_H
#define RONDO_BENCH_CUDA_H

#include "rondo/bench/contender.h"

extern const struct device cuda_device;

/* The memory in use on the seat's GPU, by anyone, over the number of our ranks on it. */
double cuda_used_bytes_per_rank(const struct seat *seat, int rank_count);

#endif

/* The kernel that tests peer access. It never waits. transport/gpu/probe.c runs it. */
#pragma once

#include "transport/gpu/probe_protocol.h"

/* Each word differs from the others, so a write that lands in the wrong place is noticed. */
__device__ static uint64_t probe_pattern(uint64_t seed, unsigned thread) {
    const uint64_t large_odd_number = 0x9e3779b97f4a7c15;
    return (seed + thread) * large_odd_number;
}

/*
 * The words are spread over the whole inbox, since each page has a mapping of its own. Every thread
 * fences its write before the barrier, and the state is stored after it. So when the host sees that
 * state, each word has arrived unless it is lost.
 */
extern "C" __global__ void __launch_bounds__(PROBE_THREADS)
    ncclDevKernel_Rondo_probe(const __grid_constant__ probe_job job) {
    const probe_target &target = job.targets[blockIdx.x];
    if (!target.inbox) {
        return;
    }
    volatile uint32_t *state = reinterpret_cast<uint32_t *>(job.states) + blockIdx.x;
    if (threadIdx.x == 0) {
        *state = PROBE_STARTED;
        __threadfence_system();
    }
    __syncthreads();

    const uint64_t offset = job.inbox_bytes / PROBE_THREADS * threadIdx.x;
    uint64_t *word = reinterpret_cast<uint64_t *>(target.inbox + offset);
    const uint64_t pattern = probe_pattern(target.seed, threadIdx.x);
    bool is_wrong = false;
    if (job.step == PROBE_WRITE) {
        *word = pattern;
        __threadfence_system();
    } else {
        is_wrong = *word != pattern;
    }
    const bool has_failed = __syncthreads_or(is_wrong);
    if (threadIdx.x == 0) {
        *state = has_failed ? PROBE_FAILED : PROBE_PASSED;
    }
}

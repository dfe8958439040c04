/* The kernels' side of the log of stamps (see stamp_protocol.h). */
#pragma once

#include "exec/gpu/kernels/shared_words.cuh"
#include "exec/gpu/kernels/stamp_protocol.h"

/* It fills in the number and the time. */
__device__ inline void append_stamp(uint64_t log, uint64_t counter, gpu_stamp stamp) {
    stamp.time = gpu_time();
    const uint64_t number = atomicAdd(&at_address<unsigned long long>(counter), 1) + 1;
    gpu_stamp &place = at_address<stamp_log>(log).stamps[number % STAMP_LOG_LENGTH];
    copy_words(&place, &stamp, sizeof stamp);
    __threadfence_system();
    store_shared(place.number, number);
}

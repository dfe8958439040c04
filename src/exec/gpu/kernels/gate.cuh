/* The kernels' side of a gate (see protocol.h). */
#pragma once

#include "exec/gpu/kernels/protocol.h"
#include "exec/gpu/kernels/shared_words.cuh"

#undef NDEBUG
#include <assert.h>

/* Takes a gate's `released`. After a failed assertion, nothing more runs on the stream. */
__device__ __forceinline__ bool check_release(uint8_t released) {
    if (RARELY(released == GPU_RELEASED_TO_FAIL)) {
        assert(!"a Rondo operation failed, and its communicator was not aborted");
    }
    return released != GPU_NOT_RELEASED;
}

/* As a stream would. */
__device__ inline void wait_at_gate(const gpu_gate &gate) {
    uint32_t word;
    while (!(word = load_shared(reinterpret_cast<const uint32_t &>(gate)))) {
        __nanosleep(200);
    }
    check_release(word >> 8 * offsetof(gpu_gate, released));
}

/* Kernels with which test_simulator.c tries the simulator itself. */
#include "sim/cuda/on_cpu.cuh"

#include <assert.h>

extern "C" __global__ void copy_words(uint4 *to, const uint4 *from, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        __stcg(to + i, __ldcg(from + i));
    }
}

extern "C" __global__ void poll(const volatile unsigned *word, size_t times) {
    for (size_t i = 0; i < times; i++) {
        (void)*word;
    }
}

/* Each block says that it has come, and stays until the flag is set. */
extern "C" __global__ void occupy(unsigned *arrivals, const volatile unsigned *flag) {
    if (threadIdx.x == 0) {
        atomicAdd(arrivals, 1);
        while (!*flag) {
        }
    }
    __syncthreads();
}

/* The blocks' shared memory holds their values until every block has written its own. */
extern "C" __global__ void reverse_and_vote(unsigned *values, unsigned *votes, unsigned *arrivals) {
    __shared__ unsigned shared[1024];
    unsigned *own = values + blockIdx.x * blockDim.x;
    shared[threadIdx.x] = own[threadIdx.x];
    if (threadIdx.x == 0) {
        atomicAdd(arrivals, 1);
        while (*const_cast<volatile unsigned *>(arrivals) < gridDim.x) {
        }
    }
    __syncthreads();
    const unsigned value = shared[blockDim.x - 1 - threadIdx.x];
    own[threadIdx.x] = value;
    const unsigned ballot = __ballot_sync(~0U, value % 3 == 0);
    if (threadIdx.x % 32 == 0) {
        votes[(blockIdx.x * blockDim.x + threadIdx.x) / 32] = ballot;
    }
}

extern "C" __global__ void copy_struct(char *to, const char *from) {
    memcpy(to, from, 24);
}

/* Two blocks spin, in ways that are no volatile loads, until the third has run. */
extern "C" __global__ void spin_on_a_later_block(unsigned *flag) {
    if (blockIdx.x == 2) {
        *flag = 1;
    }
    while (blockIdx.x == 0 ? atomicAdd(flag, 0) == 0 : __ldcg(flag) == 0) {
        __threadfence();
    }
}

extern "C" __global__ void part_ways() {
    if (threadIdx.x == 0) {
        __syncwarp();
    } else {
        __syncthreads();
    }
}

extern "C" __global__ void require_zero(const unsigned *word) {
    assert(*word == 0);
}

SIM_KERNELS(SIM_KERNEL(copy_words), SIM_KERNEL(poll), SIM_KERNEL(occupy),
            SIM_KERNEL(reverse_and_vote), SIM_KERNEL(copy_struct),
            SIM_KERNEL(spin_on_a_later_block), SIM_KERNEL(part_ways), SIM_KERNEL(require_zero));

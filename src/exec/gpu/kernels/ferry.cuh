/* The ferry's kernel (see ferry_protocol.h). The whole block calls each function. */
#pragma once

#include "exec/gpu/kernels/channel.cuh"
#include "exec/gpu/kernels/ferry_protocol.h"

constexpr size_t largest_slice = 128 << 10;

__device__ inline size_t divide_up(size_t value, size_t divisor) {
    return (value + divisor - 1) / divisor;
}

/* About one slice for each block, within limits. */
__device__ inline void copy_rows(const ferry_copy &copy) {
    if (copy.row_count == 0) {
        return;
    }
    const size_t blocks_per_row = max(gridDim.x / copy.row_count, size_t(1));
    const size_t units = divide_up(divide_up(copy.row_bytes, blocks_per_row), FERRY_SMALLEST_SLICE);
    const size_t slice_bytes = min(max(units, size_t(1)) * FERRY_SMALLEST_SLICE, largest_slice);
    const size_t slices_per_row = divide_up(copy.row_bytes, slice_bytes);
    for (size_t index = blockIdx.x; index < slices_per_row * copy.row_count; index += gridDim.x) {
        const size_t row = index / slices_per_row;
        const size_t offset = (index - row * slices_per_row) * slice_bytes;
        copy_bytes(copy.to + row * copy.to_stride + offset,
                   copy.from + row * copy.from_stride + offset,
                   min(slice_bytes, copy.row_bytes - offset));
    }
}

/* A single thread calls this one. */
__device__ inline void hand_in_ticket(ferry_berth &berth, const ferry_job &job) {
    ferry_ticket ticket = job.ticket;
    for (uint32_t i = 0; i < job.scalar_bytes; i++) {
        const uint64_t byte = reinterpret_cast<const volatile uint8_t *>(job.scalar_address)[i];
        ticket.scalar |= byte << 8 * i;
    }
    berth.ticket = ticket;
    store_shared(berth.gate.open, 0);
}

/*
 * Once its stream is released the berth holds nothing of worth. The release may come while some
 * blocks are copying, so those count themselves out, and the last one fills the output.
 */
__device__ inline void fill_if_released(const ferry_job &job, bool is_released) {
    constexpr uint32_t one_released_block = 1 << 16;
    uint32_t &left_blocks = at_address<uint32_t>(job.left_blocks);
    bool fills = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        const uint32_t own = is_released ? 1 + one_released_block : 1;
        __threadfence();
        const uint32_t all = atomicAdd(&left_blocks, own) + own;
        if (all % one_released_block == gridDim.x) {
            store_shared(left_blocks, 0);
            fills = all >= one_released_block;
            __threadfence();
        }
    }
    if (__syncthreads_or(fills)) {
        fill_as_failed(job.output, job.output_bytes);
        if (threadIdx.x == 0) {
            atomicAdd(&at_address<uint32_t>(job.failures), 1U);
        }
    }
}

__device__ inline void run_ferry_job(const ferry_job &job) {
    ferry_berth &berth = at_address<ferry_berth>(job.berth);
    const bool is_released =
        __syncthreads_or(threadIdx.x == 0 && check_release(load_shared(berth.gate.released)));
    if (!is_released) {
        if (job.has_ticket && blockIdx.x == 0 && threadIdx.x == 0) {
            hand_in_ticket(berth, job);
        }
        const bool loads_first = blockIdx.x % 2; /* so that the bus is busy in both directions */
        copy_rows(loads_first ? job.load : job.unload);
        copy_rows(loads_first ? job.unload : job.load);
    }
    if (job.output_bytes > 0) {
        fill_if_released(job, is_released);
    }
}

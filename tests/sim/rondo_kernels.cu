/* The library's kernels as a module of the simulator. */
#include "sim/cuda/on_cpu.cuh"

#include "exec/gpu/kernels/kernels.cu"

SIM_KERNELS(SIM_KERNEL(ncclDevKernel_Rondo_reduce), SIM_KERNEL(ncclDevKernel_Rondo_move),
            SIM_KERNEL(ncclDevKernel_Rondo_trays), SIM_KERNEL(ncclDevKernel_Rondo_copy),
            SIM_KERNEL(ncclDevKernel_Rondo_ferry), SIM_KERNEL(ncclDevKernel_Rondo_stamp));

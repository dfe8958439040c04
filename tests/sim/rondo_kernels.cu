/* The library's kernels as a module of the simulator. */
#include "sim/cuda/on_cpu.cuh"

#include "exec/gpu/kernels/kernels.cu"

SIM_KERNELS(SIM_KERNEL(ncclDevKernel_Rondo_run), SIM_KERNEL(ncclDevKernel_Rondo_upload),
            SIM_KERNEL(ncclDevKernel_Rondo_probe), SIM_KERNEL(ncclDevKernel_Rondo_stamp),
            SIM_KERNEL(ncclDevKernel_Rondo_put), SIM_KERNEL(ncclDevKernel_Rondo_wait),
            SIM_KERNEL(ncclDevKernel_Rondo_land));

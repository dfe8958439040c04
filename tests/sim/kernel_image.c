/* In place of the library's own, so that a build without nvcc runs on the simulator too. */
#include "exec/gpu/kernels/kernel_image.h"
#include "sim/machine.h"

const struct kernel_image gpu_kernel_image = {"rondo_kernels.so", "the simulator", SIM_CUDA_MAJOR};

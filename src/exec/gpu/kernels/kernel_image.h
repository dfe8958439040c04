/* The kernels, embedded as a fat binary. Both functions give NULL in a build without CUDA. */
#ifndef RONDO_EXEC_GPU_KERNELS_KERNEL_IMAGE_H
#define RONDO_EXEC_GPU_KERNELS_KERNEL_IMAGE_H

const void *gpu_kernel_image(void);
const char *gpu_kernel_architectures(void);

#endif

/* The kernels, embedded as a fat binary. Both functions give NULL in a build without CUDA. */
#pragma once

const void *gpu_kernel_image(void);
const char *gpu_kernel_architectures(void);

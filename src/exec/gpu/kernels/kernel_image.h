/* The kernels, embedded as a fat binary. In a build without CUDA, every member is 0. */
#pragma once

extern const struct kernel_image {
    const void *data;
    const char *architectures;
    int cuda_major_version; /* of nvcc, which the driver's must reach */
} gpu_kernel_image;

/* Linked in place of the library's own, so that a build without nvcc can run on the mock. */
#include "exec/gpu/kernels/kernel_image.h"

const void *gpu_kernel_image(void) {
    return "";
}

const char *gpu_kernel_architectures(void) {
    return "the mock";
}

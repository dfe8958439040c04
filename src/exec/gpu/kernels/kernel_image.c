#include "exec/gpu/kernels/kernel_image.h"

#ifdef KERNEL_IMAGE_PATH
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "embedded_image:\n"
        ".incbin \"" KERNEL_IMAGE_PATH "\"\n"
        ".popsection\n");
extern const char embedded_image[] __attribute__((visibility("hidden")));
const struct kernel_image gpu_kernel_image = {embedded_image, KERNEL_ARCHITECTURES, NVCC_MAJOR};
#else
const struct kernel_image gpu_kernel_image = {0};
#endif

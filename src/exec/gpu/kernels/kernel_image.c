#include "exec/gpu/kernels/kernel_image.h"

#include <stddef.h>

#ifdef KERNEL_IMAGE_PATH
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "embedded_image:\n"
        ".incbin \"" KERNEL_IMAGE_PATH "\"\n"
        ".popsection\n");
extern const char embedded_image[] __attribute__((visibility("hidden")));
static const void *const image = embedded_image;
static const char *const architectures = KERNEL_ARCHITECTURES;
#else
static const void *const image = NULL;
static const char *const architectures = NULL;
#endif

const void *gpu_kernel_image(void) {
    return image;
}

const char *gpu_kernel_architectures(void) {
    return architectures;
}

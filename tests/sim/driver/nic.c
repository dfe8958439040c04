/* How a NIC reaches device memory. */
#include "sim/nic.h"

#include "sim/driver/address_space.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* It needs the driver's lock. */
static bool is_open_to_nics(cu_address start, size_t bytes) {
    const struct region *region = region_at(start);
    return region && (region->kind == MEMORY_PLAIN || region->kind == MEMORY_VIRTUAL) &&
           bytes <= region->start + region->bytes - start;
}

cu_result cuMemGetHandleForAddressRange(void *handle, cu_address address, size_t bytes,
                                        int handle_type, unsigned long long flags) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    if (getenv("SIM_NO_DMA_BUF")) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    const size_t page = (size_t)getpagesize();
    if (handle_type != CU_RANGE_DMA_BUFFER || flags != 0 || address % page != 0 ||
        bytes % page != 0 || !is_open_to_nics(address, bytes)) {
        return CU_ERROR_INVALID_VALUE;
    }
    const int file = memfd_create("rondo-sim-dma-buf", MFD_CLOEXEC);
    if (file < 0) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    const struct sim_dma_buffer contents = {address, bytes};
    if (write(file, &contents, sizeof contents) != sizeof contents) {
        sim_fail("cannot export memory");
    }
    *(int *)handle = file;
    return CU_SUCCESS;
}

void sim_dma(void *to, const void *from, size_t bytes) {
    LOCK_DRIVER();
    if (!is_open_to_nics((uintptr_t)to, bytes) && !is_open_to_nics((uintptr_t)from, bytes)) {
        sim_fail("a NIC copied %zu bytes from %p to %p, and neither is device memory", bytes, from,
                 to);
    }
    allow_device_memory(true);
    memcpy(to, from, bytes);
    allow_device_memory(false);
}

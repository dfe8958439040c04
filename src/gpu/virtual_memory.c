#include "gpu/virtual_memory.h"

#include "util/util.h"

_Static_assert(sizeof(struct cu_memory_properties) == 32, "the driver's layout");
_Static_assert(sizeof(struct cu_access) == 12, "the driver's layout");

static bool device_has(int ordinal, int attribute) {
    int value = 0;
    return cuda.device_attribute(&value, attribute, ordinal) == CU_SUCCESS && value != 0;
}

static cu_result give_access(cu_address address, size_t bytes, int ordinal) {
    const struct cu_access access = {.location = {CU_LOCATION_DEVICE, ordinal},
                                     .flags = CU_ACCESS_READ_WRITE};
    return cuda.virtual_set_access(address, bytes, &access, 1);
}

/* Enabling peer access has no effect on virtual memory. A GPU that is refused goes without. */
void virtual_memory_open_to_peers(const struct virtual_memory *memory, int owner) {
    int device_count = 0;
    cuda.device_count(&device_count);
    for (int ordinal = 0; ordinal < device_count; ordinal++) {
        int is_peer = 0;
        if (ordinal != owner && cuda.can_access_peer(&is_peer, ordinal, owner) == CU_SUCCESS &&
            is_peer) {
            give_access(memory->address, memory->bytes, ordinal);
        }
    }
}

void virtual_memory_unmap(cu_address address, size_t bytes) {
    cuda.virtual_unmap(address, bytes);
    cuda.address_free(address, bytes);
}

static cu_result map_at(uint64_t handle, size_t bytes, int ordinal, cu_address address) {
    cu_result result = cuda.virtual_map(address, bytes, 0, handle, 0);
    if (result != CU_SUCCESS) {
        return result;
    }
    result = give_access(address, bytes, ordinal);
    if (result != CU_SUCCESS) {
        cuda.virtual_unmap(address, bytes);
    }
    return result;
}

static struct cu_memory_properties properties_on(int ordinal) {
    return (struct cu_memory_properties){
        .type = CU_ALLOCATION_PINNED,
        .handle_types = CU_HANDLE_DESCRIPTOR,
        .location = {CU_LOCATION_DEVICE, ordinal},
        .is_rdma_capable = device_has(ordinal, CU_DEVICE_HAS_RDMA_ON_VIRTUAL_MEMORY)};
}

cu_result virtual_memory_granule(int ordinal, size_t *bytes) {
    const struct cu_memory_properties properties = properties_on(ordinal);
    return cuda.virtual_granularity(bytes, &properties, CU_GRANULARITY_RECOMMENDED);
}

cu_result virtual_memory_refill(struct virtual_memory *memory, int ordinal) {
    const struct cu_memory_properties properties = properties_on(ordinal);
    cu_result result = cuda.virtual_create(&memory->handle, memory->bytes, &properties, 0);
    if (result != CU_SUCCESS) {
        return result;
    }
    result = map_at(memory->handle, memory->bytes, ordinal, memory->address);
    memory->is_empty = result != CU_SUCCESS;
    if (memory->is_empty) {
        cuda.virtual_release(memory->handle);
    }
    return result;
}

void virtual_memory_empty(struct virtual_memory *memory) {
    if (!memory->is_empty) {
        cuda.virtual_unmap(memory->address, memory->bytes);
        cuda.virtual_release(memory->handle);
        memory->is_empty = true;
    }
}

bool virtual_memory_is_supported(int ordinal) {
    return device_has(ordinal, CU_DEVICE_HAS_VIRTUAL_MEMORY) &&
           device_has(ordinal, CU_DEVICE_EXPORTS_DESCRIPTORS);
}

cu_result virtual_memory_create(struct virtual_memory *memory, int ordinal, size_t bytes) {
    if (!virtual_memory_is_supported(ordinal)) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    size_t granule;
    cu_result result = virtual_memory_granule(ordinal, &granule);
    if (result != CU_SUCCESS) {
        return result;
    }
    struct virtual_memory made = {.bytes = round_up(bytes, granule)};
    result = cuda.address_reserve(&made.address, made.bytes, 0, 0, 0);
    if (result != CU_SUCCESS) {
        return result;
    }
    result = virtual_memory_refill(&made, ordinal);
    if (result != CU_SUCCESS) {
        cuda.address_free(made.address, made.bytes);
        return result;
    }
    *memory = made;
    return CU_SUCCESS;
}

void virtual_memory_destroy(struct virtual_memory *memory) {
    virtual_memory_empty(memory);
    cuda.address_free(memory->address, memory->bytes);
}

cu_result virtual_memory_export(const struct virtual_memory *memory, int *file) {
    return cuda.virtual_export(file, memory->handle, CU_HANDLE_DESCRIPTOR, 0);
}

/* The driver takes the descriptor itself in place of a pointer. */
cu_result virtual_memory_import_at(int file, size_t bytes, int ordinal, cu_address address) {
    uint64_t handle;
    cu_result result = cuda.virtual_import(&handle, (void *)(intptr_t)file, CU_HANDLE_DESCRIPTOR);
    if (result == CU_SUCCESS) {
        result = map_at(handle, bytes, ordinal, address);
        cuda.virtual_release(handle);
    }
    return result;
}

cu_result virtual_memory_import(int file, size_t bytes, int ordinal, cu_address *address) {
    cu_result result = cuda.address_reserve(address, bytes, 0, 0, 0);
    if (result != CU_SUCCESS) {
        return result;
    }
    result = virtual_memory_import_at(file, bytes, ordinal, *address);
    if (result != CU_SUCCESS) {
        cuda.address_free(*address, bytes);
    }
    return result;
}

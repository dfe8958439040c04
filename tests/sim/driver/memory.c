/* Every way to allocate, map and share memory. */
#include "sim/driver/address_space.h"
#include "sim/driver/graphs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    VIRTUAL_GRANULE = 2 << 20,
    POISON = 0xa7,
    POISONED_BYTES = 256 << 10 /* the rest stays sparse */
};

/* What a handle from cuMemCreate or cuIpcGetMemHandle stands for. */
struct shared_memory {
    struct allocation allocation;
    size_t bytes;
    int gpu;
    pid_t owner;
    int handle_types; /* by which it may be exported */
};

_Static_assert(sizeof(struct shared_memory) <= sizeof(cu_ipc_handle), "it fits the handle");

/* These calls may wait for the GPU, so a capture forbids them. */
static cu_result enter(cu_context *context) {
    RETURN_IF_ERROR(context_current(context));
    return check_allowed_during_capture();
}

/* ---- Device memory ---- */

/* New memory is not zeroed. */
static cu_result create(int gpu, size_t bytes, struct shared_memory *made) {
    *made = (struct shared_memory){.bytes = bytes, .gpu = gpu, .owner = getpid()};
    if (bytes == 0) {
        return CU_ERROR_INVALID_VALUE;
    }
    if (!machine_allocate(gpu, bytes, &made->allocation)) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    const size_t poisoned = MIN(bytes, POISONED_BYTES);
    munmap(memset(machine_map(made->allocation, poisoned, NULL), POISON, poisoned), poisoned);
    return CU_SUCCESS;
}

/* The region takes over a hold on the memory. */
static cu_address map(cu_context context, enum memory_kind kind, const struct shared_memory *memory,
                      cu_address fixed_address) {
    void *start = machine_map(memory->allocation, memory->bytes, cuda_pointer(fixed_address));
    keep_cpu_out(start, memory->bytes);
    region_add((struct region){.start = (uintptr_t)start,
                               .bytes = memory->bytes,
                               .kind = kind,
                               .place = memory->gpu,
                               .context = context,
                               .handle_types = memory->handle_types,
                               .allocation = memory->allocation});
    return (uintptr_t)start;
}

/* It needs the driver's lock. */
static void unmap(void *argument) {
    struct region *region = argument;
    if (region->kind != MEMORY_REGISTERED) {
        munmap(cuda_pointer(region->start), region->bytes);
    }
    if (region->place != SIM_HOST_MEMORY) {
        machine_let_go(region->allocation);
    }
    region_remove(region);
}

/* `kinds` has a bit for each that the call takes. As in CUDA, it waits for every stream. */
static cu_result release(cu_address address, unsigned kinds) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(enter(&context));
    RETURN_IF_ERROR(await_all_streams(context));
    struct region *region = region_at(address);
    if (!region || region->start != address || !(kinds >> region->kind & 1)) {
        return CU_ERROR_INVALID_VALUE;
    }
    unmap(region);
    return CU_SUCCESS;
}

cu_result cuMemAlloc_v2(cu_address *address, size_t bytes) {
    LOCK_DRIVER();
    cu_context context;
    struct shared_memory memory;
    RETURN_IF_ERROR(enter(&context));
    RETURN_IF_ERROR(create(context->gpu, bytes, &memory));
    *address = map(context, MEMORY_PLAIN, &memory, 0);
    return CU_SUCCESS;
}

cu_result cuMemFree_v2(cu_address address) {
    return release(address, 1 << MEMORY_PLAIN | 1 << MEMORY_POOL | 1 << MEMORY_MANAGED);
}

cu_result cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    *free_bytes = machine_free_bytes(context->gpu);
    *total_bytes = description->memory_bytes;
    return CU_SUCCESS;
}

/* ---- In the order of a stream ---- */

/* At once, which is in the order of any stream. What a graph allocates lasts as long as it does. */
cu_result cuMemAllocAsync(cu_address *address, size_t bytes, cu_stream stream) {
    cu_graph graph;
    struct region *region;
    {
        LOCK_DRIVER();
        struct shared_memory memory;
        RETURN_IF_ERROR(stream_find(&stream));
        RETURN_IF_ERROR(stream->context->error);
        RETURN_IF_ERROR(create(stream->context->gpu, bytes, &memory));
        *address = map(stream->context, MEMORY_POOL, &memory, 0);
        region = region_at(*address);
        graph = stream->capture;
    }
    if (!graph) {
        return CU_SUCCESS;
    }
    void *object;
    RETURN_IF_ERROR(cuUserObjectCreate(&object, region, unmap, 1, CU_USER_OBJECT_NO_SYNC));
    return cuGraphRetainUserObject(graph, object, 1, CU_USER_OBJECT_MOVE);
}

static void lock_and_unmap(void *region) {
    LOCK_DRIVER();
    unmap(region);
}

/* A graph spoils the contents instead. */
cu_result cuMemFreeAsync(cu_address address, cu_stream stream) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    struct region *region = region_at(address);
    if (!region || region->start != address || region->kind != MEMORY_POOL) {
        return CU_ERROR_INVALID_VALUE;
    }
    const struct work spoil = {.kind = COMMAND_FILL,
                               .to = address,
                               .value = POISON,
                               .value_bytes = 1,
                               .bytes = MIN(region->bytes, POISONED_BYTES)};
    const struct work call = {
        .kind = COMMAND_HOST_FUNCTION, .function = lock_and_unmap, .data = region};
    return enqueue(stream, stream->capture ? &spoil : &call, NULL);
}

/* ---- Between processes ---- */

cu_result cuIpcGetMemHandle(cu_ipc_handle *handle, cu_address address) {
    LOCK_DRIVER();
    const struct region *region = region_at(address);
    if (!region || region->kind != MEMORY_PLAIN) {
        return CU_ERROR_INVALID_VALUE;
    }
    const struct shared_memory memory = {.allocation = region->allocation,
                                         .bytes = region->bytes,
                                         .gpu = region->place,
                                         .owner = getpid()};
    *handle = (cu_ipc_handle){0};
    memcpy(handle, &memory, sizeof memory);
    return CU_SUCCESS;
}

cu_result cuIpcOpenMemHandle_v2(cu_address *address, cu_ipc_handle handle, unsigned flags) {
    LOCK_DRIVER();
    cu_context context;
    struct shared_memory memory;
    memcpy(&memory, &handle, sizeof memory);
    RETURN_IF_ERROR(enter(&context));
    if (memory.owner == getpid()) {
        return CU_ERROR_INVALID_CONTEXT;
    }
    if (!gpus_are_peers(context->gpu, memory.gpu) ||
        (memory.gpu != context->gpu && flags != CU_IPC_ENABLE_PEER_ACCESS)) {
        return CU_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    if (!machine_hold(memory.allocation)) {
        return CU_ERROR_INVALID_HANDLE;
    }
    *address = map(context, MEMORY_IMPORTED, &memory, 0);
    return CU_SUCCESS;
}

cu_result cuIpcCloseMemHandle(cu_address address) {
    return release(address, 1 << MEMORY_IMPORTED);
}

/* ---- Virtual memory. A mapping is of one whole handle. ---- */

static void *reserve(cu_address fixed_address, size_t bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (fixed_address ? MAP_FIXED : 0);
    return mmap(cuda_pointer(fixed_address), bytes, PROT_NONE, flags, -1, 0);
}

cu_result cuMemAddressReserve(cu_address *address, size_t bytes, size_t alignment, cu_address hint,
                              unsigned long long flags) {
    if (bytes % VIRTUAL_GRANULE != 0 || alignment != 0 || hint != 0 || flags != 0) {
        return CU_ERROR_INVALID_VALUE;
    }
    void *start = reserve(0, bytes);
    *address = (uintptr_t)start;
    return start == MAP_FAILED ? CU_ERROR_OUT_OF_MEMORY : CU_SUCCESS;
}

cu_result cuMemAddressFree(cu_address address, size_t bytes) {
    return munmap(cuda_pointer(address), bytes) == 0 ? CU_SUCCESS : CU_ERROR_INVALID_VALUE;
}

static bool are_valid(const struct cu_memory_properties *properties) {
    return properties->type == CU_ALLOCATION_PINNED &&
           properties->location.type == CU_LOCATION_DEVICE &&
           gpu_of_ordinal(properties->location.ordinal) >= 0;
}

cu_result cuMemGetAllocationGranularity(size_t *bytes,
                                        const struct cu_memory_properties *properties, int option) {
    (void)option;
    *bytes = VIRTUAL_GRANULE;
    return are_valid(properties) ? CU_SUCCESS : CU_ERROR_INVALID_VALUE;
}

static uint64_t new_handle(const struct shared_memory *memory) {
    return (uintptr_t)memcpy(allocate(sizeof *memory), memory, sizeof *memory);
}

cu_result cuMemCreate(uint64_t *handle, size_t bytes, const struct cu_memory_properties *properties,
                      unsigned long long flags) {
    LOCK_DRIVER();
    const int gpu = gpu_of_ordinal(properties->location.ordinal);
    if (!are_valid(properties) || bytes % VIRTUAL_GRANULE != 0 || flags != 0) {
        return CU_ERROR_INVALID_VALUE;
    }
    struct shared_memory memory;
    RETURN_IF_ERROR(create(gpu, bytes, &memory));
    memory.handle_types = properties->handle_types;
    *handle = new_handle(&memory);
    return CU_SUCCESS;
}

/* The descriptor is a file that holds what the handle stands for. */
cu_result cuMemExportToShareableHandle(void *shareable, uint64_t handle, int handle_type,
                                       unsigned long long flags) {
    const struct shared_memory *memory = cuda_pointer(handle);
    if (handle_type != CU_HANDLE_DESCRIPTOR || !(memory->handle_types & handle_type) ||
        flags != 0) {
        return CU_ERROR_INVALID_VALUE;
    }
    const int file = memfd_create("rondo-sim-export", MFD_CLOEXEC);
    if (file < 0) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    if (write(file, memory, sizeof *memory) != sizeof *memory) {
        sim_fail("cannot export memory");
    }
    *(int *)shareable = file;
    return CU_SUCCESS;
}

/* Unlike CUDA's, a descriptor does not keep its memory allocated, so this can come too late. */
cu_result cuMemImportFromShareableHandle(uint64_t *handle, void *shareable, int handle_type) {
    LOCK_DRIVER();
    struct shared_memory memory;
    if (handle_type != CU_HANDLE_DESCRIPTOR ||
        pread((int)(intptr_t)shareable, &memory, sizeof memory, 0) != sizeof memory ||
        !machine_hold(memory.allocation)) {
        return CU_ERROR_INVALID_VALUE;
    }
    *handle = new_handle(&memory);
    return CU_SUCCESS;
}

cu_result cuMemRetainAllocationHandle(uint64_t *handle, void *address) {
    LOCK_DRIVER();
    const struct region *region = region_at((uintptr_t)address);
    if (!region || region->kind != MEMORY_VIRTUAL || !machine_hold(region->allocation)) {
        return CU_ERROR_INVALID_VALUE;
    }
    *handle = new_handle(&(struct shared_memory){.allocation = region->allocation,
                                                 .bytes = region->bytes,
                                                 .gpu = region->place,
                                                 .owner = getpid(),
                                                 .handle_types = region->handle_types});
    return CU_SUCCESS;
}

cu_result cuMemRelease(uint64_t handle) {
    LOCK_DRIVER();
    struct shared_memory *memory = cuda_pointer(handle);
    machine_let_go(memory->allocation);
    free(memory);
    return CU_SUCCESS;
}

cu_result cuMemMap(cu_address address, size_t bytes, size_t offset, uint64_t handle,
                   unsigned long long flags) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    const struct shared_memory *memory = cuda_pointer(handle);
    if (bytes != memory->bytes || offset != 0 || flags != 0 || region_at(address) ||
        !machine_hold(memory->allocation)) {
        return CU_ERROR_INVALID_VALUE;
    }
    map(context, MEMORY_VIRTUAL, memory, address);
    return CU_SUCCESS;
}

static struct region *mapping_at(cu_address address, size_t bytes) {
    struct region *region = region_at(address);
    const bool is_whole = region && region->start == address && region->bytes == bytes;
    return is_whole && region->kind == MEMORY_VIRTUAL ? region : NULL;
}

cu_result cuMemSetAccess(cu_address address, size_t bytes, const struct cu_access *access,
                         size_t count) {
    LOCK_DRIVER();
    struct region *region = mapping_at(address, bytes);
    for (size_t i = 0; region && i < count; i++) {
        const int gpu = gpu_of_ordinal(access[i].location.ordinal);
        if (gpu < 0 || !gpus_are_peers(gpu, region->place)) {
            return CU_ERROR_INVALID_DEVICE;
        }
        const uint64_t bit = UINT64_C(1) << access[i].location.ordinal;
        region->ordinals_with_access &= ~bit;
        region->ordinals_with_access |= access[i].flags ? bit : 0;
        address_space_version++;
    }
    return region ? CU_SUCCESS : CU_ERROR_INVALID_VALUE;
}

/* It waits for no stream. */
cu_result cuMemUnmap(cu_address address, size_t bytes) {
    LOCK_DRIVER();
    struct region *region = mapping_at(address, bytes);
    if (!region) {
        return CU_ERROR_INVALID_VALUE;
    }
    reserve(address, bytes);
    machine_let_go(region->allocation);
    region_remove(region);
    return CU_SUCCESS;
}

/* ---- Host memory. Managed memory never moves from there. ---- */

static cu_result add_host_memory(enum memory_kind kind, void *memory, size_t bytes) {
    LOCK_DRIVER();
    cu_context context;
    RETURN_IF_ERROR(enter(&context));
    const cu_address start = (uintptr_t)memory;
    if (region_at(start) || region_at(start + bytes - 1)) {
        return CU_ERROR_ALREADY_REGISTERED;
    }
    region_add((struct region){.start = start,
                               .bytes = bytes,
                               .kind = kind,
                               .place = SIM_HOST_MEMORY,
                               .context = context});
    return CU_SUCCESS;
}

static cu_result allocate_on_host(enum memory_kind kind, void **memory, size_t bytes) {
    *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*memory == MAP_FAILED) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    const cu_result result = add_host_memory(kind, *memory, bytes);
    if (result != CU_SUCCESS) {
        munmap(*memory, bytes);
    }
    return result;
}

cu_result cuMemAllocManaged(cu_address *address, size_t bytes, unsigned flags) {
    (void)flags;
    void *memory;
    RETURN_IF_ERROR(allocate_on_host(MEMORY_MANAGED, &memory, bytes));
    *address = (uintptr_t)memory;
    return CU_SUCCESS;
}

cu_result cuMemAllocHost_v2(void **memory, size_t bytes) {
    return allocate_on_host(MEMORY_PINNED, memory, bytes);
}

cu_result cuMemFreeHost(void *memory) {
    return release((uintptr_t)memory, 1 << MEMORY_PINNED);
}

cu_result cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    (void)flags; /* with one address space, all of it is portable and mapped */
    return bytes > 0 ? add_host_memory(MEMORY_REGISTERED, memory, bytes) : CU_ERROR_INVALID_VALUE;
}

cu_result cuMemHostUnregister(void *memory) {
    const cu_result result = release((uintptr_t)memory, 1 << MEMORY_REGISTERED);
    return result == CU_ERROR_INVALID_VALUE ? CU_ERROR_NOT_REGISTERED : result;
}

cu_result cuMemHostGetDevicePointer_v2(cu_address *address, void *memory, unsigned flags) {
    LOCK_DRIVER();
    const struct region *region = region_at((uintptr_t)memory);
    *address = (uintptr_t)memory;
    return region && region->kind >= MEMORY_PINNED && flags == 0 ? CU_SUCCESS
                                                                 : CU_ERROR_INVALID_VALUE;
}

/* ---- Queries ---- */

cu_result cuDeviceCanAccessPeer(int *can_access, int device, int peer) {
    if (gpu_of_ordinal(device) < 0 || gpu_of_ordinal(peer) < 0) {
        return CU_ERROR_INVALID_DEVICE;
    }
    *can_access = device != peer && gpus_are_peers(gpu_of_ordinal(device), gpu_of_ordinal(peer));
    return CU_SUCCESS;
}

cu_result cuMemGetAddressRange_v2(cu_address *start, size_t *bytes, cu_address address) {
    LOCK_DRIVER();
    const struct region *region = region_at(address);
    if (!region) {
        return CU_ERROR_NOT_FOUND;
    }
    *start = region->start;
    *bytes = region->bytes;
    return CU_SUCCESS;
}

static void describe(const struct region *region, cu_address address, int attribute, void *value) {
    switch (attribute) {
    case CU_POINTER_CONTEXT:
        *(cu_context *)value =
            region->kind == MEMORY_POOL || region->kind == MEMORY_VIRTUAL ? NULL : region->context;
        break;
    case CU_POINTER_MEMORY_TYPE:
        *(unsigned *)value = region->kind >= MEMORY_PINNED ? CU_MEMORY_HOST : CU_MEMORY_DEVICE;
        break;
    case CU_POINTER_DEVICE_POINTER:
        *(cu_address *)value = address;
        break;
    case CU_POINTER_IS_MANAGED:
        *(unsigned *)value = region->kind == MEMORY_MANAGED;
        break;
    case CU_POINTER_DEVICE_ORDINAL:
        *(int *)value = region->context->ordinal;
        break;
    case CU_POINTER_IS_IPC_CAPABLE:
        *(unsigned *)value = region->kind == MEMORY_PLAIN;
        break;
    case CU_POINTER_RANGE_START:
        *(cu_address *)value = region->start;
        break;
    case CU_POINTER_RANGE_SIZE:
        *(size_t *)value = region->bytes;
        break;
    default:
        sim_fail("pointer attribute %d is not simulated", attribute);
    }
}

/* The values stay as they are for memory that the driver does not know. */
cu_result cuPointerGetAttributes(unsigned count, const int *attributes, void **values,
                                 cu_address address) {
    LOCK_DRIVER();
    const struct region *region = region_at(address);
    for (unsigned i = 0; region && i < count; i++) {
        describe(region, address, attributes[i], values[i]);
    }
    return CU_SUCCESS;
}

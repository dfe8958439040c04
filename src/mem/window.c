#include "mem/window.h"

#include "mem/gpu_heap.h"
#include "mem/heap.h"
#include "mem/window_records.h"
#include "util/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* A program may name a window without its communicator. This lock comes before the windows' own. */
static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, windows) all_on_devices = TAILQ_HEAD_INITIALIZER(all_on_devices);

static void release(struct remains *remains);

static struct window_part *own_part(const struct windows *windows, struct window *window) {
    return &window->parts[windows->peers->rank];
}

struct window *window_new(struct windows *windows, void *buffer, size_t bytes) {
    const int rank_count = windows->peers->rank_count;
    struct window *window = calloc(1, sizeof *window + (size_t)rank_count * sizeof *window->parts);
    if (!window) {
        return NULL;
    }
    window->remains.context = windows->device.context;
    window->remains.release = release;
    window->number = ++windows->latest_number;
    window->buffer = buffer;
    window->rank_count = rank_count;
    own_part(windows, window)->extent.bytes = bytes;
    own_part(windows, window)->address = windows_are_on_device(windows) ? NULL : buffer;
    return window;
}

/* ---- Host memory ---- */

static const char *export_from_host(const struct window *window, struct window_extent *extent,
                                    int *file) {
    struct shared_allocation allocation;
    if (!heap_share(window->buffer, extent->bytes, &allocation)) {
        return "it is not shareable memory from rondo_mem_alloc";
    }
    extent->offset = (size_t)(window->buffer - allocation.base);
    extent->allocation_bytes = allocation.bytes;
    *file = fcntl(allocation.file, F_DUPFD_CLOEXEC, 0);
    return *file < 0 ? "its process has run out of file descriptors" : NULL;
}

static const char *map_on_host(struct window_part *part, int file) {
    const size_t lead = part->extent.offset % (size_t)getpagesize();
    const size_t bytes = lead + part->extent.bytes;
    void *mapping;
    if (memory_file_map(file, part->extent.offset - lead, bytes, &mapping) != RONDO_OK) {
        return rondo_last_error();
    }
    part->mapping = mapping;
    part->mapping_bytes = bytes;
    part->address = part->mapping + lead;
    return NULL;
}

static void unmap_on_host(struct window_part *part) {
    if (part->mapping) {
        munmap(part->mapping, part->mapping_bytes);
        part->mapping = part->address = NULL;
    }
}

void window_unmap_peers(const struct windows *windows, struct window *window) {
    FOR_EACH_LOCAL_RANK(rank, windows->peers) {
        unmap_on_host(&window->parts[rank]);
    }
}

/* ---- Device memory. These run in the rank's context. ---- */

/* It is not from the heap, since freeing that waits for every stream. */
const char *window_allocate(struct windows *windows, struct window *window) {
    const size_t bytes = own_part(windows, window)->extent.bytes;
    const struct saved_context saved = context_enter(windows->device.context);
    const cu_result result = virtual_memory_create(&window->own, windows->device.ordinal, bytes);
    context_leave(saved);
    if (result != CU_SUCCESS) {
        return cuda_error_text(result);
    }
    window->buffer = cuda_pointer(window->own.address);
    return window_records_prepare_for_kernels(windows, window);
}

static const char *export_from_device(const struct windows *windows, struct window *window,
                                      int *file) {
    struct window_extent *extent = &own_part(windows, window)->extent;
    const cu_address buffer = cuda_address(window->buffer);
    struct virtual_memory memory = window->own;
    const char *trouble = memory.address ? NULL
                                         : gpu_heap_adopt(&windows->device, buffer, extent->bytes,
                                                          &memory, &window->adopted);
    if (trouble) {
        return trouble;
    }
    extent->offset = buffer - memory.address;
    extent->allocation_bytes = memory.bytes;
    return virtual_memory_export(&memory, file) == CU_SUCCESS
               ? NULL
               : "the driver cannot export its allocation as a file descriptor";
}

/* The driver maps only whole allocations, and the buffers in them must lie a stride apart. */
static const char *reserve_on_device(const struct windows *windows, struct window *window) {
    size_t granule;
    cu_result result = virtual_memory_granule(windows->device.ordinal, &granule);
    if (result != CU_SUCCESS) {
        return cuda_error_text(result);
    }
    size_t count = 0;
    size_t before = 0;
    size_t after = 0;
    FOR_EACH_LOCAL_RANK(rank, windows->peers) {
        const struct window_extent *extent = &window->parts[rank].extent;
        if (!windows_map_rank(windows, rank)) {
            continue;
        }
        if (extent->offset % granule != own_part(windows, window)->extent.offset % granule) {
            return "the ranks' buffers start at different offsets in their allocations";
        }
        count++;
        before = max_size(before, extent->offset);
        after = max_size(after, extent->allocation_bytes - extent->offset);
    }
    window->stride = round_up(before + after, WINDOW_STRIDE_UNIT);
    const size_t bytes = (count - 1) * window->stride + round_up(before + after, granule);
    result = cuda.address_reserve(&window->range, bytes, 0, 0, 0);
    if (result != CU_SUCCESS) {
        return cuda_error_text(result);
    }
    window->range_bytes = bytes;
    cu_address next = window->range + before;
    FOR_EACH_LOCAL_RANK(rank, windows->peers) {
        if (windows_map_rank(windows, rank)) {
            window->parts[rank].address = cuda_pointer(next);
            next += window->stride;
        }
    }
    return NULL;
}

static const char *map_on_device(const struct windows *windows, struct window_part *part,
                                 int file) {
    const cu_address start = cuda_address(part->address) - part->extent.offset;
    const size_t bytes = part->extent.allocation_bytes;
    const cu_result result = virtual_memory_import_at(file, bytes, windows->device.ordinal, start);
    if (result != CU_SUCCESS) {
        return cuda_error_text(result);
    }
    part->mapping = cuda_pointer(start);
    part->mapping_bytes = bytes;
    return NULL;
}

static void release(struct remains *remains) {
    struct window *window = (struct window *)remains;
    for (int rank = 0; rank < window->rank_count; rank++) {
        const struct window_part *part = &window->parts[rank];
        if (part->mapping) {
            cuda.virtual_unmap(cuda_address(part->mapping), part->mapping_bytes);
        }
    }
    if (window->range_bytes > 0) {
        cuda.address_free(window->range, window->range_bytes);
    }
    if (window->adopted) {
        gpu_heap_release(window->adopted);
    }
    if (window->own.address) {
        virtual_memory_destroy(&window->own);
    }
    free(window);
}

/* ---- Either kind ---- */

const char *window_export(const struct windows *windows, struct window *window, int *file) {
    *file = -1;
    if (!windows_are_on_device(windows)) {
        return export_from_host(window, &own_part(windows, window)->extent, file);
    }
    const struct saved_context saved = context_enter(windows->device.context);
    const char *trouble = export_from_device(windows, window, file);
    context_leave(saved);
    return trouble;
}

const char *window_reserve(const struct windows *windows, struct window *window) {
    if (!windows_are_on_device(windows)) {
        return NULL;
    }
    const struct saved_context saved = context_enter(windows->device.context);
    const char *trouble = reserve_on_device(windows, window);
    context_leave(saved);
    return trouble;
}

const char *window_map(const struct windows *windows, struct window *window, int rank, int file) {
    if (!windows_are_on_device(windows)) {
        return rank == windows->peers->rank ? NULL : map_on_host(&window->parts[rank], file);
    }
    const struct saved_context saved = context_enter(windows->device.context);
    const char *trouble = map_on_device(windows, &window->parts[rank], file);
    context_leave(saved);
    return trouble;
}

static bool insert(struct windows *windows, struct window *window) {
    if (!hash_table_add(&windows->by_number, window->number, window)) {
        return false;
    }
    if (!hash_table_add(&windows->by_handle, (uintptr_t)window->handle, window)) {
        hash_table_remove(&windows->by_number, window->number, window);
        return false;
    }
    atomic_fetch_add(&windows->device_bytes, window->own.bytes);
    return true;
}

static void set_listed(struct windows *windows, bool is_listed) {
    pthread_mutex_lock(&all_lock);
    if (is_listed) {
        TAILQ_INSERT_TAIL(&all_on_devices, windows, in_all);
    } else {
        TAILQ_REMOVE(&all_on_devices, windows, in_all);
    }
    windows->is_listed = is_listed;
    pthread_mutex_unlock(&all_lock);
}

const char *windows_add(struct windows *windows, struct window *window) {
    window->handle = (rondo_window *)window;
    const char *trouble =
        windows_are_on_device(windows) ? window_records_add(windows, window) : NULL;
    if (trouble) {
        return trouble;
    }
    if (windows_are_on_device(windows) && !windows->is_listed) {
        set_listed(windows, true);
    }
    pthread_mutex_lock(&windows->lock);
    const bool is_inserted = insert(windows, window);
    pthread_mutex_unlock(&windows->lock);
    if (!is_inserted && windows_are_on_device(windows)) {
        window_records_remove(windows, window);
    }
    return is_inserted ? NULL : "its process is out of memory";
}

static rondo_status find_address(const struct windows *windows, const struct window *window,
                                 int peer, bool is_in_team, size_t offset, void **address) {
    const int count = is_in_team ? windows->team_size : window->rank_count;
    if (peer < 0 || peer >= count) {
        return fail(RONDO_ERROR_ARGUMENT, "window_address: peer is %d, but must be from 0 to %d",
                    peer, count - 1);
    }
    const int rank = windows->peers->rank / count * count + peer;
    const struct window_part *part = &window->parts[rank];
    if (offset >= part->extent.bytes) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "window_address: offset is %zu, but the window has %zu bytes on rank %d",
                    offset, part->extent.bytes, rank);
    }
    if (!part->address && !peer_is_remote(windows->peers, rank)) {
        return fail(RONDO_ERROR_USAGE,
                    "window_address: rank %d is out of reach, since some GPUs of this host lack "
                    "peer access",
                    rank);
    }
    *address = part->address ? part->address + offset : NULL;
    return RONDO_OK;
}

rondo_status window_address(const rondo_window *handle, int peer, bool is_in_team, size_t offset,
                            void **address) {
    rondo_status status = RONDO_IN_PROGRESS;
    pthread_mutex_lock(&all_lock);
    for (struct windows *windows = TAILQ_FIRST(&all_on_devices);
         windows && status == RONDO_IN_PROGRESS; windows = TAILQ_NEXT(windows, in_all)) {
        pthread_mutex_lock(&windows->lock);
        const struct window *window = windows_find(windows, handle);
        if (window) {
            status = find_address(windows, window, peer, is_in_team, offset, address);
        }
        pthread_mutex_unlock(&windows->lock);
    }
    pthread_mutex_unlock(&all_lock);
    return status == RONDO_IN_PROGRESS
               ? fail(RONDO_ERROR_ARGUMENT, "window_address: %p is not a window on a GPU",
                      (const void *)handle)
               : status;
}

struct window *windows_remove(struct windows *windows, const rondo_window *handle) {
    pthread_mutex_lock(&windows->lock);
    struct window *window = windows_find(windows, handle);
    if (window) {
        hash_table_remove(&windows->by_handle, (uintptr_t)handle, window);
        hash_table_remove(&windows->by_number, window->number, window);
        atomic_fetch_sub(&windows->device_bytes, window->own.bytes);
    }
    pthread_mutex_unlock(&windows->lock);
    if (window && windows_are_on_device(windows)) {
        window_records_remove(windows, window);
    }
    return window;
}

/* The program may put other memory at that address as soon as this returns. */
static void disown(struct window *window) {
    if (window->adopted && !gpu_heap_disown(window->adopted)) {
        window->adopted = NULL;
    }
}

static void free_on_host(struct window *window) {
    for (int rank = 0; rank < window->rank_count; rank++) {
        unmap_on_host(&window->parts[rank]);
    }
    free(window);
}

void window_free(struct window *window) {
    if (window->remains.context) {
        disown(window);
        deferred_free_when_safe(&window->remains);
    } else {
        free_on_host(window);
    }
}

/*
 * This may be an abort, which must not wait in the driver. The records go first: freeing them waits
 * for the program's own kernels, which may still be using the windows.
 */
void windows_close(struct windows *windows) {
    if (windows->is_listed) {
        set_listed(windows, false);
    }
    window_records_close(windows);
    size_t cursor = 0;
    for (struct window *window; (window = hash_table_next(&windows->by_number, &cursor));) {
        if (window->remains.context) {
            disown(window);
            deferred_free_later(&window->remains);
        } else {
            free_on_host(window);
        }
    }
    hash_table_free(&windows->by_number);
    hash_table_free(&windows->by_handle);
}

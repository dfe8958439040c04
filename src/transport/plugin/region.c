#include "transport/plugin/region.h"

#include "util/log.h"
#include "util/util.h"

#include <sys/mman.h>
#include <unistd.h>

struct pages {
    char *start;
    size_t bytes;
};

static struct pages pages_of(const struct region *region) {
    const size_t page = (size_t)getpagesize();
    const size_t offset = (uintptr_t)region->start % page;
    return (struct pages){region->start - offset, round_up(offset + region->bytes, page)};
}

bool region_map(struct region *region, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        return false;
    }
    /* After a fork, copy-on-write would part this process from the pages that the NIC writes. */
    madvise(memory, bytes, MADV_DONTFORK);
    *region = (struct region){.start = memory, .bytes = bytes, .is_own = true};
    return true;
}

static void export_dma_buffer(struct region *region, cu_context context) {
    const struct pages pages = pages_of(region);
    const struct saved_context saved = context_enter(context);
    const cu_result result = cuda.range_export(&region->dma_buffer, cuda_address(pages.start),
                                               pages.bytes, CU_RANGE_DMA_BUFFER, 0);
    context_leave(saved);
    region->has_dma_buffer = result == CU_SUCCESS;
    if (result != CU_SUCCESS) {
        log_once(LOG_INFO, "device memory is registered by address: CUDA gives no dma-buf: %s",
                 cuda_error_text(result));
    }
}

struct region region_borrow(const struct plugin_instance *instance, char *start, size_t bytes,
                            bool is_on_device) {
    struct region region = {.bytes = bytes, .is_on_device = is_on_device};
    region.start = start;
    if (is_on_device && bytes > 0 &&
        (plugin_properties(instance)->memory_kinds & NET_MEMORY_DMA_BUFFER)) {
        export_dma_buffer(&region, instance->cuda_context);
    }
    return region;
}

static void close_dma_buffer(struct region *region) {
    if (region->has_dma_buffer) {
        close(region->dma_buffer);
        region->has_dma_buffer = false;
    }
}

/* The registration keeps the dma-buf alive without its descriptor. */
static bool register_dma_buffer(struct region *region, const struct plugin_instance *instance,
                                void *net_comm) {
    const struct pages pages = pages_of(region);
    const int result = plugin_register_dma_buffer(instance, net_comm, pages.start, pages.bytes, 0,
                                                  region->dma_buffer, &region->handle);
    close_dma_buffer(region);
    if (result != NET_SUCCESS) {
        struct text why = {0};
        plugin_explain("regMrDmaBuf", result, &why);
        log_once(LOG_INFO, "the network plugin gets device memory by address, since %s",
                 why.string);
    }
    return result == NET_SUCCESS;
}

int region_register(struct region *region, const struct plugin_instance *instance, void *net_comm) {
    int result = NET_SUCCESS;
    if (!region->has_dma_buffer || !register_dma_buffer(region, instance, net_comm)) {
        result = plugin_register(instance, net_comm, region->start, region->bytes,
                                 region->is_on_device ? NET_MEMORY_CUDA : NET_MEMORY_HOST,
                                 &region->handle);
    }
    region->is_registered = result == NET_SUCCESS;
    return result;
}

void region_deregister(struct region *region, const struct plugin_instance *instance,
                       void *net_comm) {
    if (region->is_registered) {
        plugin_deregister(instance, net_comm, region->handle);
        region->is_registered = false;
    }
}

void region_close(struct region *region) {
    close_dma_buffer(region);
    if (region->is_own) {
        munmap(region->start, region->bytes);
    }
}

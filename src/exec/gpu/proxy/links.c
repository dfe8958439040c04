#include "exec/gpu/proxy/links.h"

#include "gpu/device.h"
#include "peers/segment.h"

#include <stdlib.h>

static void free_link(struct proxy_link *link) {
    if (link->device_buffers) {
        cuda.free(link->device_buffers);
    }
    pinned_close(&link->pinned);
    free(link);
}

static rondo_status allocate(const struct proxy_links *links, struct proxy_link *link) {
    struct link_buffers *buffers = &link->buffers;
    buffers->slot_bytes = links->layout->proxied[link->use].slot_bytes;
    buffers->are_on_device = links->uses_device_memory && peer_is_remote(links->peers, link->peer);
    const size_t stride = link_buffers_stride(buffers);
    buffers->outgoing_bytes = (size_t)link->channel_count * GPU_SLOTS * stride;
    const size_t bytes = round_up(buffers->outgoing_bytes + LINK_DEPTH * stride, SEGMENT_ALIGNMENT);
    const size_t flag_bytes = round_up(sizeof(struct gpu_proxy_flags) +
                                           link->channel_count * sizeof(struct gpu_proxy_channel),
                                       SEGMENT_ALIGNMENT);
    RETURN_IF_FAILED(pinned_open_near(&link->pinned, &links->locality,
                                      flag_bytes + (buffers->are_on_device ? 0 : bytes)));
    cu_address start = link->pinned.address + flag_bytes;
    buffers->outgoing = (char *)link->pinned.memory + flag_bytes;
    if (buffers->are_on_device) {
        RETURN_IF_FAILED(device_memory_alloc(&link->device_buffers, bytes, 0));
        start = link->device_buffers;
        buffers->outgoing = cuda_pointer(start);
    }
    buffers->incoming = buffers->outgoing + buffers->outgoing_bytes;
    link->for_kernels =
        (struct gpu_proxy_link){.flags = link->pinned.address,
                                .outgoing = start + LINK_HEADROOM,
                                .incoming = start + buffers->outgoing_bytes + LINK_HEADROOM,
                                .stride = (uint32_t)stride,
                                .rank = (uint32_t)link->peer};
    return RONDO_OK;
}

/* Under the lock. */
static rondo_status make_link(struct proxy_links *links, int peer, enum link_use use,
                              struct proxy_link **made) {
    const uint32_t channel_count = links->layout->proxied[use].count;
    struct proxy_link *link = calloc(1, sizeof *link + channel_count * sizeof *link->channels);
    if (!link) {
        return fail_no_memory("a link");
    }
    link->peer = peer;
    link->use = use;
    link->channel_count = channel_count;
    const struct saved_context saved = context_enter(links->context);
    const rondo_status status = allocate(links, link);
    context_leave(saved);
    if (status != RONDO_OK) {
        link->next = links->unusable;
        links->unusable = link;
        return status;
    }
    link->next = atomic_load(&links->first);
    atomic_store(&links->first, link);
    atomic_store(&links->by_peer[(size_t)peer * GPU_TRAFFIC_COUNT + use], link);
    *made = link;
    return RONDO_OK;
}

rondo_status proxy_links_find(struct proxy_links *links, int peer, enum link_use use,
                              struct proxy_link **link) {
    struct proxy_link *_Atomic *place = &links->by_peer[(size_t)peer * GPU_TRAFFIC_COUNT + use];
    *link = atomic_load(place);
    if (*link) {
        return RONDO_OK;
    }
    pthread_mutex_lock(&links->lock);
    *link = atomic_load(place);
    const rondo_status status = *link ? RONDO_OK : make_link(links, peer, use, link);
    pthread_mutex_unlock(&links->lock);
    return status;
}

static rondo_status find_buffers(void *links, int peer, enum link_use use,
                                 const struct link_buffers **buffers) {
    if (use == LINK_FOR_TAGS) {
        return fail(RONDO_ERROR_PEER, "rank %d uses tags, which device communicators lack", peer);
    }
    struct proxy_link *link;
    RETURN_IF_FAILED(proxy_links_find(links, peer, use, &link));
    *buffers = &link->buffers;
    return RONDO_OK;
}

rondo_status proxy_links_open(struct proxy_links *links, const struct proxy_links_setup *setup) {
    links->layout = setup->layout;
    links->peers = setup->peers;
    pthread_mutex_init(&links->lock, NULL);
    RETURN_IF_CUDA_FAILED(cuda.context_current(&links->context));
    struct pci_address gpu;
    RETURN_IF_FAILED(pci_address_of_gpu(setup->ordinal, &gpu));
    links->locality = locality_find("", gpu);
    links->by_peer =
        calloc((size_t)setup->peers->rank_count * GPU_TRAFFIC_COUNT, sizeof *links->by_peer);
    if (!links->by_peer) {
        return fail_no_memory("links");
    }
    RETURN_IF_FAILED(links_open(&links->ends, setup->peers));
    RETURN_IF_FAILED(links_attach(&links->ends, setup->placement, setup->region, setup->network));
    const struct transport *network = setup->network;
    if (placement_spans_hosts(setup->placement)) {
        links->uses_device_memory =
            network->ops->takes_device_memory &&
            network->ops->takes_device_memory(network->state, setup->settings, setup->ordinal);
        transport_use_buffers(network, (struct buffer_source){find_buffers, links});
    }
    return RONDO_OK;
}

/* The flags are shared with kernels, so their words cannot be declared atomic. */
static uint32_t *gate_of(const struct proxy_link *link) {
    return (uint32_t *)proxy_link_flags(link)->closed;
}

bool proxy_links_hold_a_stream(const struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        if (__atomic_load_n(gate_of(link), __ATOMIC_SEQ_CST)) {
            return true;
        }
    }
    return false;
}

void proxy_links_open_gates(const struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        __atomic_store_n(gate_of(link), 0, __ATOMIC_SEQ_CST);
    }
}

void proxy_links_close(struct proxy_links *links) {
    links_close(&links->ends);
}

static void free_list(struct proxy_link *link) {
    while (link) {
        struct proxy_link *next = link->next;
        free_link(link);
        link = next;
    }
}

void proxy_links_free(struct proxy_links *links) {
    free_list(atomic_load(&links->first));
    free_list(links->unusable);
    free((void *)links->by_peer);
}

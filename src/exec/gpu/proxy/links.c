#include "exec/gpu/proxy/links.h"

#include "exec/shared_words.h"
#include "gpu/device.h"
#include "peers/segment.h"

#include <stdlib.h>
#include <string.h>

/* ---- One link ---- */

void proxy_link_send(struct proxy_link *link, const char *data, uint32_t bytes,
                     const struct signature *signature) {
    struct link *end = link->end;
    end->endpoint->messages_sent++;
    end->endpoint->bytes_sent += bytes;
    link_next_message(end)->address = data;
    link_next_message(end)->bytes = bytes;
    link_send(end, PROTOCOL_ADDRESS, signature);
}

bool proxy_link_has_taken(const struct proxy_link *link, uint32_t channel, uint32_t number) {
    return call_is_before(number, (uint32_t)LOAD(proxy_link_channel(link, channel)->theirs.credit));
}

bool proxy_link_expects(const struct proxy_link *link, uint32_t channel, uint16_t number) {
    const uint32_t next = link->channels[channel].delivered;
    return number == (uint16_t)next && proxy_link_has_taken(link, channel, next - GPU_HEADERS);
}

uint32_t proxy_link_deliver(struct proxy_link *link, uint32_t channel, uint64_t first,
                            uint64_t second) {
    const uint32_t number = link->channels[channel].delivered++;
    uint64_t *words = proxy_link_channel(link, channel)->own.headers[number % GPU_HEADERS];
    STORE(words[1], second | (uint16_t)(number + 1));
    STORE(words[0], first | (uint16_t)(number + 1));
    return number;
}

/* ---- Where bundles lie ---- */

static size_t bytes_for_a_destination(void) {
    return round_up(bundle_offset(GPU_PART_SIZES), SEGMENT_ALIGNMENT);
}

size_t proxy_bundles_bytes(int rank_count) {
    return (size_t)min_int(rank_count, GPU_MAX_RANKS) * bytes_for_a_destination();
}

/* Of the bundles that `relay` has for the ranks below `end`. */
static size_t bytes_before(const struct proxy_links *links, int relay, int end) {
    size_t bytes = 0;
    for (int rank = 0; rank < end; rank++) {
        if (peer_is_remote(links->peers, rank) && proxy_links_relay_to(links, rank) == relay) {
            bytes += bytes_for_a_destination();
        }
    }
    return bytes;
}

rondo_status proxy_links_place_bundles(struct proxy_links *links, bool has_peer_access,
                                       struct deadline *deadline) {
    const struct gpu_peers *peers = links->gpu_peers;
    struct shared_memory *memory = &links->relay.on_gpus;
    if (links->relay.board && links->uses_device_memory && has_peer_access) {
        memory->bytes = bytes_before(links, links->peers->rank, links->peers->rank_count);
    }
    if (memory->bytes > 0) {
        memory->writers[peers->local_index] = UINT64_MAX;
        RETURN_IF_FAILED(shared_memory_allocate(memory, peers));
        /* A bundle travels whole, with whatever lies between its parts. */
        RETURN_IF_FAILED(device_memory_clear(memory->starts[peers->local_index], memory->bytes));
    }
    RETURN_IF_FAILED(shared_memory_exchange(memory, peers, deadline));
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (memory->writers[peer] && !memory->starts[peer]) {
            return fail(RONDO_ERROR_CUDA,
                        "the driver would not map the memory through which rank %d relays. "
                        "NCCL_PXN_DISABLE=1 does without it",
                        peers->local_ranks[peer]);
        }
    }
    return RONDO_OK;
}

/* For kernels, and for this process's CPU unless they lie on a GPU. */
static cu_address locate_bundles(const struct proxy_links *links, int destination, char **memory) {
    const int relay = proxy_links_relay_to(links, destination);
    const cu_address on_gpu = links->relay.on_gpus.starts[gpu_peers_find(links->gpu_peers, relay)];
    if (on_gpu) {
        const cu_address address = on_gpu + bytes_before(links, relay, destination);
        *memory = cuda_pointer(address);
        return address;
    }
    const size_t offset = (size_t)destination * bytes_for_a_destination();
    *memory = (char *)links->relay.in_segment.memory + offset;
    return links->relay.in_segment.address + offset;
}

static bool relays_to(const struct proxy_links *links, int peer) {
    return links->relay.board && proxy_links_relay_to(links, peer) == links->peers->rank;
}

/* ---- Making links, under the lock ---- */

static void describe_buffers(const struct proxy_links *links, struct proxy_link *link) {
    struct link_buffers *buffers = &link->buffers;
    buffers->are_on_device = links->uses_device_memory && peer_is_remote(links->peers, link->peer);
    if (link->use != LINK_FOR_BUNDLES) {
        buffers->slot_bytes = links->layout->proxied[link->use].slot_bytes;
        return;
    }
    buffers->slot_bytes = GPU_MOST_PARTS * part_stride(GPU_PART_SIZES - 1);
    if (relays_to(links, link->peer)) {
        locate_bundles(links, link->peer, &buffers->outgoing);
        buffers->outgoing_bytes = bytes_for_a_destination();
        buffers->are_on_device = links->relay.on_gpus.bytes > 0;
    }
}

static rondo_status allocate(const struct proxy_links *links, struct proxy_link *link) {
    struct link_buffers *buffers = &link->buffers;
    const size_t stride = link_buffers_stride(buffers);
    const size_t outgoing_bytes = (size_t)link->channel_count * GPU_SLOTS * stride;
    const size_t bytes = round_up(outgoing_bytes + LINK_DEPTH * stride, SEGMENT_ALIGNMENT);
    const size_t flag_bytes = round_up(sizeof(struct gpu_proxy_flags) +
                                           link->channel_count * sizeof(struct gpu_proxy_channel),
                                       SEGMENT_ALIGNMENT);
    RETURN_IF_FAILED(pinned_open_near(&link->pinned, &links->locality,
                                      flag_bytes + (buffers->are_on_device ? 0 : bytes)));
    cu_address start = link->pinned.address + flag_bytes;
    char *memory = (char *)link->pinned.memory + flag_bytes;
    if (buffers->are_on_device) {
        RETURN_IF_FAILED(device_memory_alloc(&link->device_buffers, bytes));
        link->device_bytes = bytes;
        start = link->device_buffers;
        memory = cuda_pointer(start);
    }
    if (outgoing_bytes > 0) {
        buffers->outgoing = memory;
        buffers->outgoing_bytes = outgoing_bytes;
    }
    buffers->incoming = memory + outgoing_bytes;
    link->for_kernels = (struct gpu_proxy_link){.flags = link->pinned.address,
                                                .outgoing = start + LINK_HEADROOM,
                                                .incoming = start + outgoing_bytes + LINK_HEADROOM,
                                                .stride = (uint32_t)stride,
                                                .rank = (uint32_t)link->peer};
    return RONDO_OK;
}

/* `bundles` are the new link's. */
static rondo_status ensure_link(struct proxy_links *links, int peer, enum link_use use,
                                struct proxy_link *const bundles[DIRECTIONS],
                                struct proxy_link **made) {
    *made = proxy_links_get(links, peer, use);
    if (*made) {
        return RONDO_OK;
    }
    const uint32_t channel_count = use == LINK_FOR_BUNDLES ? 0 : links->layout->proxied[use].count;
    struct proxy_link *link = calloc(1, sizeof *link + channel_count * sizeof *link->channels);
    if (!link) {
        return fail_no_memory("a link");
    }
    link->peer = peer;
    link->use = use;
    link->channel_count = channel_count;
    memcpy((void *)link->bundles, (const void *)bundles, sizeof link->bundles);
    describe_buffers(links, link);
    const rondo_status status = allocate(links, link);
    if (status != RONDO_OK) {
        link->next = links->unusable;
        links->unusable = link;
        return status;
    }
    if (use == LINK_FOR_TRANSFERS && links->relay.board) {
        link->bundle_addresses[OUTGOING] = locate_bundles(links, peer, &(char *){NULL});
    }
    if (bundles[INCOMING]) {
        link->bundle_addresses[INCOMING] = bundles[INCOMING]->for_kernels.incoming - LINK_HEADROOM;
    }
    link->next = atomic_load(&links->first);
    atomic_store(&links->first, link);
    atomic_store(&links->by_peer[(size_t)peer * LINK_USES + use], link);
    *made = link;
    return RONDO_OK;
}

static rondo_status make_link(struct proxy_links *links, int peer, enum link_use use,
                              struct proxy_link **link) {
    const struct placement *placement = links->placement;
    struct proxy_link *const none[DIRECTIONS] = {0};
    struct proxy_link *bundles[DIRECTIONS] = {0};
    if (use == LINK_FOR_TRANSFERS && relays_to(links, peer)) {
        RETURN_IF_FAILED(ensure_link(links, peer, LINK_FOR_BUNDLES, none, &bundles[OUTGOING]));
    }
    if (use == LINK_FOR_TRANSFERS && links->relay.gets_bundles &&
        placement_host_size(placement, placement->hosts[peer]) > 1) {
        const int relay = placement_relay(placement, placement->hosts[peer], links->peers->rank);
        RETURN_IF_FAILED(ensure_link(links, relay, LINK_FOR_BUNDLES, none, &bundles[INCOMING]));
    }
    return ensure_link(links, peer, use, bundles, link);
}

/* ---- All links ---- */

static rondo_status find_link(struct proxy_links *links, int peer, enum link_use use,
                              struct proxy_link **link) {
    *link = proxy_links_get(links, peer, use);
    if (*link) {
        return RONDO_OK;
    }
    pthread_mutex_lock(&links->lock);
    const struct saved_context saved = context_enter(links->gpu_peers->context);
    const rondo_status status = make_link(links, peer, use, link);
    context_leave(saved);
    pthread_mutex_unlock(&links->lock);
    return status;
}

static rondo_status begin_use(const struct proxy_links *links, struct proxy_link *link) {
    if (!link || atomic_load(&link->is_in_use)) {
        return RONDO_OK;
    }
    const struct transport *network = links->ends.network;
    if (peer_is_remote(links->peers, link->peer) && network->ops->prepare) {
        RETURN_IF_FAILED(network->ops->prepare(network->state, link->peer, link->use));
    }
    atomic_store(&link->is_in_use, true);
    return RONDO_OK;
}

rondo_status proxy_links_use(struct proxy_links *links, int peer, enum link_use use,
                             struct proxy_link **link) {
    RETURN_IF_FAILED(find_link(links, peer, use, link));
    RETURN_IF_FAILED(begin_use(links, (*link)->bundles[OUTGOING]));
    RETURN_IF_FAILED(begin_use(links, (*link)->bundles[INCOMING]));
    return begin_use(links, *link);
}

static rondo_status find_buffers(void *links, int peer, enum link_use use,
                                 const struct link_buffers **buffers) {
    struct proxy_link *link;
    RETURN_IF_FAILED(find_link(links, peer, use, &link));
    *buffers = &link->buffers;
    return RONDO_OK;
}

/* A kernel must have a whole group, and a bundle's header room for the numbers of its parts. */
static rondo_status open_relay(struct proxy_links *links, const struct proxy_links_setup *setup) {
    const struct gpu_peers *peers = setup->peers;
    const int rank_count = links->peers->rank_count;
    links->relay.gets_bundles =
        setup->may_relay && rank_count <= GPU_MAX_RANKS && peers->largest_local_count > 1 &&
        peers->largest_local_count <= GPU_MOST_PARTS && !peers->streams_wait;
    if (!links->relay.gets_bundles || peers->local_count == 1) {
        return RONDO_OK;
    }
    links->relay.board = setup->board;
    return pinned_open(&links->relay.in_segment, setup->file, setup->bundles_offset,
                       proxy_bundles_bytes(rank_count));
}

rondo_status proxy_links_open(struct proxy_links *links, const struct proxy_links_setup *setup) {
    links->layout = setup->layout;
    links->peers = setup->peers->peer_table;
    links->gpu_peers = setup->peers;
    links->placement = setup->placement;
    pthread_mutex_init(&links->lock, NULL);
    struct pci_address gpu;
    RETURN_IF_FAILED(pci_address_of_gpu(setup->ordinal, &gpu));
    links->locality = locality_find("", gpu);
    links->by_peer = calloc((size_t)links->peers->rank_count * LINK_USES, sizeof *links->by_peer);
    if (!links->by_peer) {
        return fail_no_memory("links");
    }
    const struct transport *network = setup->network;
    RETURN_IF_FAILED(links_open(&links->ends, links->peers));
    RETURN_IF_FAILED(links_attach(&links->ends, setup->placement, setup->links_region, network));
    if (!placement_spans_hosts(setup->placement)) {
        return RONDO_OK;
    }
    links->uses_device_memory =
        network->ops->takes_device_memory &&
        network->ops->takes_device_memory(network->state, setup->settings, setup->ordinal);
    transport_use_buffers(network, (struct buffer_source){find_buffers, links});
    return open_relay(links, setup);
}

size_t proxy_links_device_bytes(const struct proxy_links *links) {
    size_t bytes = links->relay.on_gpus.bytes;
    FOR_EACH_PROXY_LINK(link, links) {
        bytes += link->device_bytes;
    }
    return bytes;
}

static uint32_t *gate_of(const struct proxy_link *link) {
    return (uint32_t *)proxy_link_flags(link)->closed;
}

bool proxy_links_hold_a_stream(const struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        if (LOAD(*gate_of(link))) {
            return true;
        }
    }
    return false;
}

void proxy_links_open_gates(const struct proxy_links *links) {
    FOR_EACH_PROXY_LINK(link, links) {
        STORE(*gate_of(link), 0);
    }
}

void proxy_links_close(struct proxy_links *links) {
    links_close(&links->ends);
}

static void free_list(struct proxy_link *link) {
    while (link) {
        struct proxy_link *next = link->next;
        if (link->device_buffers) {
            cuda.free(link->device_buffers);
        }
        pinned_close(&link->pinned);
        free(link);
        link = next;
    }
}

void proxy_links_free(struct proxy_links *links) {
    free_list(atomic_load(&links->first));
    free_list(links->unusable);
    pinned_close(&links->relay.in_segment);
    if (links->gpu_peers) {
        shared_memory_free(&links->relay.on_gpus, links->gpu_peers);
    }
    free((void *)links->by_peer);
}

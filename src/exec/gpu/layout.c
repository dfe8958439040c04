#include "exec/gpu/layout.h"

#include "exec/gpu/kernels/work.h"
#include "peers/segment.h"
#include "util/util.h"

#include <stdlib.h>

/* Of all of a rank's inboxes. With its state, a rank stays within 64 MiB of device memory. */
#define ALL_INBOXES (62 * MIB - SEGMENT_ALIGNMENT)
#define ALL_TRANSFER_LINKS (20 * MIB)
#define ALL_TRANSFER_LINKS_IN_TURNS (28 * MIB) /* where each filling of a link costs a switch */
#define TRANSFER_LINKS_OF_A_PEER (10 * MIB)

#define ALIGNMENT ((size_t)256)
#define SMALLEST_SLOT (16 * KIB) /* where there is less room, there are fewer links */
#define INLINE_SLOT_IN_TURNS KIB /* where room saves more than a fence does */
#define SMALL_INLINE_SLOT (4 * KIB)
#define LARGE_INLINE_SLOT (8 * KIB)
#define LARGEST_INLINE_SEND (64 * KIB)
#define CACHED_SLOTS (25 * MIB)
#define ALL_SCRATCH MIB

/* With a proxy. A message of a hierarchical plan has up to 256 chunks, and so has its scratch. */
#define SMALLEST_SLOT_OF_MANY_CHUNKS (32 * KIB)
#define LEAST_SCRATCH_OF_A_CHANNEL (256 * KIB)
#define SMALLEST_PROXIED_SLOT (32 * KIB)
#define LARGEST_PROXIED_SLOT (256 * KIB)
#define ALL_PROXIED_TRANSFER_SLOTS (16 * MIB) /* one for each peer */
#define ALL_SLOTS_IN_TURNS (16 * MIB)         /* one for each pair, since they may share a host */
#define SMALLEST_SLOT_IN_TURNS (8 * KIB)
#define LARGEST_SLOT_IN_TURNS MIB

enum {
    MOST_TRANSFER_LINKS = 16,
    MOST_PROXIED_TRANSFER_LINKS = 4, /* whose blocks keep a NIC busy */
    CHANNELS_WITHOUT_INBOXES = 8,
    COLLECTIVE_INLINE_SLOTS = 4,
    MOST_RANKS_WITH_LONG_LINES = 4 /* with more, the chunks of as large a call are shorter */
};

_Static_assert(sizeof(struct gpu_link_flags) == ALIGNMENT && sizeof(struct gpu_offers) == ALIGNMENT,
               "slots are aligned");

static size_t peer_count(int rank_count) {
    return (size_t)max_int(rank_count - 1, 1);
}

size_t layout_largest_inbox(int rank_count) {
    return round_down(ALL_INBOXES / peer_count(rank_count), SEGMENT_ALIGNMENT);
}

int layout_most_channels(int rank_count) {
    return min_int(GPU_MOST_CHANNELS, GPU_MOST_CURSORS / min_int(1 + 2 * rank_count, GPU_QUEUES));
}

static size_t bytes_before_slots(const struct gpu_link_layout *links) {
    return sizeof(struct gpu_link_flags) + 2 * (size_t)links->inline_slots * links->inline_bytes;
}

static void fit_slots(struct gpu_link_layout *links, size_t room, size_t largest_slot) {
    const size_t for_slots = room / links->count - bytes_before_slots(links);
    const size_t slot_bytes = round_down(min_size(for_slots / GPU_SLOTS, largest_slot), ALIGNMENT);
    links->slot_bytes = (uint32_t)slot_bytes;
    links->stride = (uint32_t)(bytes_before_slots(links) + GPU_SLOTS * slot_bytes);
}

/* Small sends finish before their receives are posted, for as long as there are inline slots. */
static struct gpu_link_layout transfer_links(size_t room, int channel_count) {
    const size_t inline_send = min_size(LARGEST_INLINE_SEND, room / 2 / (2 * (size_t)GPU_HEADERS));
    const size_t most_links = min_size(MOST_TRANSFER_LINKS, room / 2 / (GPU_SLOTS * SMALLEST_SLOT));
    const size_t count = max_size(min_size(most_links, (size_t)channel_count), 1);
    struct gpu_link_layout links = {
        .count = (uint32_t)count,
        .offset = sizeof(struct gpu_offers),
        .inline_slots = GPU_HEADERS,
        .inline_bytes = (uint32_t)round_up(divide_up(inline_send, count), ALIGNMENT)};
    fit_slots(&links, room, SIZE_MAX);
    return links;
}

/* It leaves the collectives' slots to be fitted, and returns the room for their links. */
static size_t begin_layout(struct gpu_layout *layout, bool streams_wait) {
    const int rank_count = layout->rank_count;
    const size_t peers = peer_count(rank_count);
    struct gpu_link_layout *transfers = &layout->links[GPU_TRANSFERS];
    struct gpu_link_layout *collectives = &layout->links[GPU_COLLECTIVES];
    const size_t for_transfers = streams_wait ? ALL_TRANSFER_LINKS_IN_TURNS : ALL_TRANSFER_LINKS;
    *transfers = transfer_links(min_size(TRANSFER_LINKS_OF_A_PEER, for_transfers / peers),
                                layout->channel_count);

    collectives->offset = transfers->offset + transfers->count * transfers->stride;
    collectives->inline_slots = COLLECTIVE_INLINE_SLOTS;
    collectives->inline_bytes =
        rank_count <= MOST_RANKS_WITH_LONG_LINES ? LARGE_INLINE_SLOT : SMALL_INLINE_SLOT;
    if (streams_wait) {
        collectives->inline_slots = GPU_SLOTS;
        collectives->inline_bytes = INLINE_SLOT_IN_TURNS;
    }
    return layout_largest_inbox(rank_count) - collectives->offset;
}

static uint32_t count_links(const struct gpu_link_layout *links, size_t room, size_t smallest_slot,
                            int most) {
    const size_t fitting = room / (bytes_before_slots(links) + GPU_SLOTS * smallest_slot);
    return (uint32_t)max_size(min_size(fitting, (size_t)most), 1);
}

static void end_layout(struct gpu_layout *layout, size_t room, size_t largest_slot) {
    struct gpu_link_layout *collectives = &layout->links[GPU_COLLECTIVES];
    fit_slots(collectives, room, largest_slot);
    layout->inbox_bytes = round_up(
        collectives->offset + (size_t)collectives->count * collectives->stride, SEGMENT_ALIGNMENT);
}

struct gpu_layout layout_for(int rank_count, int channel_count, bool streams_wait,
                             bool on_one_gpu) {
    struct gpu_layout layout = {.rank_count = rank_count, .channel_count = channel_count};
    struct gpu_link_layout *collectives = &layout.links[GPU_COLLECTIVES];
    const size_t room = begin_layout(&layout, streams_wait);
    collectives->count = count_links(collectives, room, SMALLEST_SLOT, channel_count);
    size_t largest_slot = SIZE_MAX;
    if (on_one_gpu && !streams_wait) {
        const size_t slots =
            (size_t)rank_count * peer_count(rank_count) * collectives->count * GPU_SLOTS;
        largest_slot = max_size(CACHED_SLOTS / slots, SMALLEST_SLOT);
    }
    end_layout(&layout, room, largest_slot);
    layout.scratch_bytes = round_down(ALL_SCRATCH / collectives->count, ALIGNMENT);
    return layout;
}

static size_t slot_between(size_t bytes, size_t smallest, size_t largest) {
    return round_down(min_size(max_size(bytes, smallest), largest), ALIGNMENT);
}

/*
 * Where streams wait, a link through the proxy has one channel. Only the first closes gates, and
 * the messages of one that lagged would fill the ring.
 */
struct gpu_layout layout_with_proxy(int rank_count, int local_count, int channel_count,
                                    bool streams_wait) {
    const size_t ranks = (size_t)rank_count;
    const size_t locals = (size_t)local_count;
    int most_links = local_count > 1 ? channel_count : CHANNELS_WITHOUT_INBOXES;
    size_t collective_slot = LARGEST_PROXIED_SLOT / (rank_count > GPU_MAX_RANKS ? 2 : 1);
    size_t transfer_slot = slot_between(ALL_PROXIED_TRANSFER_SLOTS / ranks, SMALLEST_PROXIED_SLOT,
                                        LARGEST_PROXIED_SLOT);
    if (streams_wait) {
        most_links = 1;
        collective_slot = transfer_slot = slot_between(
            ALL_SLOTS_IN_TURNS / (ranks * ranks), SMALLEST_SLOT_IN_TURNS, LARGEST_SLOT_IN_TURNS);
    }
    most_links = min_int(most_links, channel_count);

    struct gpu_layout layout = {.rank_count = local_count, .channel_count = channel_count};
    struct gpu_link_layout *collectives = &layout.links[GPU_COLLECTIVES];
    const size_t room = begin_layout(&layout, streams_wait);
    collectives->count = count_links(collectives, room, SMALLEST_SLOT_OF_MANY_CHUNKS, most_links);
    end_layout(&layout, room, collective_slot);
    layout.scratch_bytes = max_size(LEAST_SCRATCH_OF_A_CHANNEL,
                                    (2 * ranks + locals * (locals + 1)) * GPU_TILE_ALIGNMENT);
    layout.proxied[GPU_COLLECTIVES] = *collectives;
    layout.proxied[GPU_TRANSFERS] = (struct gpu_link_layout){
        .count = (uint32_t)min_int(most_links, MOST_PROXIED_TRANSFER_LINKS),
        .slot_bytes = (uint32_t)transfer_slot};
    return layout;
}

const struct gpu_link_layout *layout_links_of(const struct gpu_layout *layout, int queue) {
    if (queue >= GPU_QUEUE_PROXIED) {
        return &layout->proxied[GPU_TRANSFERS];
    }
    return &layout->links[queue == GPU_QUEUE_COLLECTIVE ? GPU_COLLECTIVES : GPU_TRANSFERS];
}

size_t layout_tile_bytes(const struct gpu_layout *layout, enum gpu_traffic traffic) {
    const struct gpu_link_layout *links = &layout->links[traffic];
    return (size_t)links->count * links->slot_bytes;
}

int layout_first_channel(const struct gpu_layout *layout, int local_index, int queue) {
    if (queue >= GPU_QUEUE_PROXIED) {
        const int width = (int)layout->proxied[GPU_TRANSFERS].count;
        const int place = (queue - GPU_QUEUE_PROXIED) * width;
        return (place + place / layout->channel_count) % layout->channel_count;
    }
    const int peer = peer_of_queue(queue);
    if (peer < 0 || peer == local_index) {
        return 0;
    }
    const int forward = queue < GPU_QUEUE_RECV ? peer - local_index : local_index - peer;
    const int distance = (forward + layout->rank_count) % layout->rank_count;
    return (distance - 1) * layout->channel_count / (layout->rank_count - 1);
}

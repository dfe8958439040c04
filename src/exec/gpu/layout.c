#include "exec/gpu/layout.h"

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

enum {
    MOST_TRANSFER_LINKS = 16,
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
    return min_int(GPU_MOST_CHANNELS, GPU_MOST_CURSORS / (1 + 2 * rank_count));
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
    const size_t count = min_size(most_links, (size_t)channel_count);
    struct gpu_link_layout links = {
        .count = (uint32_t)count,
        .offset = sizeof(struct gpu_offers),
        .inline_slots = GPU_HEADERS,
        .inline_bytes = (uint32_t)round_up(divide_up(inline_send, count), ALIGNMENT)};
    fit_slots(&links, room, SIZE_MAX);
    return links;
}

struct gpu_layout layout_for(int rank_count, int channel_count, bool streams_wait,
                             bool on_one_gpu) {
    const size_t peers = peer_count(rank_count);
    struct gpu_layout layout = {.rank_count = rank_count, .channel_count = channel_count};
    struct gpu_link_layout *transfers = &layout.links[GPU_TRANSFERS];
    struct gpu_link_layout *collectives = &layout.links[GPU_COLLECTIVES];
    const size_t for_transfers = streams_wait ? ALL_TRANSFER_LINKS_IN_TURNS : ALL_TRANSFER_LINKS;
    *transfers =
        transfer_links(min_size(TRANSFER_LINKS_OF_A_PEER, for_transfers / peers), channel_count);

    collectives->offset = transfers->offset + transfers->count * transfers->stride;
    collectives->inline_slots = COLLECTIVE_INLINE_SLOTS;
    collectives->inline_bytes =
        rank_count <= MOST_RANKS_WITH_LONG_LINES ? LARGE_INLINE_SLOT : SMALL_INLINE_SLOT;
    if (streams_wait) {
        collectives->inline_slots = GPU_SLOTS;
        collectives->inline_bytes = INLINE_SLOT_IN_TURNS;
    }
    const size_t room = layout_largest_inbox(rank_count) - collectives->offset;
    const size_t most_links = room / (bytes_before_slots(collectives) + GPU_SLOTS * SMALLEST_SLOT);
    collectives->count = (uint32_t)min_size(most_links, (size_t)channel_count);
    size_t largest_slot = SIZE_MAX;
    if (on_one_gpu && !streams_wait) {
        const size_t slots = (size_t)rank_count * peers * collectives->count * GPU_SLOTS;
        largest_slot = max_size(CACHED_SLOTS / slots, SMALLEST_SLOT);
    }
    fit_slots(collectives, room, largest_slot);
    layout.inbox_bytes = round_up(
        collectives->offset + (size_t)collectives->count * collectives->stride, SEGMENT_ALIGNMENT);
    return layout;
}

int layout_first_channel(const struct gpu_layout *layout, int rank, int queue) {
    const int peer = peer_of_queue(queue);
    if (peer < 0 || peer == rank) {
        return 0;
    }
    const int forward = queue < GPU_QUEUE_RECV ? peer - rank : rank - peer;
    const int distance = (forward + layout->rank_count) % layout->rank_count;
    return (distance - 1) * layout->channel_count / (layout->rank_count - 1);
}

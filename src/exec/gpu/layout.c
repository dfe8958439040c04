#include "exec/gpu/layout.h"

#include "exec/gpu/kernels/protocol.h"
#include "peers/segment.h"
#include "util/util.h"

#define ALIGNMENT ((size_t)256)
#define LARGEST_EAGER_SEND (64 * KIB)
#define EAGER_BUDGET (4 * MIB)

/* With the eager slots, a rank stays within 64 MiB of device memory. */
static const struct {
    size_t collective;
    size_t transfer;
} staging_budgets[] = {
    [STAGING_NONE] = {0, 0},
    [STAGING_ON_HOST] = {16 * MIB, 8 * MIB},
    [STAGING_ON_DEVICE] = {36 * MIB, 12 * MIB},
};

static size_t venue_bytes(size_t member_count) {
    return round_up(member_count * (sizeof(struct gpu_badge) + sizeof(struct gpu_seat)), ALIGNMENT);
}

struct arena_layout arena_layout_for(int rank_count, enum staging staging) {
    const size_t ranks = (size_t)rank_count;
    const size_t venue_count = ranks * GPU_TRANSFER_VENUES;
    const size_t transfer_lanes = 2 * max_size(ranks - 1, 1);
    struct arena_layout layout = {
        .collective_venue_bytes = venue_bytes(ranks),
        .transfer_venue_bytes = venue_bytes(2),
        .eager_slot_bytes =
            min_size(LARGEST_EAGER_SEND, round_down(EAGER_BUDGET / venue_count, ALIGNMENT)),
        .collective_staging_bytes = staging_budgets[staging].collective,
        .transfer_staging_bytes =
            round_down(staging_budgets[staging].transfer / transfer_lanes, ALIGNMENT)};
    layout.transfer_venues = layout.collective_venue_bytes;
    layout.trays = layout.transfer_venues + venue_count * layout.transfer_venue_bytes;
    const bool has_trays = staging == STAGING_ON_DEVICE && rank_count <= GPU_TRAY_RANKS;
    layout.eager_slots = layout.trays + (has_trays ? 2 * sizeof(struct gpu_tray) : 0);
    layout.collective_staging = layout.eager_slots + venue_count * layout.eager_slot_bytes;
    layout.transfer_staging = layout.collective_staging + layout.collective_staging_bytes;
    layout.bytes =
        round_up(layout.transfer_staging + transfer_lanes * layout.transfer_staging_bytes,
                 SEGMENT_ALIGNMENT);
    return layout;
}

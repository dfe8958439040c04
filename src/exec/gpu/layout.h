/* What lies where in a rank's arena. All ranks' are alike. */
#pragma once

#include <stddef.h>

enum staging {
    STAGING_NONE, /* all ranks share a context, so every buffer is within reach */
    STAGING_ON_HOST,
    STAGING_ON_DEVICE
};

/* Collectives meet at the start of rank 0's arena, and transfers in the receiver's. */
struct arena_layout {
    size_t collective_venue_bytes;
    size_t transfer_venues; /* GPU_TRANSFER_VENUES for each sender */
    size_t transfer_venue_bytes;
    size_t trays;       /* two, which collectives use in turn */
    size_t eager_slots; /* one for each transfer venue; all before them starts as zeros */
    size_t eager_slot_bytes;
    size_t collective_staging;
    size_t collective_staging_bytes;
    size_t transfer_staging; /* for each peer: for sends, then for receives */
    size_t transfer_staging_bytes;
    size_t bytes;
};

struct arena_layout arena_layout_for(int rank_count, enum staging staging);

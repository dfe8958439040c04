/* How many helper threads a rank uses, and over which channels a link spreads large payloads. */
#pragma once

#include "transport/transport.h"

/* The channels that large payloads take in turn. */
struct stripes {
    size_t smallest_payload;
    unsigned count;
    uint8_t channels[MOST_CHANNELS];
};

/* For what `rank` sends to `peer`. `wishes` has every rank's. */
struct stripes stripes_choose(const struct channel_wishes *wishes, int rank, int peer);

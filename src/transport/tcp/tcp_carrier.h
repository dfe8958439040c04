/*
 * Carries a route's messages on its lines. Each is a header and its payload. They go on one channel
 * until a large one has passed, and then on the next: both ends can tell, so no message says where
 * its successor is.
 */
#ifndef RONDO_TRANSPORT_TCP_TCP_CARRIER_H
#define RONDO_TRANSPORT_TCP_TCP_CARRIER_H

#include "transport/route.h"

struct tcp_header {
    struct signature signature;
    uint32_t bytes;
    uint32_t reserved;
};

extern const struct carrier tcp_carrier;

#endif

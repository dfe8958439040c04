/*
 * The transport over TCP. A message is a header and its payload. Messages go on one channel until a
 * large one has passed, and then on the next: both ends can tell, so no message says where its
 * successor is.
 */
#pragma once

#include "transport/network.h"

struct tcp_header {
    struct signature signature;
    uint32_t bytes;
    uint32_t reserved;
};

rondo_status tcp_transport_open(struct network **network);

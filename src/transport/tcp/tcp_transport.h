/*
 * The transport over TCP. A message is a header and its payload. All headers go on channel 0, and
 * each names the channel of its payload, so the sender alone chooses that. A payload on channel 0
 * follows its header.
 */
#pragma once

#include "transport/network.h"

struct tcp_header {
    struct signature signature;
    uint32_t bytes;
    uint32_t channel;
};

rondo_status tcp_transport_open(struct network **network);

/*
 * A ring of packets in pinned memory, between a GPU's kernels and the thread that serves its links
 * for puts. There is one for each direction. Kernels include this file too.
 *
 * Ordering. The writer fills a slot and its packet, and stores `filled` with release. The reader
 * stores `emptied` with release after it has used them. Each loads the other's with acquire.
 */
#pragma once

#include <stdint.h>

enum {
    PUT_RING_DEPTH = 16,
    PUT_RING_PACKET_BYTES = 128 << 10, /* at most */
    /* Data lies in its slot as it does in device memory, modulo this, so kernels copy vectors. */
    PUT_RING_ALIGNMENT = 16,
    PUT_NO_SIGNAL = -1
};

struct ring_packet {
    uint64_t address; /* in device memory: where it goes, or where it came from */
    uint64_t bytes;

    /* The rest is for outgoing packets. */
    uint64_t offset;
    uint32_t window;
    int32_t peer;
    int32_t signal;    /* only a put's last packet has one */
    uint32_t ends_put; /* of those that the thread was told of, so not in a graph */
};

struct put_ring {
    uint64_t filled;
    /* Incoming packets so far, with those that wait for a slot. It rises before their signals. */
    uint64_t accepted;
    uint64_t unused[14];
    uint64_t emptied;
    uint64_t unused_too[15];
    struct ring_packet packets[PUT_RING_DEPTH];
    uint8_t slots[PUT_RING_DEPTH][PUT_RING_PACKET_BYTES + 128] __attribute__((aligned(128)));
};

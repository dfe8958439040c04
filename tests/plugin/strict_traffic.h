/* What the strict plugin counts for each of its devices, in one process. */
#pragma once

#include <stdint.h>

enum {
    STRICT_MOST_DEVICES = 8
};

/* A message is what one irecv takes, so the sends of a grouped receive count as one. */
struct nic_traffic {
    int64_t messages_sent;
    int64_t messages_received;
    int64_t bytes_sent; /* with Rondo's headers */
    int64_t bytes_received;
    int64_t device_bytes_sent; /* the part that was in device memory */
    int64_t device_bytes_received;
    int64_t device_bytes_flushed;
    int64_t device_registrations;
    int64_t dma_buffer_registrations; /* the part that came as dma-bufs */
};

/* -1 gives the sum over all devices. */
typedef struct nic_traffic strict_traffic_function(int device);
__attribute__((visibility("default"))) strict_traffic_function strict_net_traffic;

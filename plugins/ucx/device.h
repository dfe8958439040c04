/* A device is a port with a UCX worker, which all of the port's connections share. */
#ifndef RONDO_UCX_DEVICE_H
#define RONDO_UCX_DEVICE_H

#include "ports.h"
#include "report.h"

#include <pthread.h>
#include <ucp/api/ucp.h>

enum {
    MOST_GROUPED = 8
};

struct device {
    struct port port;
    const struct interface *interface;
    pthread_mutex_t lock; /* held for every use of the worker, and so in its callbacks */
    ucp_context_h context;
    ucp_worker_h worker;
    uint32_t last_connection;
};

int devices_init(net_logger *logger);
int devices_count(int *count);
int device_describe(int index, struct net_properties_v5 *properties);

/* Starts UCX on the device, the first time. */
int device_open(int index, struct device **device);

#endif

/* What the files of the UCX plugin share. The functions are those of its table: see table.c. */
#pragma once

#include "ports.h"

#include <pthread.h>
#include <sys/queue.h>
#include <ucp/api/ucp.h>

enum {
    MOST_GROUPED = 8,
    MOST_REQUESTS = NET_MOST_REQUESTS * MOST_GROUPED
};

/* Where a device's connections come in. It starts as zeros. */
struct reception {
    ucp_listener_h ucx;
    TAILQ_HEAD(, listener) listeners; /* that wait for their callers */
    TAILQ_HEAD(, caller) callers;
    int listener_count;
    int caller_count;
};

/* A port with a UCX worker, which its connections for host memory, or for a GPU's, share. */
struct device {
    struct port port;
    const struct interface *interface;
    bool is_for_gpus;
    pthread_mutex_t lock; /* held for every use of the worker, and so in its callbacks */
    ucp_context_h context;
    ucp_worker_h worker;
    uint32_t last_connection;
    struct reception reception;
};

int devices_init(net_logger *logger);
int devices_count(int *count);
int device_describe(int index, struct net_properties_v5 *properties);

/* Starts UCX on the device, the first time. A caller with a CUDA context may get its GPU worker. */
int device_open(int index, struct device **device);

struct request {
    struct connection *connection;
    int count; /* 0 while it is free */
    bool is_receive;
    void *operations[MOST_GROUPED]; /* UCX's; NULL once complete */
    int bytes[MOST_GROUPED];
};

/* It carries messages one way, over an endpoint that it shares with no other. */
struct connection {
    struct device *device;
    ucp_ep_h endpoint;
    ucs_status_t failure;
    uint32_t number; /* the receiver's for it: the upper half of its tags */
    uint64_t key;    /* which the sender shows first */
    void *key_operation;
    struct request requests[MOST_REQUESTS];
};

int connection_listen(int index, void *handle, void **listener);
int connection_connect(int index, void *handle, void **sender);
int connection_accept(void *listener, void **receiver);
int connection_close_sender(void *sender);
int connection_close_receiver(void *receiver);
int connection_close_listener(void *listener);

int transfer_register(void *connection, void *data, int bytes, int kind, void **region);
int transfer_deregister(void *connection, void *region);
int transfer_send(void *sender, void *data, int bytes, int tag, void *region, void **posted);
int transfer_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                     void **posted);
int transfer_flush(void *receiver, int count, void **data, int *bytes, void **regions,
                   void **request);
int transfer_test(void *request, int *is_done, int *bytes);

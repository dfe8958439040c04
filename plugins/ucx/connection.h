/* A connection carries messages one way, over an endpoint that it shares with no other. */
#ifndef RONDO_UCX_CONNECTION_H
#define RONDO_UCX_CONNECTION_H

#include "device.h"

enum {
    MOST_REQUESTS = NET_MOST_REQUESTS * MOST_GROUPED
};

struct request {
    struct connection *connection;
    int count; /* 0 while it is free */
    bool is_receive;
    void *operations[MOST_GROUPED]; /* UCX's; NULL once complete */
    int bytes[MOST_GROUPED];
};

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

#endif

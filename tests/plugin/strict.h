/*
 * A network plugin for tests, over TCP on loopback. It ends the process when its caller breaks a
 * rule of the ABI, and takes every liberty that the ABI allows: calls must be repeated, nothing
 * moves unless it is tested, and, as on InfiniBand, a send waits until its receive is posted.
 *
 * STRICT_NET_FAIL=CALL[:N]  makes that call fail, after it has succeeded N times.
 * STRICT_NET_BLOCK=CALL     makes connect or accept block for ever.
 * STRICT_NET_DEVICES=N      is how many devices it has. Up to 4; the first two are on PCI buses 13
 *                           and 93.
 */
#pragma once

#include "transport/plugin/abi.h"

#include <stdbool.h>

enum {
    STRICT_GROUP = 4,
    STRICT_REGIONS = 8,
    STRICT_REQUESTS = NET_MOST_REQUESTS * STRICT_GROUP
};

struct region {
    char *start; /* NULL while it is free */
    size_t bytes;
};

struct envelope {
    int tag;
    int bytes;
};

struct request {
    struct connection *connection;
    int count; /* 0 while it is dead */
    int moved;
    char *data[STRICT_GROUP];
    struct envelope parts[STRICT_GROUP];
    bool is_filled[STRICT_GROUP];
};

struct connection {
    int socket;
    int version;
    bool is_sender;
    struct region regions[STRICT_REGIONS];
    struct request requests[STRICT_REQUESTS]; /* a ring */
    unsigned posted;
    unsigned finished;
    unsigned live;
    unsigned calls;
    struct envelope envelope; /* of the message under way */
    size_t offset;            /* into that and its data */
};

#define REQUIRE(condition, rule) ((condition) ? (void)0 : strict_violation(rule))
_Noreturn void strict_violation(const char *rule);

/* Logs a warning if it is. */
bool strict_is_told_to_fail(const char *call);
int strict_lose_peer(void);

int strict_register(void *connection, void *data, int bytes, int kind, void **region);
int strict_deregister(void *connection, void *region);
int strict_send(void *sender, void *data, int bytes, int tag, void *region, void **posted);
int strict_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                   void **posted);
int strict_test(void *request, int *is_done, int *bytes);

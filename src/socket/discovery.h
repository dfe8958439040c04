/*
 * A host may have more addresses than it can advertise. Those that it leaves out are of use only on
 * their own links, so a caller asks for the service by a broadcast on each of its own, at the UDP
 * port with the listener's number. An answer proves nothing: it only gives an address to call.
 */
#pragma once

#include "socket/handshake.h"
#include "socket/interfaces.h"
#include "socket/loop.h"

struct responder {
    struct watched watched;
    bool (*is_here)(const struct service_name *name);
};

/* The advertised addresses work without it, so a failure is only a warning. */
void responder_open(struct responder *responder, const union address *address);

struct discovery {
    struct watched v4;
    struct watched v6;
    struct service_name service;
    int port;
    void (*on_found)(struct discovery *discovery, const union address *address);
};

/* It opens no socket until it asks. */
void discovery_prepare(struct discovery *discovery);
void discovery_ask(struct discovery *discovery, const struct interface_filter *filter);
void discovery_close(struct discovery *discovery);

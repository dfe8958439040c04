/*
 * A dial makes one connection. It calls a listener's addresses, each a little after the last, until
 * one answers as the right peer. When all have failed it starts again, until its owner cancels it.
 * If that takes long, it warns and says where it is calling.
 */
#pragma once

#include "socket/handshake.h"
#include "socket/interfaces.h"
#include "socket/loop.h"

#include <stdatomic.h>

struct dial_order {
    struct address_list address_list;
    int first_address;            /* an index, which wraps */
    const struct interfaces *own; /* an address that this host has too is tried last */
    struct service_name service;
    struct caller caller;
    uint64_t secret[2];
    struct encryption encryption;
    bool is_notice;        /* the hello says all, and no socket is wanted */
    int64_t connect_limit; /* by then a silent address has failed; 0 leaves it to the kernel */
    /* Set if no socket can be had for a while. NULL for a call that the rank can do without. */
    atomic_bool *lacks_descriptors;

    void *owner;
    /*
     * The dial is freed by then. It passes on the socket, or -1 if the calls crossed, and `tls`,
     * which is NULL without a socket or without encryption.
     */
    void (*on_answer)(void *owner, int socket, struct tls *tls);
    /* After each round. `tried` lists the addresses and what each did. It may cancel the dial. */
    void (*on_failure)(void *owner, const char *tried, int64_t failing_for);
};

struct dial;

/* No callback comes before it returns. */
rondo_status dial_start(const struct dial_order *order, struct dial **dial);

/* Sets *dial to NULL, and does nothing if it is. */
void dial_cancel(struct dial **dial);

/* When it first found the service held by this user under another key, or 0. */
int64_t dial_met_other_key_at(const struct dial *dial);

/* Adds the last link on which it met the service with other encryption, and why. False if none. */
bool dial_met_other_encryption(const struct dial *dial, struct text *text);

/* From the least likely to heal to the most. */
enum dial_failure {
    DIAL_IMPOSSIBLE, /* on this host, as for want of descriptors */
    DIAL_REFUSED,
    DIAL_UNANSWERED
};

/* For on_failure: the most hopeful way in which an address has failed. */
enum dial_failure dial_failure_of(const struct dial *dial);

/* Adds the addresses and what each has done so far. */
void dial_describe(const struct dial *dial, struct text *text);

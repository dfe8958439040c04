/* What the proxy does: it passes kernels' slots to the transports, and theirs to kernels. */
#pragma once

#include "exec/gpu/proxy/links.h"
#include "trace/tracer.h"

/* Gives each link one look, and never waits. After an error its text is the thread's last error. */
rondo_status forward_all(struct proxy_links *links, const struct traced_comm *traced);

/* Ends the incoming messages that kernels have taken, and does nothing on the network. */
void forward_free_slots(struct proxy_links *links, const struct traced_comm *traced);

/* A kernel's wait for a message, or for room. */
struct forward_wait {
    struct signature call;
    int peer;                 /* the link's, or a rank that is to move its bundle */
    bool involves_relay;      /* so the link alone proves no deadlock */
    bool is_of_first_channel; /* and otherwise the call's number may be wrong */
    bool is_gated;            /* so its stream waits */
    bool is_in_vain;          /* the peer is gone, and nothing more will move */
};

/* Whether a kernel waits in that direction. */
bool forward_find_wait(const struct proxy_links *links, const struct proxy_link *link,
                       enum direction direction, struct forward_wait *wait);

/*
 * Notes the links whose peers are gone for good. A wait on one is in vain if it outlasts the next
 * look, which finds whatever the peer sent before it went.
 */
void forward_note_ends(struct proxy_links *links);

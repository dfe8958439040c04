/*
 * A rank's conduits, and the thread that tends them while the rank is busy elsewhere. As a kernel
 * does for TCP, that thread answers a peer's first send and takes in what arrives, so that a send
 * need not wait for its receive. Plugins have nothing to sleep on, so it looks every few
 * milliseconds.
 */
#ifndef RONDO_TRANSPORT_PLUGIN_CONDUITS_H
#define RONDO_TRANSPORT_PLUGIN_CONDUITS_H

#include "transport/plugin/conduit.h"

struct conduits;

rondo_status conduits_open(struct conduits **opened, struct lines *lines,
                           const struct plugin *plugin, int device);

/* If this rank leaves in good order, it first waits a while for its last messages to arrive. */
void conduits_close(struct conduits *conduits);

/* Makes it on first use. NULL if memory is short. */
struct conduit *conduits_find(struct conduits *conduits, int peer, enum link_use use);

/* Adds how they stand. */
void conduits_survey(struct conduits *conduits, struct link_states *states);

#endif

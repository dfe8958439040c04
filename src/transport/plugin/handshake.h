/*
 * Connects the ways of a conduit, by remarks on their lines:
 *
 *   1. The sender asks.
 *   2. The receiver listens, and gives the handle.
 *   3. The sender starts to connect, and says so. Some plugins' accept never ends without that.
 *   4. The receiver accepts, and says so. Some plugins' connect returns before it can send.
 *
 * From then on the receiver says now and then how many messages have come, and the sender reminds
 * it of one that has not. A plugin may say nothing when its network stalls, so that is how the
 * receiver finds out. The functions need the conduit's lock.
 */
#ifndef RONDO_TRANSPORT_PLUGIN_HANDSHAKE_H
#define RONDO_TRANSPORT_PLUGIN_HANDSHAKE_H

#include "transport/plugin/conduit.h"

/* For an outgoing way that is unused. */
void handshake_begin(struct conduit *conduit, size_t payload_bytes);

/* Reads what the peer has said, and takes the steps that follow from it. */
void handshake_advance(struct conduit *conduit);

/* Tells the sender how many messages have come, if that is news. */
void handshake_acknowledge(struct conduit *conduit);

/* Tells the receiver of a message that it has not acknowledged for a while. */
void handshake_remind(struct conduit *conduit);

#endif

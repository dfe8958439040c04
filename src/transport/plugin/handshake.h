/*
 * Connects the ways of a conduit, by remarks on their lines:
 *
 *   sender     asks                connects, and says so
 *   receiver         listens, and          accepts         ...says how much has come
 *                    gives the handle
 *
 * Some plugins block in accept, which is why the receiver waits to be told. The functions need the
 * conduit's lock.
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

#endif

/* TCP sockets, and what the kernel knows of their health. No lock is needed. */
#ifndef RONDO_NETWORK_TCP_H
#define RONDO_NETWORK_TCP_H

#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

/* A non-blocking socket, or -1 with errno set. */
int tcp_new(int family);

/*
 * Turns off batching, and turns on heartbeats. The peer's kernel answers those, so they go on while
 * its process is busy or stopped.
 */
void tcp_configure(int socket);

bool tcp_is_connecting(int socket);

/* Whether data or heartbeats have had no answer for `limit`, which is never if that is 0. */
bool tcp_is_cut(int socket, int64_t limit);

bool tcp_has_data_in_flight(int socket);

/* Adds "10.0.0.1:40000 to 10.0.0.2:5000". */
void tcp_describe(int socket, struct text *text);

/* Of the errno that a non-blocking call has left: whether to try again later. */
bool tcp_would_block(void);

/* Likewise: whether the peer's kernel has ended the connection, rather than the network. */
bool tcp_was_hung_up_on(void);

#endif

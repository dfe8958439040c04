/* TCP sockets. No lock is needed. */
#ifndef RONDO_SOCKET_TCP_H
#define RONDO_SOCKET_TCP_H

#include <stdbool.h>
#include <stdint.h>

/* A non-blocking socket, or -1 with errno set. */
int tcp_new(int family);

/*
 * Turns off batching, and turns on heartbeats. The peer's kernel answers those, so they go on while
 * its process is busy or stopped.
 */
void tcp_configure(int socket);

/* Spaces unanswered heartbeats so that the kernel does not give up within `limit`. 0 is none. */
void tcp_outlast(int socket, int64_t limit);

/* Ends the connection for both ends, even where large packets are lost. The socket stays open. */
void tcp_reset(int socket);

/* Of the errno that a non-blocking call has left: whether to try again later. */
bool tcp_would_block(void);

/*
 * Only the first call after a reset gets such an error: later ones see a plain end. A process that
 * ends with bytes unread resets its connection, but so may anything on the way.
 */
bool tcp_is_reset(int error);

#endif

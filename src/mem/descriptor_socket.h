/* Passing an allocation's file descriptor to a rank of this host, over a datagram socket. */
#pragma once

#include "peers/peer_table.h"

/* Where a rank receives the descriptors of shared allocations. Its peers need a copy. */
struct zero_copy_address {
    uint64_t name[2];
    uint64_t secret; /* anyone on the host can send to the socket, but only ranks know this */
};

/* It travels with the descriptor. */
struct announcement {
    uint64_t secret;
    uint64_t owner;
    uint64_t number;
    uint64_t bytes;
};

/* Makes up the address. The socket is -1 after a failure. */
rondo_status descriptor_socket_open(int *socket_file, struct zero_copy_address *address);

/* It does not block. After a failure errno is EAGAIN if the peer's queue is full. */
bool descriptor_send(const struct peer_table *peers, int peer,
                     const struct zero_copy_address *address, uint64_t number, size_t bytes,
                     int file);

/*
 * Takes the next announcement from a rank, or gives false if none is waiting. The file is -1 if the
 * kernel dropped it, because this process had no room for another descriptor.
 */
bool descriptor_receive(const struct peer_table *peers, int socket_file,
                        const struct zero_copy_address *own, struct announcement *announcement,
                        int *file);

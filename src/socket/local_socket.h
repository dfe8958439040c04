/* Unix sockets in the abstract namespace, which leave no file behind, and files sent over them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

struct local_address {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
    };
    socklen_t length;
};

struct local_address local_address_for(const uint64_t name[2]);

/* Tells users apart, also two that are each root in a user namespace of their own. */
uint64_t local_user(void);

/* Of the process at the other end of a connection. The uid is -1 if that cannot be told. */
struct ucred local_peer(int socket);

bool local_peer_is_this_user(int socket);

/* Neither call blocks. The socket is connected, and `file` is -1 where there is none. */
bool local_send(int socket, const void *data, size_t bytes, int file);

/* Returns what recvmsg does. */
ssize_t local_receive(int socket, void *data, size_t bytes, int *file);

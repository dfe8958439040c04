#include "base/local_socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

union file_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

struct local_address local_address_for(const uint64_t name[2]) {
    struct local_address address = {.local.sun_family = AF_UNIX};
    const int length = snprintf(address.local.sun_path + 1, sizeof address.local.sun_path - 1,
                                "rondo-%016" PRIx64 "%016" PRIx64, name[0], name[1]);
    address.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    return address;
}

bool local_send(int socket, const struct local_address *to, const void *data, size_t bytes,
                int file) {
    struct iovec part = {.iov_base = (void *)data, .iov_len = bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (to) {
        message.msg_name = (void *)&to->any;
        message.msg_namelen = to->length;
    }
    union file_control control = {.bytes = {0}};
    if (file >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof file);
        memcpy(control.bytes + CMSG_LEN(0), &file, sizeof file);
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) == (ssize_t)bytes;
}

ssize_t local_receive(int socket, void *data, size_t bytes, int *file) {
    struct iovec part = {.iov_base = data, .iov_len = bytes};
    union file_control control = {.bytes = {0}};
    /* Room for exactly one file: the kernel closes any more. */
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof *file)};
    const ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *file = -1;
    if (received >= 0 && control.header.cmsg_type == SCM_RIGHTS &&
        control.header.cmsg_len == CMSG_LEN(sizeof *file)) {
        memcpy(file, control.bytes + CMSG_LEN(0), sizeof *file);
    }
    return received;
}

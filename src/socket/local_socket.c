#include "socket/local_socket.h"

#include "util/hash_table.h"
#include "util/system.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    UNMAPPED_UID = 65534, /* how the kernel shows a user whom our namespace does not know */
    UID_MAP_BYTES = 256
};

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

static bool maps_every_uid(const char *map) {
    return strstr(map, " 4294967295\n") != NULL;
}

uint64_t local_user(void) {
    char map[UID_MAP_BYTES];
    file_read_start("/proc/self/uid_map", map, sizeof map);
    return hash_bytes(geteuid(), map, maps_every_uid(map) ? 0 : strlen(map));
}

struct ucred local_peer(int socket) {
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t length = sizeof peer;
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length);
    return peer;
}

bool local_peer_is_this_user(int socket) {
    const struct ucred peer = local_peer(socket);
    if (peer.uid != geteuid() || peer.uid != UNMAPPED_UID) {
        return peer.uid == geteuid();
    }
    /* The right to signal a process goes by its true uid. */
    char map[UID_MAP_BYTES];
    file_read_start("/proc/self/uid_map", map, sizeof map);
    return maps_every_uid(map) || (peer.pid > 0 && kill(peer.pid, 0) == 0);
}

bool local_send(int socket, const void *data, size_t bytes, int file) {
    struct iovec part = {.iov_base = (void *)data, .iov_len = bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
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

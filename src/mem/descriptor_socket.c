#include "mem/descriptor_socket.h"

#include "socket/local_socket.h"
#include "util/system.h"

#include <errno.h>

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

rondo_status descriptor_socket_open(int *socket_file, struct zero_copy_address *address) {
    *socket_file = -1;
    RETURN_IF_FAILED(random_bytes(address, sizeof *address));
    const struct local_address local = local_address_for(address->name);
    *socket_file = new_socket();
    if (*socket_file < 0 || bind(*socket_file, &local.any, local.length) != 0) {
        const rondo_status status = fail_errno("cannot make a local socket");
        descriptor_close(socket_file);
        return status;
    }
    return RONDO_OK;
}

/*
 * A stranger can take the name of a rank that is gone. The connection holds on to whichever socket
 * had the name, and a rank counts as gone before its socket closes. So if it is still here after
 * that, the socket was its own.
 */
bool descriptor_send(const struct peer_table *peers, int peer,
                     const struct zero_copy_address *address, uint64_t number, size_t bytes,
                     int file) {
    const struct announcement announcement = {.secret = address->secret,
                                              .owner = (uint64_t)peers->rank,
                                              .number = number,
                                              .bytes = bytes};
    const struct local_address local = local_address_for(address->name);
    int connection = new_socket();
    bool is_sent = connection >= 0 && connect(connection, &local.any, local.length) == 0;
    if (is_sent) {
        peer_check_life(peers, peer);
        errno = ECONNRESET;
        is_sent = !peer_is_gone(peers, peer) &&
                  local_send(connection, &announcement, sizeof announcement, file);
    }
    const int error = errno;
    descriptor_close(&connection);
    errno = error;
    return is_sent;
}

bool descriptor_receive(const struct peer_table *peers, int socket_file,
                        const struct zero_copy_address *own, struct announcement *announcement,
                        int *file) {
    for (;;) {
        const ssize_t received =
            local_receive(socket_file, announcement, sizeof *announcement, file);
        if (received < 0) {
            return false;
        }
        if (received == sizeof *announcement && announcement->secret == own->secret &&
            announcement->owner < (uint64_t)peers->rank_count) {
            return true;
        }
        descriptor_close(file);
    }
}

#include "rondo/bench/turns.h"

#include "rondo/bench/fatal.h"
#include "socket/local_socket.h"

#include <errno.h>
#include <string.h>

int turns_join(const char *path) {
    struct local_address address = {.local = {.sun_family = AF_UNIX}};
    if (strlen(path) >= sizeof address.local.sun_path) {
        fatal("--turns: the path is too long for a socket");
    }
    memcpy(address.local.sun_path, path, strlen(path));
    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0 || connect(connection, &address.any, sizeof address.local) != 0) {
        fatal("--turns: cannot connect to %s: %s", path, strerror(errno));
    }
    return connection;
}

void turns_await(int socket) {
    char byte = 0;
    fatal_after(0); /* the others' turns are not ours to limit */
    if (send(socket, &byte, 1, MSG_NOSIGNAL) != 1 || recv(socket, &byte, 1, 0) != 1) {
        fatal("--turns: the program that gives the turns has gone");
    }
}

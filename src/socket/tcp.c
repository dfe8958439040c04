#include "socket/tcp.h"

#include "util/clock.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    HEARTBEAT_SECONDS = 1,
    MOST_HEARTBEATS_MISSED = 127, /* the most that the kernel allows */
    LONGEST_OUTAGE_SECONDS = 900  /* after about that long TCP itself gives up on data */
};

int tcp_new(int family) {
    return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

/* TCP_USER_TIMEOUT would also end a connection whose reader is merely late. */
void tcp_configure(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, HEARTBEAT_SECONDS);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, HEARTBEAT_SECONDS);
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, MOST_HEARTBEATS_MISSED);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void tcp_outlast(int socket, int64_t limit) {
    const int64_t seconds = limit > 0 ? limit / SECOND : LONGEST_OUTAGE_SECONDS;
    const int64_t interval = HEARTBEAT_SECONDS + 2 * seconds / MOST_HEARTBEATS_MISSED;
    if (interval > HEARTBEAT_SECONDS) {
        set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, (int)min_time(interval, INT16_MAX));
    }
}

/* Other threads may be using the socket, and ThreadSanitizer takes connect() for a write to it. */
void tcp_reset(int socket) {
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    syscall(SYS_connect, socket, &nowhere, sizeof nowhere);
}

bool tcp_would_block(void) {
    return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM;
}

bool tcp_is_reset(int error) {
    return error == ECONNRESET || error == ECONNABORTED;
}

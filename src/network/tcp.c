#include "network/tcp.h"

#include "base/clock.h"
#include "network/contact.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

enum {
    HEARTBEAT_SECONDS = 1,
    MOST_HEARTBEATS_MISSED = 127 /* the most that the kernel allows */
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

static struct tcp_info info_of(int socket) {
    struct tcp_info info = {0};
    socklen_t length = sizeof info;
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
    return info;
}

bool tcp_is_connecting(int socket) {
    return info_of(socket).tcpi_state == TCP_SYN_SENT;
}

/* Probes of a full window come ever more seldom, so a long quiet alone proves nothing. */
bool tcp_is_cut(int socket, int64_t limit) {
    const struct tcp_info info = info_of(socket);
    const uint32_t quiet = info.tcpi_last_ack_recv < info.tcpi_last_data_recv
                               ? info.tcpi_last_ack_recv
                               : info.tcpi_last_data_recv;
    const bool is_unanswered = info.tcpi_probes >= 2 || info.tcpi_retransmits >= 2;
    return limit > 0 && info.tcpi_state != TCP_CLOSE && is_unanswered &&
           quiet * MILLISECOND > limit;
}

bool tcp_has_data_in_flight(int socket) {
    return info_of(socket).tcpi_unacked > 0;
}

static void describe_end(union address *address, struct text *text) {
    if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr)) {
        struct sockaddr_in plain = {.sin_family = AF_INET, .sin_port = address->v6.sin6_port};
        memcpy(&plain.sin_addr, &address->v6.sin6_addr.s6_addr[12], sizeof plain.sin_addr);
        address->v4 = plain;
    }
    address_describe(address, text);
}

void tcp_describe(int socket, struct text *text) {
    union address near = {.v6 = {0}};
    union address far = {.v6 = {0}};
    socklen_t length = sizeof near;
    getsockname(socket, &near.any, &length);
    describe_end(&near, text);
    length = sizeof far;
    if (getpeername(socket, &far.any, &length) == 0) {
        text_add(text, " to ");
        describe_end(&far, text);
    }
}

bool tcp_would_block(void) {
    return errno == EAGAIN || errno == EINTR;
}

bool tcp_was_hung_up_on(void) {
    return errno == ECONNRESET || errno == EPIPE;
}

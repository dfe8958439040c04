#include "socket/discovery.h"

#include "util/log.h"
#include "util/system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define QUESTION_MAGIC UINT64_C(0x3171646f646e6f52) /* "Rondodq1" */
#define ANSWER_MAGIC UINT64_C(0x3161646f646e6f52)   /* "Rondoda1" */

struct datagram {
    uint64_t magic;
    struct service_name service;
};

static int new_socket(int family) {
    return socket(family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool receive(int socket, uint64_t magic, struct datagram *datagram, union address *sender) {
    memset(sender, 0, sizeof *sender);
    socklen_t length = sizeof *sender;
    const ssize_t bytes = recvfrom(socket, datagram, sizeof *datagram, 0, &sender->any, &length);
    return bytes == sizeof *datagram && datagram->magic == magic;
}

/* The kernel answers from the address that suits the sender's. */
static void hear_question(struct watched *watched) {
    const struct responder *responder = CONTAINER_OF(watched, struct responder, watched);
    struct datagram datagram;
    union address sender;
    if (receive(watched->socket, QUESTION_MAGIC, &datagram, &sender) &&
        responder->is_here(&datagram.service)) {
        datagram.magic = ANSWER_MAGIC;
        sendto(watched->socket, &datagram, sizeof datagram, 0, &sender.any,
               address_length(&sender));
    }
}

void responder_open(struct responder *responder, const union address *address) {
    int socket = new_socket(address->any.sa_family);
    if (socket >= 0 && address->any.sa_family == AF_INET6) {
        socket_set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, false);
    }
    if (socket < 0 || bind(socket, &address->any, address_length(address)) != 0) {
        log_warn("only the best of this host's many addresses can be found: UDP port %d: %s",
                 ntohs(address->v4.sin_port), strerror(errno));
        descriptor_close(&socket);
        return;
    }
    responder->watched.on_ready = hear_question;
    loop_watch(&responder->watched, socket, EPOLLIN);
}

static void hear_answer(struct discovery *discovery, int socket) {
    struct datagram datagram;
    union address sender;
    if (receive(socket, ANSWER_MAGIC, &datagram, &sender) &&
        memcmp(&datagram.service, &discovery->service, sizeof datagram.service) == 0) {
        address_set_port(&sender, discovery->port);
        discovery->on_found(discovery, &sender);
    }
}

static void hear_v4(struct watched *watched) {
    hear_answer(CONTAINER_OF(watched, struct discovery, v4), watched->socket);
}

static void hear_v6(struct watched *watched) {
    hear_answer(CONTAINER_OF(watched, struct discovery, v6), watched->socket);
}

void discovery_prepare(struct discovery *discovery) {
    discovery->v4 = (struct watched){.socket = -1, .on_ready = hear_v4};
    discovery->v6 = (struct watched){.socket = -1, .on_ready = hear_v6};
}

static int socket_for(struct discovery *discovery, int family) {
    struct watched *watched = family == AF_INET ? &discovery->v4 : &discovery->v6;
    const int socket = watched->socket < 0 ? new_socket(family) : -1;
    if (socket >= 0) {
        socket_set_option(socket, SOL_SOCKET, SO_BROADCAST, true);
        loop_watch(watched, socket, EPOLLIN);
    }
    return watched->socket;
}

static void set_control(struct msghdr *message, int level, int type, const void *data,
                        size_t bytes) {
    struct cmsghdr *header = message->msg_control;
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(bytes), .cmsg_level = level, .cmsg_type = type};
    memcpy((char *)message->msg_control + CMSG_LEN(0), data, bytes);
    message->msg_controllen = CMSG_SPACE(bytes);
}

static void ask_from(struct discovery *discovery, const struct interface *interface) {
    const union address *source = &interface->address;
    struct datagram question = {QUESTION_MAGIC, discovery->service};
    struct iovec part = {.iov_base = &question, .iov_len = sizeof question};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct in6_pktinfo))];
    } control = {.bytes = {0}};
    union address everyone = *source;
    address_set_port(&everyone, discovery->port);
    struct msghdr message = {.msg_name = &everyone,
                             .msg_namelen = address_length(&everyone),
                             .msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &control};
    const unsigned index = if_nametoindex(interface->name);
    if (source->any.sa_family == AF_INET) {
        everyone.v4.sin_addr.s_addr = htonl(INADDR_BROADCAST);
        const struct in_pktinfo from = {.ipi_ifindex = (int)index,
                                        .ipi_spec_dst = source->v4.sin_addr};
        set_control(&message, IPPROTO_IP, IP_PKTINFO, &from, sizeof from);
    } else {
        everyone.v6.sin6_addr = (struct in6_addr){.s6_addr = {0xff, 0x02, [15] = 1}};
        const struct in6_pktinfo from = {.ipi6_ifindex = index, .ipi6_addr = source->v6.sin6_addr};
        set_control(&message, IPPROTO_IPV6, IPV6_PKTINFO, &from, sizeof from);
    }
    const int socket = socket_for(discovery, source->any.sa_family);
    if (socket >= 0) {
        sendmsg(socket, &message, 0);
    }
}

void discovery_ask(struct discovery *discovery, const struct interface_filter *filter) {
    struct host_addresses all;
    if (host_addresses_list(filter, &all) != RONDO_OK) {
        return;
    }
    for (int i = 0; i < all.count; i++) {
        if (all.list[i].is_allowed && !address_is_loopback(&all.list[i].address)) {
            ask_from(discovery, &all.list[i]);
        }
    }
    free(all.list);
}

void discovery_close(struct discovery *discovery) {
    loop_close(&discovery->v4);
    loop_close(&discovery->v6);
}

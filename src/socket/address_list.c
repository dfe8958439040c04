#include "socket/address_list.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    V4_BYTES = sizeof(struct in_addr),
    V6_BYTES = sizeof(struct in6_addr)
};

/* The length of the address at `offset`, or 0 at the end. The bytes may be anyone's. */
static size_t length_at(const struct address_list *address_list, size_t offset) {
    const size_t length = offset < ADDRESS_LIST_BYTES ? address_list->addresses[offset] : 0;
    const bool is_known = length == V4_BYTES || length == V6_BYTES;
    return is_known && offset + 1 + length <= ADDRESS_LIST_BYTES ? length : 0;
}

static size_t ip_length(const union address *address) {
    return address->any.sa_family == AF_INET ? V4_BYTES : V6_BYTES;
}

static const uint8_t *ip_bytes(const union address *address) {
    return address->any.sa_family == AF_INET ? (const uint8_t *)&address->v4.sin_addr
                                             : address->v6.sin6_addr.s6_addr;
}

size_t address_list_bytes_for(const union address *address) {
    return 1 + ip_length(address);
}

/* Past the last port they go down instead. */
int address_list_port(const struct address_list *address_list, int index) {
    const int distance = index * address_list->port_step;
    const bool goes_up =
        address_list->port + address_list->spare_ports * address_list->port_step <= UINT16_MAX;
    return goes_up ? address_list->port + distance : address_list->port - distance;
}

void address_list_add(struct address_list *address_list, const struct sockaddr *address) {
    const size_t length = ip_length((const union address *)address);
    const uint8_t *bytes = ip_bytes((const union address *)address);
    size_t offset = 0;
    for (size_t found; (found = length_at(address_list, offset)) > 0; offset += 1 + found) {
        if (found == length && memcmp(&address_list->addresses[offset + 1], bytes, length) == 0) {
            return;
        }
    }
    if (offset < ADDRESS_LIST_BYTES - length) {
        address_list->addresses[offset] = (uint8_t)length;
        memcpy(&address_list->addresses[offset + 1], bytes, length);
    }
}

int address_list_unpack(const struct address_list *address_list,
                        union address addresses[MOST_ADDRESSES]) {
    int count = 0;
    for (size_t offset = 0, length; (length = length_at(address_list, offset)) > 0;
         offset += 1 + length) {
        union address *address = &addresses[count++];
        memset(address, 0, sizeof *address);
        address->any.sa_family = length == V4_BYTES ? AF_INET : AF_INET6;
        memcpy(length == V4_BYTES ? (void *)&address->v4.sin_addr : (void *)&address->v6.sin6_addr,
               &address_list->addresses[offset + 1], length);
        address_set_port(address, address_list->port);
    }
    return count;
}

static bool split(const char *text, char host[SETTING_TEXT_BYTES], uint16_t *port) {
    const char *colon = strrchr(text, ':');
    if (!colon) {
        return false;
    }
    char *end;
    const long number = strtol(colon + 1, &end, 10);
    const bool has_brackets = text[0] == '[' && colon[-1] == ']';
    const int length = (int)(colon - text) - (has_brackets ? 2 : 0);
    snprintf(host, SETTING_TEXT_BYTES, "%.*s", length, text + has_brackets);
    *port = (uint16_t)number;
    return length > 0 && !*end && number > 0 && number <= UINT16_MAX;
}

int address_port_in(const char *text) {
    char host[SETTING_TEXT_BYTES];
    uint16_t port;
    return split(text, host, &port) ? port : 0;
}

rondo_status address_list_resolve(const char *text, const char *origin,
                                  const struct settings *settings,
                                  struct address_list *address_list) {
    *address_list = (struct address_list){0};
    char host[SETTING_TEXT_BYTES];
    if (!split(text, host, &address_list->port)) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "%s gives \"%s\", but it takes host:port, with a port from 1 to 65535", origin,
                    text);
    }
    return address_list_add_host(address_list, host, origin, settings);
}

rondo_status address_list_add_host(struct address_list *address_list, const char *host,
                                   const char *origin, const struct settings *settings) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    const int error = getaddrinfo(host, NULL, &hints, &found);
    if (error != 0) {
        return fail(RONDO_ERROR_ARGUMENT, "%s names the host \"%s\", which has no address: %s",
                    origin, host, gai_strerror(error));
    }
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        if (address_family_is_allowed(each->ai_family, settings->socket_family)) {
            address_list_add(address_list, each->ai_addr);
        }
    }
    freeaddrinfo(found);
    if (length_at(address_list, 0) == 0) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "%s names the host \"%s\", which has no address in NCCL_SOCKET_FAMILY", origin,
                    host);
    }
    return RONDO_OK;
}

bool address_family_is_allowed(int family, enum socket_family allowed) {
    return (family == AF_INET && allowed != SOCKET_FAMILY_V6) ||
           (family == AF_INET6 && allowed != SOCKET_FAMILY_V4);
}

bool address_equals(const union address *one, const union address *other) {
    return one->any.sa_family == other->any.sa_family &&
           memcmp(ip_bytes(one), ip_bytes(other), ip_length(one)) == 0;
}

bool address_shares_subnet(const union address *one, const union address *other,
                           const union address *mask) {
    bool is_shared = one->any.sa_family == other->any.sa_family;
    for (size_t i = 0; is_shared && i < ip_length(one); i++) {
        is_shared = ((ip_bytes(one)[i] ^ ip_bytes(other)[i]) & ip_bytes(mask)[i]) == 0;
    }
    return is_shared;
}

bool address_is_loopback(const union address *address) {
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool address_is_link_local(const union address *address) {
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

socklen_t address_length(const union address *address) {
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

void address_unmap(union address *address) {
    if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr)) {
        struct sockaddr_in plain = {.sin_family = AF_INET, .sin_port = address->v6.sin6_port};
        memcpy(&plain.sin_addr, &address->v6.sin6_addr.s6_addr[V6_BYTES - V4_BYTES], V4_BYTES);
        address->v4 = plain;
    }
}

/* Both families keep the port in the same place. */
void address_set_port(union address *address, int port) {
    address->v4.sin_port = htons((uint16_t)port);
}

void address_describe(const union address *address, struct text *text) {
    char digits[INET6_ADDRSTRLEN] = "?";
    const unsigned port = ntohs(address->v4.sin_port);
    if (address->any.sa_family == AF_INET) {
        inet_ntop(AF_INET, &address->v4.sin_addr, digits, sizeof digits);
        text_add(text, "%s:%u", digits, port);
    } else {
        inet_ntop(AF_INET6, &address->v6.sin6_addr, digits, sizeof digits);
        text_add(text, "[%s]:%u", digits, port);
    }
}

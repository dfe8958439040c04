/* Where a process listens: a port, and a list of its addresses. No lock is needed. */
#pragma once

#include "config/settings.h"
#include "util/text.h"

#include <netinet/in.h>

enum {
    ADDRESS_LIST_BYTES = 69, /* what is left of a unique id */
    MOST_ADDRESSES = ADDRESS_LIST_BYTES / 5
};

struct address_list {
    uint16_t port; /* 0 if there is nobody to call */
    /* Further ports, `port_step` apart. The listener has the first that it found free. */
    uint8_t spare_ports;
    uint8_t port_step;
    uint8_t is_partial; /* it has more addresses than these */
    /* The best first. Each is its length, 4 or 16, and its bytes. Any other length ends them. */
    uint8_t addresses[ADDRESS_LIST_BYTES];
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* What an address takes of ADDRESS_LIST_BYTES. */
size_t address_list_bytes_for(const union address *address);

/* For an index from 0 to `spare_ports`. */
int address_list_port(const struct address_list *address_list, int index);

/* Does nothing if the address is there already, or does not fit. */
void address_list_add(struct address_list *address_list, const struct sockaddr *address);

/* Gives their number. They have the list's port. */
int address_list_unpack(const struct address_list *address_list,
                        union address addresses[MOST_ADDRESSES]);

/* Adds at least one address, or fails. `origin` names the setting, for an error. */
rondo_status address_list_add_host(struct address_list *address_list, const char *host,
                                   const char *origin, const struct settings *settings);

/* From "host:port" or "[IPv6 address]:port". */
rondo_status address_list_resolve(const char *text, const char *origin,
                                  const struct settings *settings,
                                  struct address_list *address_list);

/* Of "host:port", or 0 if it is malformed. */
int address_port_in(const char *text);

static inline void socket_set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

bool address_family_is_allowed(int family, enum socket_family allowed);

/* Ports play no part in these two. */
bool address_equals(const union address *one, const union address *other);
bool address_shares_subnet(const union address *one, const union address *other,
                           const union address *mask);

bool address_is_loopback(const union address *address);
bool address_is_link_local(const union address *address);
socklen_t address_length(const union address *address);

/* A socket for both families shows an IPv4 address as an IPv6 one. This undoes that. */
void address_unmap(union address *address);

void address_set_port(union address *address, int port);

/* Adds "10.0.0.1:5000" or "[fd00::1]:5000". */
void address_describe(const union address *address, struct text *text);

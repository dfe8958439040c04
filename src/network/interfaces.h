/* This host's addresses that the settings allow, the best first. No lock is needed. */
#ifndef RONDO_NETWORK_INTERFACES_H
#define RONDO_NETWORK_INTERFACES_H

#include "network/contact.h"

#include <net/if.h>

struct interface {
    char name[IF_NAMESIZE];
    union address address;
    int standing;      /* lower is better */
    uint32_t megabits; /* a second; 0 if unknown */
};

struct interfaces {
    int count;     /* at least 1 */
    int nic_count; /* the first so many are different NICs, all as good as the best */
    struct interface list[MOST_ADDRESSES];
};

rondo_status interfaces_find(const struct settings *settings, struct interfaces *interfaces);

/* Adds an address that a listener must take calls on, though it is not offered to anyone. */
void interfaces_include(struct interfaces *interfaces, const union address *address);

bool interfaces_have(const struct interfaces *interfaces, const union address *address);

#endif

#include "network/interfaces.h"

#include "base/name_list.h"
#include "base/system.h"
#include "base/util.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

enum standing {
    STANDING_FIRST_ON_NIC,
    STANDING_FURTHER_ON_NIC,
    STANDING_PRIVATE_BRIDGE, /* other hosts probably have the same address on theirs */
    STANDING_LINK_LOCAL,
    STANDING_LOOPBACK
};

static uint32_t speed_of(const char *name, int socket) {
    struct ethtool_cmd command = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (void *)&command};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    if (ioctl(socket, SIOCETHTOOL, &request) != 0) {
        return 0;
    }
    const uint32_t megabits = (uint32_t)command.speed_hi << 16 | command.speed;
    return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
}

static enum standing standing_of(const struct interfaces *known,
                                 const struct interface *interface) {
    if (address_is_loopback(&interface->address)) {
        return STANDING_LOOPBACK;
    }
    if (address_is_link_local(&interface->address)) {
        return STANDING_LINK_LOCAL;
    }
    if (name_list_admits("docker,virbr,br-,podman,cni,lxcbr,lxdbr", interface->name, ANY_PORT)) {
        return STANDING_PRIVATE_BRIDGE;
    }
    for (int i = 0; i < known->count; i++) {
        if (known->list[i].standing == STANDING_FIRST_ON_NIC &&
            strcmp(known->list[i].name, interface->name) == 0) {
            return STANDING_FURTHER_ON_NIC;
        }
    }
    return STANDING_FIRST_ON_NIC;
}

static bool is_better(const struct interface *one, const struct interface *other) {
    return one->standing != other->standing ? one->standing < other->standing
                                            : one->megabits > other->megabits;
}

/* The worst falls off the end. */
static void insert(struct interfaces *interfaces, const struct interface *interface) {
    int place = interfaces->count;
    interfaces->count += interfaces->count < MOST_ADDRESSES;
    for (; place > 0 && is_better(interface, &interfaces->list[place - 1]); place--) {
        if (place < MOST_ADDRESSES) {
            interfaces->list[place] = interfaces->list[place - 1];
        }
    }
    if (place < MOST_ADDRESSES) {
        interfaces->list[place] = *interface;
    }
}

static void collect(const struct ifaddrs *all, const struct settings *settings,
                    struct interfaces *interfaces) {
    int asker = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        if (!each->ifa_addr || !(each->ifa_flags & IFF_UP) ||
            !address_family_is_allowed(each->ifa_addr->sa_family, settings) ||
            !name_list_admits(settings->socket_interfaces, each->ifa_name, ANY_PORT)) {
            continue;
        }
        struct interface interface = {.address.any.sa_family = each->ifa_addr->sa_family};
        memcpy(&interface.address, each->ifa_addr, address_length(&interface.address));
        snprintf(interface.name, sizeof interface.name, "%s", each->ifa_name);
        interface.standing = (int)standing_of(interfaces, &interface);
        if (interface.standing < STANDING_LOOPBACK && (each->ifa_flags & IFF_RUNNING)) {
            interface.megabits = speed_of(interface.name, asker);
        }
        insert(interfaces, &interface);
    }
    descriptor_close(&asker);
}

rondo_status interfaces_find(const struct settings *settings, struct interfaces *interfaces) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0) {
        return fail_errno("cannot list the network interfaces");
    }
    interfaces->count = 0;
    collect(all, settings, interfaces);
    freeifaddrs(all);
    if (interfaces->count == 0) {
        return fail(RONDO_ERROR_SYSTEM,
                    "no network interface is up that NCCL_SOCKET_IFNAME (\"%s\") and "
                    "NCCL_SOCKET_FAMILY allow",
                    settings->socket_interfaces);
    }

    /* Loopback is of use only where there is nothing else, and link-local addresses nearly so. */
    const struct interface *best = &interfaces->list[0];
    const int useless =
        best->standing < STANDING_PRIVATE_BRIDGE ? STANDING_LINK_LOCAL : STANDING_LOOPBACK;
    while (interfaces->count > 1 && interfaces->list[interfaces->count - 1].standing >= useless) {
        interfaces->count--;
    }
    interfaces->nic_count = 1;
    while (interfaces->nic_count < interfaces->count && best->megabits > 0 &&
           best->standing == STANDING_FIRST_ON_NIC &&
           !is_better(best, &interfaces->list[interfaces->nic_count])) {
        interfaces->nic_count++;
    }
    return RONDO_OK;
}

void interfaces_include(struct interfaces *interfaces, const union address *address) {
    if (!interfaces_have(interfaces, address)) {
        interfaces->count += interfaces->count < MOST_ADDRESSES;
        interfaces->list[interfaces->count - 1] = (struct interface){.address = *address};
    }
}

bool interfaces_have(const struct interfaces *interfaces, const union address *address) {
    for (int i = 0; i < interfaces->count; i++) {
        const union address *own = &interfaces->list[i].address;
        if (own->any.sa_family == address->any.sa_family &&
            (own->any.sa_family == AF_INET
                 ? own->v4.sin_addr.s_addr == address->v4.sin_addr.s_addr
                 : IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, &address->v6.sin6_addr))) {
            return true;
        }
    }
    return false;
}

#include "socket/interfaces.h"

#include "config/name_list.h"
#include "util/log.h"
#include "util/system.h"
#include "util/util.h"

#include <errno.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/route.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

enum grade {
    GRADE_FIRST_ON_NIC,
    GRADE_FURTHER_ON_NIC,
    GRADE_PRIVATE_BRIDGE, /* other hosts probably have the same address on theirs */
    GRADE_LINK_LOCAL,
    GRADE_LOOPBACK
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

static bool has_ip_address(const struct ifaddrs *entry) {
    return entry->ifa_addr && (entry->ifa_flags & IFF_UP) &&
           address_family_is_allowed(entry->ifa_addr->sa_family, SOCKET_FAMILY_ANY);
}

static struct interface read_entry(const struct ifaddrs *entry,
                                   const struct interface_filter *filter) {
    const sa_family_t family = entry->ifa_addr->sa_family;
    struct interface interface = {.address.any.sa_family = family,
                                  .is_running = entry->ifa_flags & IFF_RUNNING,
                                  .is_allowed =
                                      address_family_is_allowed(family, filter->family) &&
                                      name_list_admits(filter->names, entry->ifa_name, ANY_PORT),
                                  .is_routed = entry->ifa_flags & IFF_POINTOPOINT};
    const socklen_t length = address_length(&interface.address);
    memcpy(&interface.address, entry->ifa_addr, length);
    memset(&interface.mask, 0xff, sizeof interface.mask);
    if (entry->ifa_netmask) {
        memcpy(&interface.mask, entry->ifa_netmask, length);
    }
    interface.mask.any.sa_family = family;
    /* "eth0:1" is a label on an address of eth0. */
    snprintf(interface.name, sizeof interface.name, "%.*s", (int)strcspn(entry->ifa_name, ":"),
             entry->ifa_name);
    return interface;
}

rondo_status host_addresses_list(const struct interface_filter *filter,
                                 struct host_addresses *all) {
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0) {
        return fail_errno("cannot list the network interfaces");
    }
    size_t capacity = 1;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        capacity += has_ip_address(entry);
    }
    *all = (struct host_addresses){.list = calloc(capacity, sizeof *all->list)};
    for (const struct ifaddrs *entry = entries; all->list && entry; entry = entry->ifa_next) {
        if (has_ip_address(entry)) {
            all->list[all->count] = read_entry(entry, filter);
            all->allows_any |= all->list[all->count++].is_allowed;
        }
    }
    freeifaddrs(entries);
    return all->list ? RONDO_OK : fail_no_memory("the network interfaces");
}

static struct interface *find_address(const struct host_addresses *all,
                                      const union address *address) {
    for (int i = 0; i < all->count; i++) {
        if (address_equals(&all->list[i].address, address)) {
            return &all->list[i];
        }
    }
    return NULL;
}

/* ---- What the kernel's routes say. Asking sends nothing. ---- */

enum {
    MOST_COLUMNS = 10,
    DISCARD_PORT = 9,
    GLOBAL_UNICAST = 0x20 /* the first byte of IPv6's */
};

/* The address from which this host would call `peer`. False if there is no route. */
static bool routing_find_source(const union address *peer, union address *source) {
    union address target = *peer;
    address_set_port(&target, DISCARD_PORT);
    memset(source, 0, sizeof *source);
    socklen_t length = sizeof *source;
    int probe = socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool is_found = probe >= 0 && connect(probe, &target.any, address_length(&target)) == 0 &&
                          getsockname(probe, &source->any, &length) == 0;
    descriptor_close(&probe);
    return is_found;
}

static bool has_gateway(const char *flags) {
    return strtoul(flags, NULL, 16) & RTF_GATEWAY;
}

static bool read_v4_route(char *const columns[MOST_COLUMNS], union address *toward) {
    toward->v4 = (struct sockaddr_in){.sin_family = AF_INET,
                                      .sin_addr.s_addr = (uint32_t)strtoul(columns[2], NULL, 16)};
    return has_gateway(columns[3]);
}

/* A gateway's own address is often link-local, so this takes the destination. */
static bool read_v6_route(char *const columns[MOST_COLUMNS], union address *toward) {
    toward->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6};
    struct in6_addr *address = &toward->v6.sin6_addr;
    if (strlen(columns[0]) != 2 * sizeof *address) {
        return false;
    }
    for (size_t i = 0; i < sizeof *address; i++) {
        const char digits[] = {columns[0][2 * i], columns[0][2 * i + 1], '\0'};
        address->s6_addr[i] = (uint8_t)strtoul(digits, NULL, 16);
    }
    if (IN6_IS_ADDR_UNSPECIFIED(address)) {
        address->s6_addr[0] = GLOBAL_UNICAST;
    }
    return has_gateway(columns[8]);
}

static bool split_columns(char *line, char *columns[MOST_COLUMNS]) {
    char *rest = NULL;
    for (int i = 0; i < MOST_COLUMNS; i++) {
        columns[i] = strtok_r(i == 0 ? line : NULL, " \t\n", &rest);
        if (!columns[i]) {
            return false;
        }
    }
    return true;
}

/* Visits, for each route through a gateway, an address that lies in its direction. */
static void routing_visit_gateways(void (*visit)(const union address *toward, void *context),
                                   void *context) {
    static const struct {
        const char *path;
        bool (*read)(char *const columns[MOST_COLUMNS], union address *toward);
    } tables[] = {{"/proc/thread-self/net/route", read_v4_route},
                  {"/proc/thread-self/net/ipv6_route", read_v6_route}};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        FILE *file = fopen(tables[i].path, "re");
        if (!file) {
            continue;
        }
        for (char line[256]; fgets(line, sizeof line, file);) {
            char *columns[MOST_COLUMNS];
            union address toward;
            if (split_columns(line, columns) && tables[i].read(columns, &toward)) {
                visit(&toward, context);
            }
        }
        fclose(file);
    }
}

/* ---- Interfaces whose subnets overlap ---- */

/* The routes are asked about a neighbour in the narrower subnet. */
static bool shadows(const struct host_addresses *all, const struct interface *other,
                    const struct interface *own) {
    const bool is_in_own = address_shares_subnet(&own->address, &other->address, &own->mask);
    if (other->is_allowed || strcmp(other->name, own->name) == 0 ||
        (!is_in_own && !address_shares_subnet(&own->address, &other->address, &other->mask))) {
        return false;
    }
    union address neighbour = is_in_own ? other->address : own->address;
    if (neighbour.any.sa_family == AF_INET) {
        neighbour.v4.sin_addr.s_addr ^= htonl(1);
    } else {
        neighbour.v6.sin6_addr.s6_addr[sizeof neighbour.v6.sin6_addr - 1] ^= 1;
    }
    union address source;
    if (find_address(all, &neighbour) || !routing_find_source(&neighbour, &source)) {
        return true;
    }
    const struct interface *taken = find_address(all, &source);
    return !taken || !taken->is_allowed;
}

static void mark_shadowed(const struct host_addresses *all) {
    for (struct interface *own = all->list; own < all->list + all->count; own++) {
        if (!own->is_allowed || address_is_link_local(&own->address)) {
            continue;
        }
        for (int i = 0; i < all->count && !own->is_shadowed; i++) {
            own->is_shadowed = shadows(all, &all->list[i], own);
        }
    }
}

/* ---- Which to advertise ---- */

static enum grade grade_of(const struct host_addresses *known, const struct interface *interface) {
    if (address_is_loopback(&interface->address)) {
        return GRADE_LOOPBACK;
    }
    if (address_is_link_local(&interface->address)) {
        return GRADE_LINK_LOCAL;
    }
    if (name_list_admits("docker,virbr,br-,podman,cni,lxcbr,lxdbr", interface->name, ANY_PORT)) {
        return GRADE_PRIVATE_BRIDGE;
    }
    for (int i = 0; i < known->count; i++) {
        if (known->list[i].grade == GRADE_FIRST_ON_NIC &&
            strcmp(known->list[i].name, interface->name) == 0) {
            return GRADE_FURTHER_ON_NIC;
        }
    }
    return GRADE_FIRST_ON_NIC;
}

static bool is_better(const struct interface *one, const struct interface *other) {
    return one->grade != other->grade ? one->grade < other->grade : one->megabits > other->megabits;
}

/* Equals stay in the kernel's order. */
static void sort_allowed(struct host_addresses *all) {
    struct host_addresses sorted = {.list = all->list};
    int asker = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (int i = 0; i < all->count; i++) {
        struct interface interface = all->list[i];
        if (!interface.is_allowed) {
            continue;
        }
        interface.grade = (int)grade_of(&sorted, &interface);
        if (interface.grade < GRADE_LOOPBACK && interface.is_running) {
            interface.megabits = speed_of(interface.name, asker);
        }
        int place = sorted.count++;
        for (; place > 0 && is_better(&interface, &sorted.list[place - 1]); place--) {
            sorted.list[place] = sorted.list[place - 1];
        }
        sorted.list[place] = interface;
    }
    descriptor_close(&asker);
    all->count = sorted.count;
}

/* Loopback is of use only where there is nothing else, and link-local addresses nearly so. */
static void drop_useless(struct host_addresses *all) {
    const int useless =
        all->list[0].grade < GRADE_PRIVATE_BRIDGE ? GRADE_LINK_LOCAL : GRADE_LOOPBACK;
    while (all->count > 1 && all->list[all->count - 1].grade >= useless) {
        all->count--;
    }
}

static void mark_routed(const union address *toward, void *all) {
    union address source;
    struct interface *own =
        routing_find_source(toward, &source) ? find_address(all, &source) : NULL;
    if (own) {
        own->is_routed = true;
    }
}

/* What a broadcast can find goes first, and of that the worst. Gives whether any had to go. */
static bool fit_address_list(struct host_addresses *all, const struct address_list *root,
                             size_t room) {
    size_t bytes = 0;
    for (int i = 0; i < all->count; i++) {
        bytes += address_list_bytes_for(&all->list[i].address);
    }
    if (bytes <= room) {
        return false;
    }
    routing_visit_gateways(mark_routed, all);
    union address roots[MOST_ADDRESSES];
    if (address_list_unpack(root, roots) > 0) {
        mark_routed(&roots[0], all);
    }
    while (bytes > room) {
        int index = all->count - 1;
        while (index > 0 && all->list[index].is_routed) {
            index--;
        }
        index = index > 0 ? index : all->count - 1;
        bytes -= address_list_bytes_for(&all->list[index].address);
        all->count--;
        memmove(&all->list[index], &all->list[index + 1],
                (size_t)(all->count - index) * sizeof *all->list);
    }
    return true;
}

static void choose_advertised(struct host_addresses *all, const struct address_list *root,
                              struct interfaces *interfaces) {
    mark_shadowed(all);
    sort_allowed(all);
    drop_useless(all);
    for (int i = 0; i < all->count; i++) {
        interfaces->takes_v6 |= all->list[i].address.any.sa_family == AF_INET6;
    }
    const union address *public_address = &interfaces->public_address;
    const size_t taken = public_address->any.sa_family ? address_list_bytes_for(public_address) : 0;
    interfaces->is_partial = fit_address_list(all, root, ADDRESS_LIST_BYTES - taken);
    interfaces->takes_other = interfaces->is_partial;
    interfaces->count = all->count;
    memcpy(interfaces->list, all->list, (size_t)all->count * sizeof *all->list);
    if (taken > 0) {
        interfaces_include(interfaces, public_address); /* it may be this host's own after all */
    }

    const struct interface *best = &interfaces->list[0];
    interfaces->nic_count = 1;
    while (interfaces->nic_count < interfaces->count && best->megabits > 0 &&
           best->grade == GRADE_FIRST_ON_NIC &&
           !is_better(best, &interfaces->list[interfaces->nic_count])) {
        interfaces->nic_count++;
    }
}

static struct interface_filter filter_of(const struct settings *settings) {
    struct interface_filter filter = {.family = settings->socket_family};
    memcpy(filter.names, settings->socket_interfaces, sizeof filter.names);
    return filter;
}

rondo_status interfaces_find(const struct settings *settings, const struct address_list *root,
                             struct interfaces *interfaces) {
    *interfaces = (struct interfaces){.filter = filter_of(settings)};
    if (settings->public_address[0]) {
        struct address_list address_list = {0};
        RETURN_IF_FAILED(address_list_add_host(&address_list, settings->public_address,
                                               "RONDO_PUBLIC_ADDRESS", settings));
        union address addresses[MOST_ADDRESSES];
        address_list_unpack(&address_list, addresses);
        interfaces->public_address = addresses[0];
    }
    struct host_addresses all;
    RETURN_IF_FAILED(host_addresses_list(&interfaces->filter, &all));
    if (!all.allows_any) {
        interfaces->are_substitutes = true;
        interfaces->filter = (struct interface_filter){0};
        for (int i = 0; i < all.count; i++) {
            all.list[i].is_allowed = true;
        }
    }
    if (all.count > 0) {
        choose_advertised(&all, root, interfaces);
    }
    free(all.list);
    return interfaces->count > 0 ? RONDO_OK
                                 : fail(RONDO_ERROR_SYSTEM, "no network interface is up");
}

void interfaces_describe_lack(const struct settings *settings, struct text *text) {
    const bool has_names = settings->socket_interfaces[0];
    const bool has_family = settings->socket_family != SOCKET_FAMILY_ANY;
    text_add(text, "no network interface is up that ");
    if (settings->interfaces_are_gloos) {
        text_add(text, "GLOO_SOCKET_IFNAME (\"%s\") ", settings->socket_interfaces + 1);
    } else if (has_names) {
        text_add(text, "NCCL_SOCKET_IFNAME (\"%s\") ", settings->socket_interfaces);
    }
    if (has_family) {
        text_add(text, "%sNCCL_SOCKET_FAMILY (%s) ", has_names ? "and " : "",
                 settings->socket_family == SOCKET_FAMILY_V4 ? "AF_INET" : "AF_INET6");
    }
    text_add(text, has_names && has_family ? "allow" : "allows");
}

bool interfaces_check(const struct settings *settings) {
    const struct interface_filter filter = filter_of(settings);
    struct host_addresses all;
    if ((!filter.names[0] && filter.family == SOCKET_FAMILY_ANY) ||
        host_addresses_list(&filter, &all) != RONDO_OK) {
        return true;
    }
    free(all.list);
    if (!all.allows_any) {
        struct text lack = {0};
        interfaces_describe_lack(settings, &lack);
        log_once(LOG_WARN, "%s; only a job on one host can go on", lack.string);
    }
    return all.allows_any;
}

/* ---- Using them ---- */

void interfaces_include(struct interfaces *interfaces, const union address *address) {
    interfaces->takes_other |= !interfaces_have(interfaces, address);
    interfaces->takes_v6 |= address->any.sa_family == AF_INET6;
}

bool interfaces_have(const struct interfaces *interfaces, const union address *address) {
    for (int i = 0; i < interfaces->count; i++) {
        if (address_equals(&interfaces->list[i].address, address)) {
            return true;
        }
    }
    return false;
}

const struct interface *interfaces_choose(const struct interfaces *interfaces,
                                          const union address *peer, bool only_on_link) {
    if (!interfaces->filter.names[0] || address_is_loopback(peer) || address_is_link_local(peer)) {
        return NULL;
    }
    union address source;
    if (routing_find_source(peer, &source) &&
        (interfaces_have(interfaces, &source) || address_equals(&source, peer))) {
        return NULL;
    }
    const struct interface *best = NULL;
    for (int i = 0; i < interfaces->count; i++) {
        const struct interface *own = &interfaces->list[i];
        if (address_shares_subnet(&own->address, peer, &own->mask)) {
            return own;
        }
        if (!best && own->grade < GRADE_LINK_LOCAL &&
            own->address.any.sa_family == peer->any.sa_family) {
            best = own;
        }
    }
    /* If the list is partial, the route may well lead through one that was named. */
    return only_on_link || interfaces->is_partial ? NULL : best;
}

bool interface_bind(const struct interface *interface, int socket) {
    const socklen_t length = (socklen_t)strlen(interface->name);
    if (setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, interface->name, length) != 0) {
        log_once(LOG_WARN,
                 "data may leave by another interface than %s, since sockets cannot be bound to "
                 "it (before Linux 5.7 that needs CAP_NET_RAW): %s",
                 interface->name, strerror(errno));
        return false;
    }
    return true;
}

void interface_warn_of_fallback(const struct interface *interface) {
    log_once(LOG_WARN,
             "a connection does not use %s, though it was named: calls got through only by another "
             "interface. If NICs share a subnet and a switch, set net.ipv4.conf.all.arp_ignore=1 "
             "and arp_announce=2 on every host",
             interface->name);
}

/* This host's addresses that the settings allow, the best first. No lock is needed. */
#pragma once

#include "socket/address_list.h"

#include <net/if.h>

/* One address of an interface. */
struct interface {
    char name[IF_NAMESIZE];
    union address address;
    union address mask;
    int grade;         /* lower is better */
    uint32_t megabits; /* a second; 0 if unknown */
    bool is_running;
    bool is_allowed;
    bool is_routed;   /* it serves peers that no broadcast reaches */
    bool is_shadowed; /* routes lead into its subnet through an interface that is not allowed */
};

struct interface_filter {
    char names[SETTING_LIST_BYTES]; /* in NCCL's syntax */
    enum socket_family family;
};

struct host_addresses {
    struct interface *list; /* for the caller to free */
    int count;
    bool allows_any;
};

/* Those of every interface that is up, whether the filter allows them or not. */
rondo_status host_addresses_list(const struct interface_filter *filter, struct host_addresses *all);

/* What a process advertises, and so no more than an address list holds. */
struct interfaces {
    int count;     /* at least 1 */
    int nic_count; /* the first so many are different NICs, all as good as the best */
    struct interface list[MOST_ADDRESSES];
    struct interface_filter filter;
    union address public_address; /* advertised before the others; zeros if there is none */
    bool is_partial;
    bool takes_v6;    /* calls may come to an IPv6 address, which need not be in the list */
    bool takes_other; /* calls may come to an address that is not in the list */
    /* The settings allow none, so these are the default ones. They may carry news, but no data. */
    bool are_substitutes;
};

/* The address from which this host calls `root` is sure of a place. */
rondo_status interfaces_find(const struct settings *settings, const struct address_list *root,
                             struct interfaces *interfaces);

/* Warns, once, if the settings allow no interface. Gives whether they do. */
bool interfaces_check(const struct settings *settings);

/* Adds "no network interface is up that NCCL_SOCKET_IFNAME ("ib") allows". */
void interfaces_describe_lack(const struct settings *settings, struct text *text);

/* Has a listener take calls on that address too, though it is not advertised to anyone. */
void interfaces_include(struct interfaces *interfaces, const union address *address);

bool interfaces_have(const struct interfaces *interfaces, const union address *address);

/*
 * If the user has named interfaces, and the routes to `peer` lead through another: the one to bind
 * a call to. Else NULL. With `only_on_link`, that must be in the peer's subnet.
 */
const struct interface *interfaces_choose(const struct interfaces *interfaces,
                                          const union address *peer, bool only_on_link);

/* The socket then sends and receives on that interface alone. */
bool interface_bind(const struct interface *interface, int socket);

/* For a connection that could be made only through another. */
void interface_warn_of_fallback(const struct interface *interface);

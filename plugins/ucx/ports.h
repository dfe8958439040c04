/* The RDMA ports of this host, and the interface through which connections to them are made. */
#ifndef RONDO_UCX_PORTS_H
#define RONDO_UCX_PORTS_H

#include <limits.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

struct port {
    char name[NAME_MAX + 16]; /* as UCX has it: "mlx5_0:1" */
    char pci_path[PATH_MAX];  /* empty if it has none */
    uint64_t guid;
    int number;
    int megabits;
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct interface {
    char name[IF_NAMESIZE];
    union socket_address address;
};

/* The active ports under `folder`, which is /sys/class/infiniband, that NCCL_IB_HCA allows. */
int ports_list(const char *folder, struct port *ports, int most);

/* Follows NCCL_SOCKET_IFNAME (or Gloo's) and NCCL_SOCKET_FAMILY. False if no interface will do. */
bool interface_choose(struct interface *chosen);

/* The interface itself as a port, for UCX's TCP. */
void port_of_interface(const struct interface *interface, struct port *port);

#endif

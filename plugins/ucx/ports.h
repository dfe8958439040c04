/* The part of the plugin that needs no UCX: its log, its settings, and this host's ports. */
#pragma once

#include "transport/plugin/abi.h"

#include <limits.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

/* Messages go through the logger of the program that loaded the plugin. */
extern net_logger *host_logger;

#define report(level, ...)                                                                         \
    host_logger((level), NET_LOG_SUBSYSTEM, __FILE__, __LINE__, "NET/UCX: " __VA_ARGS__)

/* Warns, and gives `result`. */
#define refuse(result, ...) (report(NET_LOG_WARN, __VA_ARGS__), (result))

/* Sets a UCX_ variable for each NCCL_ one that is set, unless the user has. Gives a net_result. */
int options_translate(void);

/* An RDMA port. */
struct port {
    char name[NAME_MAX + 16]; /* as UCX has it: "mlx5_0:1" */
    char pci_path[PATH_MAX];  /* empty if it has none */
    uint64_t guid;
    int number;
    int megabits;
    char transports[256]; /* that its latest connection got */
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Connections to the ports are made through one. */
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

/* Logs the transports in UCX's description of an endpoint, unless they are the port's latest. */
void port_report_transports(struct port *port, char *description);

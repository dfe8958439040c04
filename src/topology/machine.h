/* This host's CPUs and PCI tree, as hwloc sees them. hwloc is loaded on first use. */
#ifndef RONDO_TOPOLOGY_MACHINE_H
#define RONDO_TOPOLOGY_MACHINE_H

#include "topology/pci.h"

#include <sched.h>

/* The smallest part of the host that holds both ends. From nearest to farthest. */
enum scope {
    SCOPE_PCI_SWITCH,
    SCOPE_HOST_BRIDGE,
    SCOPE_NUMA_NODE,
    SCOPE_PACKAGE,
    SCOPE_HOST,
    SCOPE_UNKNOWN
};

struct distance {
    enum scope scope;
    int bridges; /* between two devices under one switch or host bridge; otherwise 0 */
};

/* Why there is no topology, or NULL if there is one. Without one, nothing below finds anything. */
const char *machine_problem(void);

/* Lists network interfaces and RDMA cards, in the order of the PCI tree. Returns how many. */
int machine_list_nics(const char **names, int most);

/* `name` is an interface or an RDMA card, which may be followed by ":PORT". */
bool machine_locate_nic(const char *name, struct pci_address *address);

struct distance machine_distance_between(struct pci_address one, struct pci_address other);
struct distance machine_distance_to_cpus(struct pci_address device, const cpu_set_t *cpus);

#endif

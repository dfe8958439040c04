/* Which NIC is nearest to a rank, by hwloc's view of the host. hwloc is loaded on first use. */
#pragma once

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

struct nic {
    const char *name;     /* an interface or an RDMA card */
    const char *pci_path; /* under /sys/devices; NULL to find it by its name */
};

/* A rank is at its GPU if it has one, and otherwise at its CPUs. */
struct affinity {
    bool has_gpu;
    struct pci_address gpu;
    cpu_set_t cpus;
};

/* The calling thread's, with a CUDA device or with RONDO_DEVICE_HOST. */
rondo_status affinity_find(int device, struct affinity *affinity);

struct distance nic_distance(const struct nic *nic, const struct affinity *affinity);

/*
 * An index into `nics`. Ranks take turns among NICs that are equally near, as all are without
 * hwloc: `turn` is the rank's number on its host. With fewer than two NICs, nothing is loaded.
 */
int nic_nearest(const struct nic *nics, int count, const struct affinity *affinity, int turn);

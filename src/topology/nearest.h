/* Which NIC is nearest to a rank. */
#ifndef RONDO_TOPOLOGY_NEAREST_H
#define RONDO_TOPOLOGY_NEAREST_H

#include "topology/machine.h"

struct nic {
    const char *name;     /* an interface or an RDMA card */
    const char *pci_path; /* under /sys/devices; NULL to find it by its name */
};

/* A rank is at its GPU if it has one, and otherwise at its CPUs. */
struct seat {
    bool has_gpu;
    struct pci_address gpu;
    cpu_set_t cpus;
};

/* The calling thread's, with a CUDA device or with RONDO_DEVICE_HOST. */
rondo_status seat_find(int device, struct seat *seat);

struct distance nic_distance(const struct nic *nic, const struct seat *seat);

/*
 * An index into `nics`. Ranks take turns among NICs that are equally near, as all are without
 * hwloc: `turn` is the rank's number on its host. With fewer than two NICs, nothing is loaded.
 */
int nic_nearest(const struct nic *nics, int count, const struct seat *seat, int turn);

#endif

#include "topology/nearest.h"

#include <stddef.h>

rondo_status seat_find(int device, struct seat *seat) {
    *seat = (struct seat){.has_gpu = device != RONDO_DEVICE_HOST};
    /* With more CPUs than a set holds this fails, and all NICs are then equally near. */
    if (sched_getaffinity(0, sizeof seat->cpus, &seat->cpus) != 0) {
        CPU_ZERO(&seat->cpus);
    }
    return seat->has_gpu ? pci_address_of_gpu(device, &seat->gpu) : RONDO_OK;
}

struct distance nic_distance(const struct nic *nic, const struct seat *seat) {
    struct pci_address address;
    const bool is_located = (nic->pci_path && pci_address_in_path(nic->pci_path, &address)) ||
                            (nic->name && machine_locate_nic(nic->name, &address));
    if (!is_located) {
        return (struct distance){SCOPE_UNKNOWN, 0};
    }
    if (seat->has_gpu) {
        const struct distance distance = machine_distance_between(address, seat->gpu);
        if (distance.scope != SCOPE_UNKNOWN) {
            return distance;
        }
    }
    return machine_distance_to_cpus(address, &seat->cpus);
}

static int remoteness(const struct nic *nic, const struct seat *seat) {
    const int more_bridges_than_any_path = 1024;
    const struct distance distance = nic_distance(nic, seat);
    return (int)distance.scope * more_bridges_than_any_path + distance.bridges;
}

int nic_nearest(const struct nic *nics, int count, const struct seat *seat, int turn) {
    if (count < 2) {
        return 0;
    }
    int least = remoteness(&nics[0], seat);
    int ties = 1;
    for (int i = 1; i < count; i++) {
        const int next = remoteness(&nics[i], seat);
        if (next < least) {
            least = next;
            ties = 1;
        } else if (next == least) {
            ties++;
        }
    }
    int to_pass = turn % ties;
    for (int i = 0; i < count; i++) {
        if (remoteness(&nics[i], seat) == least && to_pass-- == 0) {
            return i;
        }
    }
    return 0;
}

/* How this host's GPUs are joined, by NVLink and by PCI. NVML is loaded on first use. */
#pragma once

#include "topology/nvml.h"
#include "topology/pci.h"

#include <stdint.h>

enum gpu_route {
    GPU_ROUTE_UNKNOWN, /* NVML does not know both GPUs, or they are the same one */
    GPU_ROUTE_PCI,
    GPU_ROUTE_NVLINK,
    GPU_ROUTE_NVSWITCH,
    GPU_ROUTE_DOWN /* NVLink should join them, but no link works */
};

struct gpu_path {
    enum gpu_route route;
    int links; /* that work */
};

/* Where one GPU's NVLinks lead. It is small enough for an all-gather. */
struct gpu_links {
    struct pci_address gpu;
    bool is_known;   /* to NVML */
    int to_switches; /* that work */
    int count;
    struct link_to_gpu {
        uint32_t domain;
        uint8_t bus;
        uint8_t device;
        bool works;
    } to_gpus[NVML_MOST_LINKS];
};

/* What the path between two GPUs crosses in the PCI tree. */
enum pci_distance {
    PCI_DISTANCE_UNKNOWN,
    PCI_ONE_SWITCH,
    PCI_SWITCHES,
    PCI_ONE_NUMA_NODE, /* one host bridge, or several */
    PCI_NUMA_NODES
};

/* Why NVML cannot be used, or NULL if it can. */
const char *nvlink_problem(void);

/* Lists the GPUs, whatever CUDA_VISIBLE_DEVICES says. Returns how many. */
int nvlink_list_gpus(struct pci_address *gpus, int most);

/* It asks the driver about each link each time, since links fail while a process lives. */
struct gpu_links nvlink_read(struct pci_address gpu);

struct gpu_path nvlink_path(const struct gpu_links *one, const struct gpu_links *other);

/* Reads the links of both. */
struct gpu_path nvlink_path_between(struct pci_address one, struct pci_address other);

enum pci_distance pci_distance_between(struct pci_address one, struct pci_address other);

/* False too if NVML cannot tell. */
bool nvml_denies_peer_access(struct pci_address one, struct pci_address other);

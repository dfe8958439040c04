/* Which of this host's GPUs have working NVLinks. NVML is loaded on first use. */
#pragma once

#include "topology/pci.h"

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

/* Why NVML cannot be used, or NULL if it can. */
const char *nvlink_problem(void);

/* Lists the GPUs, whatever CUDA_VISIBLE_DEVICES says. Returns how many. */
int nvlink_list_gpus(struct pci_address *gpus, int most);

/* It asks the driver each time, since links fail while a process lives. */
struct gpu_path nvlink_path_between(struct pci_address one, struct pci_address other);

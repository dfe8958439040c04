/* Where a device sits on the PCI bus. */
#pragma once

#include "rondo.h"

#include <stdbool.h>

struct pci_address {
    unsigned domain;
    unsigned bus;
    unsigned device;
    unsigned function;
};

struct pci_text {
    char string[40];
};

static inline bool pci_address_equal(struct pci_address a, struct pci_address b) {
    return a.domain == b.domain && a.bus == b.bus && a.device == b.device &&
           a.function == b.function;
}

/* As in "0000:3b:00.0". */
struct pci_text pci_address_text(struct pci_address address);

/* Finds the last address in a path under /sys/devices. A bare address is such a path too. */
bool pci_address_in_path(const char *path, struct pci_address *address);

/* The CUDA driver must be loaded. */
rondo_status pci_address_of_gpu(int ordinal, struct pci_address *address);

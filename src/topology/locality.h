/* Keeps a thread and its memory on the NUMA node of a GPU. A failure costs only speed. */
#pragma once

#include "topology/pci.h"

#include <sched.h>
#include <stddef.h>

struct locality {
    int numa_node;  /* or -1 */
    cpu_set_t cpus; /* empty if they are unknown */
};

/* The kernel's view of the device. `root` is put before /sys: it is "" except in tests. */
struct locality locality_find(const char *root, struct pci_address device);

/* Narrows the calling thread's affinity to those CPUs, unless it may run on none of them. */
void locality_bind_thread(const struct locality *locality);

/* Call it before the pages are first touched or pinned. `memory` starts on a page. */
void locality_place_memory(const struct locality *locality, void *memory, size_t bytes);

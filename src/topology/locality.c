#include "topology/locality.h"

#include "util/system.h"

#include <ctype.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MOST_NUMA_NODES = 1024,
    NODES_IN_A_WORD = CHAR_BIT * sizeof(unsigned long),
    ATTRIBUTE_BYTES = 4096
};

static void read_attribute(const char *root, struct pci_address device, const char *name,
                           char text[ATTRIBUTE_BYTES]) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/sys/bus/pci/devices/%s/%s", root,
             pci_address_text(device).string, name);
    file_read_start(path, text, ATTRIBUTE_BYTES);
}

/* As in "0-23,48-71". */
static void read_cpu_list(char *list, cpu_set_t *cpus) {
    while (isdigit((unsigned char)*list)) {
        const unsigned long first = strtoul(list, &list, 10);
        const unsigned long last = *list == '-' ? strtoul(list + 1, &list, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++) {
            CPU_SET(cpu, cpus);
        }
        list += *list == ',';
    }
}

struct locality locality_find(const char *root, struct pci_address device) {
    struct locality locality = {.numa_node = -1};
    char text[ATTRIBUTE_BYTES];
    read_attribute(root, device, "local_cpulist", text);
    read_cpu_list(text, &locality.cpus);
    read_attribute(root, device, "numa_node", text);
    const long node = strtol(text, NULL, 10);
    if (isdigit((unsigned char)text[0]) && node < MOST_NUMA_NODES) {
        locality.numa_node = (int)node;
    }
    return locality;
}

/* The kernel refuses an empty set, which leaves the thread where the user put it. */
void locality_bind_thread(const struct locality *locality) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        CPU_AND(&allowed, &allowed, &locality->cpus);
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
}

/* The node is only preferred, so that a full one is no error. */
void locality_place_memory(const struct locality *locality, void *memory, size_t bytes) {
    if (locality->numa_node < 0) {
        return;
    }
    unsigned long nodes[MOST_NUMA_NODES / NODES_IN_A_WORD] = {0};
    nodes[locality->numa_node / NODES_IN_A_WORD] = 1UL << locality->numa_node % NODES_IN_A_WORD;
    /* The kernel reads one bit fewer than it is told. */
    syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, nodes, MOST_NUMA_NODES + 1, 0);
}

#include "topology/nearest.h"

#include <stddef.h>

static const struct distance unknown_distance = {SCOPE_UNKNOWN, 0};

#ifdef RONDO_HAS_HWLOC

#include "util/system.h"
#include "util/util.h"

#include <dlfcn.h>
#include <hwloc.h>
#include <pthread.h>
#include <string.h>

/* The header's inline helpers would make the library link hwloc, so only these are used. */
#define FOR_EACH_HWLOC_FUNCTION(X)                                                                 \
    X(topology_init)                                                                               \
    X(topology_set_components)                                                                     \
    X(topology_set_flags)                                                                          \
    X(topology_set_io_types_filter)                                                                \
    X(topology_load)                                                                               \
    X(topology_destroy)                                                                            \
    X(get_obj_by_depth)                                                                            \
    X(bitmap_isset)

#define MEMBER(name) __typeof__(hwloc_##name) *name;
#define SYMBOL_ROW(name) {"hwloc_" #name, offsetof(struct hwloc_functions, name)},

static struct hwloc_functions { FOR_EACH_HWLOC_FUNCTION(MEMBER) } hwloc;

static const struct symbol symbols[] = {FOR_EACH_HWLOC_FUNCTION(SYMBOL_ROW)};

/* These would move the calling thread among the CPUs, or start drivers that take seconds. */
static const char *const unwanted_components[] = {"x86",  "cuda", "nvml",     "opencl",
                                                  "rsmi", "gl",   "levelzero"};

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static hwloc_topology_t topology;
static const char *problem;

static void load(void) {
    void *library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
    if (!library || symbols_bind(library, symbols, COUNT_OF(symbols), &hwloc)) {
        problem = "libhwloc.so.15, of hwloc 2.1 or later, is not installed";
        return;
    }
    if (hwloc.topology_init(&topology) != 0) {
        problem = "hwloc did not start";
        return;
    }
    for (size_t i = 0; i < COUNT_OF(unwanted_components); i++) {
        hwloc.topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                      unwanted_components[i]);
    }
    /* A container may be denied the CPUs that a device is near. */
    hwloc.topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc.topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    if (hwloc.topology_load(topology) != 0) {
        hwloc.topology_destroy(topology);
        problem = "hwloc could not read the topology";
    }
}

const char *machine_problem(void) {
    pthread_once(&load_once, load);
    return problem;
}

static hwloc_obj_t first_at(int depth) {
    return machine_problem() ? NULL : hwloc.get_obj_by_depth(topology, depth, 0);
}

static struct pci_address address_of(hwloc_obj_t device) {
    const struct hwloc_pcidev_attr_s *pci = &device->attr->pcidev;
    return (struct pci_address){pci->domain, pci->bus, pci->dev, pci->func};
}

static hwloc_obj_t device_at(struct pci_address address) {
    hwloc_obj_t device = first_at(HWLOC_TYPE_DEPTH_PCI_DEVICE);
    while (device && !pci_address_equal(address_of(device), address)) {
        device = device->next_cousin;
    }
    return device;
}

static bool is_nic(hwloc_obj_t named) {
    const hwloc_obj_osdev_type_t type = named->attr->osdev.type;
    return (type == HWLOC_OBJ_OSDEV_NETWORK || type == HWLOC_OBJ_OSDEV_OPENFABRICS) &&
           named->name && named->parent->type == HWLOC_OBJ_PCI_DEVICE;
}

int machine_list_nics(const char **names, int most) {
    int count = 0;
    for (hwloc_obj_t nic = first_at(HWLOC_TYPE_DEPTH_OS_DEVICE); nic; nic = nic->next_cousin) {
        if (is_nic(nic) && count < most) {
            names[count++] = nic->name;
        }
    }
    return count;
}

/* A name may be followed by ":PORT". */
static hwloc_obj_t device_of(const struct nic *nic) {
    struct pci_address address;
    if (nic->pci_path && pci_address_in_path(nic->pci_path, &address)) {
        return device_at(address);
    }
    const size_t length = nic->name ? strcspn(nic->name, ":") : 0;
    hwloc_obj_t each = nic->name ? first_at(HWLOC_TYPE_DEPTH_OS_DEVICE) : NULL;
    for (; each; each = each->next_cousin) {
        if (is_nic(each) && strlen(each->name) == length &&
            strncmp(each->name, nic->name, length) == 0) {
            return each->parent;
        }
    }
    return NULL;
}

/* The group of CPUs to which the device is attached. */
static hwloc_obj_t home_of(hwloc_obj_t device) {
    while (!device->cpuset) {
        device = device->parent;
    }
    return device;
}

static bool holds_any(hwloc_obj_t group, const cpu_set_t *cpus) {
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, cpus) && hwloc.bitmap_isset(group->cpuset, cpu)) {
            return true;
        }
    }
    return false;
}

static struct distance distance_to_cpus(hwloc_obj_t device, const cpu_set_t *cpus) {
    hwloc_obj_t home = home_of(device);
    if (holds_any(home, cpus)) {
        return (struct distance){SCOPE_NUMA_NODE, 0};
    }
    hwloc_obj_t package = home;
    while (package && package->type != HWLOC_OBJ_PACKAGE) {
        package = package->parent;
    }
    return (struct distance){package && holds_any(package, cpus) ? SCOPE_PACKAGE : SCOPE_HOST, 0};
}

static struct distance distance_between(hwloc_obj_t one, hwloc_obj_t other) {
    int up = 0;
    for (hwloc_obj_t mine = one->parent; !mine->cpuset; mine = mine->parent, up++) {
        int down = 0;
        for (hwloc_obj_t theirs = other->parent; !theirs->cpuset; theirs = theirs->parent, down++) {
            if (mine == theirs) {
                const bool is_host_bridge = mine->parent->cpuset != NULL;
                return (struct distance){is_host_bridge ? SCOPE_HOST_BRIDGE : SCOPE_PCI_SWITCH,
                                         up + 1 + down};
            }
        }
    }
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (hwloc.bitmap_isset(home_of(other)->cpuset, cpu)) {
            CPU_SET(cpu, &cpus);
        }
    }
    return distance_to_cpus(one, &cpus);
}

struct distance nic_distance(const struct nic *nic, const struct affinity *affinity) {
    hwloc_obj_t device = device_of(nic);
    if (!device) {
        return unknown_distance;
    }
    hwloc_obj_t gpu = affinity->has_gpu ? device_at(affinity->gpu) : NULL;
    return gpu ? distance_between(device, gpu) : distance_to_cpus(device, &affinity->cpus);
}

#else

const char *machine_problem(void) {
    return "built without hwloc";
}

int machine_list_nics(const char **names, int most) {
    (void)names;
    (void)most;
    return 0;
}

struct distance nic_distance(const struct nic *nic, const struct affinity *affinity) {
    (void)nic;
    (void)affinity;
    return unknown_distance;
}

#endif

rondo_status affinity_find(int device, struct affinity *affinity) {
    *affinity = (struct affinity){.has_gpu = device != RONDO_DEVICE_HOST};
    /* With more CPUs than a set holds this fails, and all NICs are then equally near. */
    if (sched_getaffinity(0, sizeof affinity->cpus, &affinity->cpus) != 0) {
        CPU_ZERO(&affinity->cpus);
    }
    return affinity->has_gpu ? pci_address_of_gpu(device, &affinity->gpu) : RONDO_OK;
}

static int remoteness(const struct nic *nic, const struct affinity *affinity) {
    const int more_bridges_than_any_path = 1024;
    const struct distance distance = nic_distance(nic, affinity);
    return (int)distance.scope * more_bridges_than_any_path + distance.bridges;
}

int nic_nearest(const struct nic *nics, int count, const struct affinity *affinity, int turn) {
    if (count < 2) {
        return 0;
    }
    int least = remoteness(&nics[0], affinity);
    int ties = 1;
    for (int i = 1; i < count; i++) {
        const int next = remoteness(&nics[i], affinity);
        if (next < least) {
            least = next;
            ties = 1;
        } else if (next == least) {
            ties++;
        }
    }
    int to_pass = turn % ties;
    for (int i = 0; i < count; i++) {
        if (remoteness(&nics[i], affinity) == least && to_pass-- == 0) {
            return i;
        }
    }
    return 0;
}

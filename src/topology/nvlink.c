#include "topology/nvlink.h"

#include "topology/nvml.h"
#include "util/system.h"
#include "util/util.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/param.h>

enum {
    MOST_GPUS = 64
};

#define MEMBER(member, symbol, parameters) int(*member) parameters;
#define SYMBOL_ROW(member, symbol, parameters) {#symbol, offsetof(struct nvml_functions, member)},

static struct nvml_functions { FOR_EACH_NVML_FUNCTION(MEMBER) } nvml;

static const struct symbol symbols[] = {FOR_EACH_NVML_FUNCTION(SYMBOL_ROW)};

struct gpu {
    nvml_device handle;
    struct pci_address address;
};

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static const char *problem;
static struct gpu known_gpus[MOST_GPUS];
static int gpu_count;

static struct pci_address address_in(const struct nvml_pci_info *info) {
    return (struct pci_address){info->domain, info->bus, info->device, 0};
}

static void load(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        problem = "libnvidia-ml.so.1 is not installed";
        return;
    }
    if (symbols_bind(library, symbols, COUNT_OF(symbols), &nvml)) {
        problem = "libnvidia-ml.so.1 is too old";
        return;
    }
    unsigned count = 0;
    if (nvml.init() != NVML_SUCCESS || nvml.device_count(&count) != NVML_SUCCESS) {
        problem = "NVML did not start";
        return;
    }
    /* A container may be denied some of the GPUs that are counted. */
    for (unsigned index = 0; index < count && gpu_count < MOST_GPUS; index++) {
        nvml_device handle;
        struct nvml_pci_info info;
        if (nvml.device_at(index, &handle) == NVML_SUCCESS &&
            nvml.pci_info(handle, &info) == NVML_SUCCESS) {
            known_gpus[gpu_count++] = (struct gpu){handle, address_in(&info)};
        }
    }
}

const char *nvlink_problem(void) {
    pthread_once(&load_once, load);
    return problem;
}

int nvlink_list_gpus(struct pci_address *gpus, int most) {
    int count = 0;
    for (; !nvlink_problem() && count < gpu_count && count < most; count++) {
        gpus[count] = known_gpus[count].address;
    }
    return count;
}

static const struct gpu *gpu_at(struct pci_address address) {
    for (int i = 0; i < gpu_count; i++) {
        if (pci_address_equal(known_gpus[i].address, address)) {
            return &known_gpus[i];
        }
    }
    return NULL;
}

/*
 * False if there is no such link. From sm_90 a link's state is a field too, and only that tells a
 * link that sleeps to save power from one that is down.
 */
static bool read_link(const struct gpu *gpu, unsigned link, bool *works) {
    int state = NVML_LINK_INACTIVE;
    const bool has_state = nvml.link_state(gpu->handle, link, &state) == NVML_SUCCESS;
    *works = has_state && state != NVML_LINK_INACTIVE;
    struct nvml_field field = {.id = NVML_FIELD_LINK_STATE, .scope = link};
    if (*works || nvml.fields(gpu->handle, 1, &field) != NVML_SUCCESS ||
        field.result != NVML_SUCCESS) {
        return has_state;
    }
    *works = field.value != NVML_LINK_INACTIVE;
    return true;
}

struct gpu_links nvlink_read(struct pci_address gpu) {
    const struct gpu *known = nvlink_problem() ? NULL : gpu_at(gpu);
    struct gpu_links links = {.gpu = gpu, .is_known = known != NULL};
    for (unsigned link = 0; known && link < NVML_MOST_LINKS; link++) {
        bool works = false;
        if (!read_link(known, link, &works)) {
            continue;
        }
        struct nvml_pci_info info;
        if (nvml.link_far_end(known->handle, link, &info) == NVML_SUCCESS &&
            gpu_at(address_in(&info))) {
            links.to_gpus[links.count++] =
                (struct link_to_gpu){info.domain, (uint8_t)info.bus, (uint8_t)info.device, works};
        } else {
            /* Virtual machines hide the switches, so whatever is not a GPU counts as one. */
            links.to_switches += works;
        }
    }
    return links;
}

struct link_counts {
    int working;
    int down;
};

static struct link_counts count_links(const struct gpu_links *links, struct pci_address peer) {
    struct link_counts counts = {0};
    for (int i = 0; i < links->count; i++) {
        const struct link_to_gpu *link = &links->to_gpus[i];
        const struct pci_address far_end = {link->domain, link->bus, link->device, 0};
        if (pci_address_equal(far_end, peer)) {
            counts.working += link->works;
            counts.down += !link->works;
        }
    }
    return counts;
}

static bool driver_routes_over_nvlink(const struct gpu *one, const struct gpu *other) {
    int status = 0;
    return nvml.p2p_status(one->handle, other->handle, NVML_P2P_OVER_NVLINK, &status) ==
               NVML_SUCCESS &&
           status == NVML_P2P_OK;
}

/* False unless they are two GPUs, and NVML knows both. */
static bool find_pair(struct pci_address one, struct pci_address other, const struct gpu **first,
                      const struct gpu **second) {
    if (pci_address_equal(one, other) || nvlink_problem()) {
        return false;
    }
    *first = gpu_at(one);
    *second = gpu_at(other);
    return *first && *second;
}

struct gpu_path nvlink_path(const struct gpu_links *one, const struct gpu_links *other) {
    const struct gpu *first;
    const struct gpu *second;
    if (!one->is_known || !other->is_known || !find_pair(one->gpu, other->gpu, &first, &second)) {
        return (struct gpu_path){GPU_ROUTE_UNKNOWN, 0};
    }
    const struct link_counts out = count_links(one, other->gpu);
    const struct link_counts back = count_links(other, one->gpu);
    if (out.working && back.working) {
        return (struct gpu_path){GPU_ROUTE_NVLINK, MIN(out.working, back.working)};
    }
    if (one->to_switches && other->to_switches) {
        return (struct gpu_path){GPU_ROUTE_NVSWITCH, MIN(one->to_switches, other->to_switches)};
    }
    /* Idle links alone prove nothing: a PCIe card without a bridge has them too. */
    const bool expects_nvlink = out.down || back.down || driver_routes_over_nvlink(first, second);
    return (struct gpu_path){expects_nvlink ? GPU_ROUTE_DOWN : GPU_ROUTE_PCI, 0};
}

struct gpu_path nvlink_path_between(struct pci_address one, struct pci_address other) {
    const struct gpu *first;
    const struct gpu *second;
    if (!find_pair(one, other, &first, &second)) {
        return (struct gpu_path){GPU_ROUTE_UNKNOWN, 0};
    }
    const struct gpu_links out = nvlink_read(one);
    const struct gpu_links back = nvlink_read(other);
    return nvlink_path(&out, &back);
}

enum pci_distance pci_distance_between(struct pci_address one, struct pci_address other) {
    const struct gpu *first;
    const struct gpu *second;
    int level = 0;
    if (!find_pair(one, other, &first, &second) ||
        nvml.common_ancestor(first->handle, second->handle, &level) != NVML_SUCCESS) {
        return PCI_DISTANCE_UNKNOWN;
    }
    if (level <= NVML_ONE_SWITCH) {
        return PCI_ONE_SWITCH;
    }
    if (level <= NVML_SWITCHES) {
        return PCI_SWITCHES;
    }
    return level <= NVML_NUMA_NODE ? PCI_ONE_NUMA_NODE : PCI_NUMA_NODES;
}

static bool denies(const struct gpu *one, const struct gpu *other, int capability) {
    int status = 0;
    return nvml.p2p_status(one->handle, other->handle, capability, &status) == NVML_SUCCESS &&
           status != NVML_P2P_OK;
}

bool nvml_denies_peer_access(struct pci_address one, struct pci_address other) {
    const struct gpu *first;
    const struct gpu *second;
    return find_pair(one, other, &first, &second) &&
           (denies(first, second, NVML_P2P_READ) || denies(first, second, NVML_P2P_WRITE));
}

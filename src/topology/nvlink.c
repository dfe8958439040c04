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

struct link_counts {
    int to_peer;
    int to_switches;
    int down_to_peer;
};

static struct link_counts count_links(const struct gpu *gpu, const struct gpu *peer) {
    struct link_counts counts = {0};
    for (unsigned link = 0; link < NVML_MOST_LINKS; link++) {
        int state = 0;
        if (nvml.link_state(gpu->handle, link, &state) != NVML_SUCCESS) {
            continue;
        }
        struct nvml_pci_info info;
        const bool has_far_end = nvml.link_far_end(gpu->handle, link, &info) == NVML_SUCCESS;
        const struct gpu *far_end = has_far_end ? gpu_at(address_in(&info)) : NULL;
        if (state != NVML_LINK_ACTIVE) {
            counts.down_to_peer += far_end == peer;
        } else if (far_end) {
            counts.to_peer += far_end == peer;
        } else {
            /* Virtual machines hide the switches, so whatever is not a GPU counts as one. */
            counts.to_switches++;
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

struct gpu_path nvlink_path_between(struct pci_address one, struct pci_address other) {
    const bool can_ask = !pci_address_equal(one, other) && !nvlink_problem();
    const struct gpu *first = can_ask ? gpu_at(one) : NULL;
    const struct gpu *second = can_ask ? gpu_at(other) : NULL;
    if (!first || !second) {
        return (struct gpu_path){GPU_ROUTE_UNKNOWN, 0};
    }
    const struct link_counts out = count_links(first, second);
    const struct link_counts back = count_links(second, first);
    if (out.to_peer && back.to_peer) {
        return (struct gpu_path){GPU_ROUTE_NVLINK, MIN(out.to_peer, back.to_peer)};
    }
    if (out.to_switches && back.to_switches) {
        return (struct gpu_path){GPU_ROUTE_NVSWITCH, MIN(out.to_switches, back.to_switches)};
    }
    /* Idle links alone prove nothing: a PCIe card without a bridge has them too. */
    const bool expects_nvlink =
        out.down_to_peer || back.down_to_peer || driver_routes_over_nvlink(first, second);
    return (struct gpu_path){expects_nvlink ? GPU_ROUTE_DOWN : GPU_ROUTE_PCI, 0};
}

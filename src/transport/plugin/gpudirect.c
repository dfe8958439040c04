#include "transport/plugin/gpudirect.h"

#include "util/log.h"

enum {
    /* A switch shows as an upstream bridge, and a downstream one for each device. */
    BRIDGES_OF_ONE_SWITCH = 3
};

enum p2p_level gpudirect_level_for(struct distance distance) {
    switch (distance.scope) {
    case SCOPE_PCI_SWITCH:
        return distance.bridges <= BRIDGES_OF_ONE_SWITCH ? P2P_LEVEL_PIX : P2P_LEVEL_PXB;
    case SCOPE_HOST_BRIDGE:
    case SCOPE_NUMA_NODE:
        return P2P_LEVEL_PHB;
    default:
        return P2P_LEVEL_SYS;
    }
}

static bool has_rdma(int ordinal) {
    int has = 0;
    return cuda.device_attribute(&has, CU_DEVICE_HAS_RDMA, ordinal) == CU_SUCCESS && has;
}

/* NULL if the NIC is near enough. */
static const char *why_too_far(const struct net_properties_v12 *device, enum p2p_level level,
                               int ordinal) {
    if (level == P2P_LEVEL_SYS) {
        return NULL;
    }
    if (level < P2P_LEVEL_PIX) {
        return "NCCL_NET_GDR_LEVEL turns it off";
    }
    if (machine_problem()) {
        log_once(LOG_WARN,
                 "GPUDirect is off, since the distance from GPU to NIC is unknown: %s. "
                 "NCCL_NET_GDR_LEVEL=SYS turns it on",
                 machine_problem());
        return "the distance is unknown";
    }
    struct affinity affinity;
    if (affinity_find(ordinal, &affinity) != RONDO_OK) {
        return rondo_last_error();
    }
    const struct nic nic = {device->name, device->pci_path};
    const struct distance distance = nic_distance(&nic, &affinity);
    if (distance.scope == SCOPE_UNKNOWN) {
        return "the NIC is not in the PCI tree, so it needs NCCL_NET_GDR_LEVEL=SYS";
    }
    return gpudirect_level_for(distance) <= level
               ? NULL
               : "they are further apart than NCCL_NET_GDR_LEVEL allows";
}

static const char *why_unusable(const struct net_properties_v12 *device, enum p2p_level level,
                                int ordinal) {
    if (!(device->memory_kinds & NET_MEMORY_CUDA)) {
        return "the plugin takes no device memory";
    }
    if (!has_rdma(ordinal)) {
        return "the GPU does not support it";
    }
    return why_too_far(device, level == P2P_LEVEL_DEFAULT ? P2P_LEVEL_PXB : level, ordinal);
}

bool gpudirect_is_usable(const struct plugin_instance *instance, const struct settings *settings,
                         int ordinal) {
    const struct net_properties_v12 *device = plugin_properties(instance);
    const char *why_not = why_unusable(device, settings->net_gdr_level, ordinal);
    if (why_not) {
        log_info("GPUDirect is off between GPU %d and %s: %s", ordinal, device->name, why_not);
    } else {
        log_info("GPUDirect is on between GPU %d and %s", ordinal, device->name);
    }
    return !why_not;
}

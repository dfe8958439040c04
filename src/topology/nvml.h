/* The part of NVIDIA's management library that Rondo uses. It is loaded at run time. */
#pragma once

typedef struct nvml_device_handle *nvml_device;

/* nvmlPciInfo_t */
struct nvml_pci_info {
    char legacy_bus_id[16];
    unsigned domain;
    unsigned bus;
    unsigned device;
    unsigned device_id;
    unsigned subsystem_id;
    char bus_id[32];
};

/* nvmlFieldValue_t, with a value that is an unsigned int. */
struct nvml_field {
    unsigned id;
    unsigned scope;
    long long times[2];
    int type;
    int result;
    unsigned value;
    unsigned rest_of_value;
};

enum {
    NVML_SUCCESS = 0,
    NVML_LINK_INACTIVE = 0,
    NVML_FIELD_LINK_STATE = 165,
    NVML_P2P_READ = 0,
    NVML_P2P_WRITE = 1,
    NVML_P2P_OVER_NVLINK = 2,
    NVML_P2P_OK = 0,
    NVML_ONE_SWITCH = 10,
    NVML_SWITCHES = 20,
    NVML_HOST_BRIDGE = 30,
    NVML_NUMA_NODE = 40,
    NVML_SYSTEM = 50,
    NVML_MOST_LINKS = 36
};

/* Columns: member, symbol, parameters. Each returns an nvmlReturn_t. */
#define FOR_EACH_NVML_FUNCTION(X)                                                                  \
    X(init, nvmlInit_v2, (void))                                                                   \
    X(device_count, nvmlDeviceGetCount_v2, (unsigned *count))                                      \
    X(device_at, nvmlDeviceGetHandleByIndex_v2, (unsigned index, nvml_device *device))             \
    X(pci_info, nvmlDeviceGetPciInfo_v3, (nvml_device device, struct nvml_pci_info * info))        \
    X(link_state, nvmlDeviceGetNvLinkState, (nvml_device device, unsigned link, int *state))       \
    X(link_far_end, nvmlDeviceGetNvLinkRemotePciInfo_v2,                                           \
      (nvml_device device, unsigned link, struct nvml_pci_info *info))                             \
    X(fields, nvmlDeviceGetFieldValues,                                                            \
      (nvml_device device, int count, struct nvml_field *fields))                                  \
    X(common_ancestor, nvmlDeviceGetTopologyCommonAncestor,                                        \
      (nvml_device one, nvml_device other, int *level))                                            \
    X(p2p_status, nvmlDeviceGetP2PStatus,                                                          \
      (nvml_device one, nvml_device other, int capability, int *status))

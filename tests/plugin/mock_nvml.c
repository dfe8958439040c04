/*
 * Stands in for libnvidia-ml.so.1. MOCK_NVML describes the GPUs, as in "12=92,s,!92 92=12,-": each
 * one's PCI bus, and where its links lead. "s" is a switch, "!" marks a link that is down, and "-"
 * is one that is down with no far end. With MOCK_NVML_ROUTED set, the driver means to use NVLink.
 */
#include "topology/nvml.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    NOT_SUPPORTED = 3,
    DRIVER_NOT_LOADED = 9,
    P2P_NOT_SUPPORTED = 5
};

#define DECLARE(member, symbol, parameters)                                                        \
    __attribute__((visibility("default"))) int symbol parameters;
FOR_EACH_NVML_FUNCTION(DECLARE)

/* NULL if the list, which ends at a space unless that is the separator, is shorter. */
static const char *item_at(const char *list, char separator, unsigned index) {
    for (; list && index > 0; index--) {
        list += strcspn(list, separator == ',' ? ", " : " ");
        list = *list == separator ? list + 1 : NULL;
    }
    return list;
}

static const char *text_of(nvml_device device) {
    return item_at(getenv("MOCK_NVML"), ' ', (unsigned)(uintptr_t)device - 1);
}

static const char *link_of(nvml_device device, unsigned link) {
    const char *links = text_of(device);
    links += strcspn(links, "= ");
    return *links == '=' ? item_at(links + 1, ',', link) : NULL;
}

static struct nvml_pci_info info_of(const char *bus) {
    if (*bus == 's') {
        return (struct nvml_pci_info){.domain = 0xffffffff, .bus = 0xff, .device = 0xff};
    }
    return (struct nvml_pci_info){.bus = (unsigned)strtoul(bus, NULL, 16)};
}

int nvmlInit_v2(void) {
    return getenv("MOCK_NVML") ? NVML_SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; item_at(getenv("MOCK_NVML"), ' ', *count);) {
        ++*count;
    }
    return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvml_device *device) {
    *device = (nvml_device)(uintptr_t)(index + 1);
    return NVML_SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(nvml_device device, struct nvml_pci_info *info) {
    *info = info_of(text_of(device));
    return NVML_SUCCESS;
}

int nvmlDeviceGetNvLinkState(nvml_device device, unsigned link, int *state) {
    const char *text = link_of(device, link);
    *state = text && *text != '!' && *text != '-';
    return text ? NVML_SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(nvml_device device, unsigned link,
                                        struct nvml_pci_info *info) {
    const char *text = link_of(device, link);
    if (!text || *text == '-') {
        return NOT_SUPPORTED;
    }
    *info = info_of(text + (*text == '!'));
    return NVML_SUCCESS;
}

int nvmlDeviceGetP2PStatus(nvml_device one, nvml_device other, int capability, int *status) {
    const bool is_routed = capability != NVML_P2P_OVER_NVLINK || getenv("MOCK_NVML_ROUTED");
    *status = one != other && is_routed ? NVML_P2P_OK : P2P_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

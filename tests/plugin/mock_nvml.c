/*
 * Stands in for libnvidia-ml.so.1. MOCK_NVML describes the GPUs, as in "12=92,s,!92 92=12,-": each
 * one's PCI bus, and where its links lead. "s" is a switch, "!" marks a link that is down, and "-"
 * is one that is down with no far end. "~" marks one that sleeps. With MOCK_NVML_ROUTED set, the
 * driver means to use NVLink.
 *
 * MOCK_NVML_TREE has four characters for each GPU, as in "0000 0001 1000": its NUMA node, host
 * bridge, outer PCI switch and inner one. MOCK_NVML_NO_P2P lists pairs of buses, as in "12-92".
 */
#include "topology/nvml.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    NOT_SUPPORTED = 3,
    DRIVER_NOT_LOADED = 9,
    P2P_NOT_SUPPORTED = 5,
    LINK_ASLEEP = 2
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
    *state = text && *text != '!' && *text != '-' && *text != '~';
    return text ? NVML_SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetFieldValues(nvml_device device, int count, struct nvml_field *fields) {
    for (struct nvml_field *field = fields; field < fields + count; field++) {
        int state = 0;
        field->result = field->id == NVML_FIELD_LINK_STATE
                            ? nvmlDeviceGetNvLinkState(device, field->scope, &state)
                            : NOT_SUPPORTED;
        const bool sleeps = field->result == NVML_SUCCESS && *link_of(device, field->scope) == '~';
        field->value = sleeps ? LINK_ASLEEP : (unsigned)state;
    }
    return NVML_SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(nvml_device device, unsigned link,
                                        struct nvml_pci_info *info) {
    const char *text = link_of(device, link);
    if (!text || *text == '-') {
        return NOT_SUPPORTED;
    }
    *info = info_of(text + (*text == '!' || *text == '~'));
    return NVML_SUCCESS;
}

static const char *place_in_tree(nvml_device device) {
    return item_at(getenv("MOCK_NVML_TREE"), ' ', (unsigned)(uintptr_t)device - 1);
}

int nvmlDeviceGetTopologyCommonAncestor(nvml_device one, nvml_device other, int *level) {
    static const int levels[] = {NVML_SYSTEM, NVML_NUMA_NODE, NVML_HOST_BRIDGE, NVML_SWITCHES,
                                 NVML_ONE_SWITCH};
    const char *first = place_in_tree(one);
    const char *second = place_in_tree(other);
    if (!first || !second) {
        return NOT_SUPPORTED;
    }
    size_t shared = 0;
    while (levels[shared] != NVML_ONE_SWITCH && first[shared] == second[shared]) {
        shared++;
    }
    *level = levels[shared];
    return NVML_SUCCESS;
}

static bool is_listed_without_p2p(nvml_device one, nvml_device other) {
    char pair[24];
    snprintf(pair, sizeof pair, "%02x-%02x", info_of(text_of(one)).bus,
             info_of(text_of(other)).bus);
    const char *list = getenv("MOCK_NVML_NO_P2P");
    return list && strstr(list, pair);
}

int nvmlDeviceGetP2PStatus(nvml_device one, nvml_device other, int capability, int *status) {
    const bool is_routed = capability != NVML_P2P_OVER_NVLINK || getenv("MOCK_NVML_ROUTED");
    const bool is_denied = is_listed_without_p2p(one, other) || is_listed_without_p2p(other, one);
    *status = one != other && is_routed && !is_denied ? NVML_P2P_OK : P2P_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

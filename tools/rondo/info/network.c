#include "rondo/info/network.h"

#include "topology/nearest.h"
#include "topology/nvlink.h"
#include "transport/plugin/loader.h"

#include <stdio.h>

enum {
    MOST_LISTED = PLUGIN_MOST_DEVICES
};

struct nic_list {
    struct nic nics[MOST_LISTED];
    int count;
};

static void print_plugin(const struct plugin *plugin) {
    printf("Network: %s, from %s through ABI v%d\n", plugin->calls.name, plugin->path,
           plugin->version);
    for (int i = 0; i < plugin->device_count; i++) {
        const struct net_properties_v5 *device = &plugin->devices[i];
        printf("  %s: %d Mbit/s, %s memory, receives in groups of %d\n", device->name,
               device->megabits, device->memory_kinds & NET_MEMORY_CUDA ? "host and GPU" : "host",
               device->most_grouped);
    }
}

static struct nic_list list_nics(const struct plugin *plugin) {
    struct nic_list list = {0};
    const char *names[MOST_LISTED];
    list.count = plugin ? plugin->device_count : machine_list_nics(names, MOST_LISTED);
    for (int i = 0; i < list.count; i++) {
        list.nics[i].name = plugin ? plugin->devices[i].name : names[i];
        list.nics[i].pci_path = plugin ? plugin->devices[i].pci_path : NULL;
    }
    return list;
}

static void print_nearest(const struct nic_list *list, const struct seat *seat) {
    static const char *const scopes[] = {
        [SCOPE_PCI_SWITCH] = "same PCI switch", [SCOPE_HOST_BRIDGE] = "same host bridge",
        [SCOPE_NUMA_NODE] = "same NUMA node",   [SCOPE_PACKAGE] = "same package",
        [SCOPE_HOST] = "another package",       [SCOPE_UNKNOWN] = "place unknown"};
    const int first = nic_nearest(list->nics, list->count, seat, 0);
    for (int turn = 0; turn < list->count; turn++) {
        const int index = nic_nearest(list->nics, list->count, seat, turn);
        if (turn > 0 && index == first) {
            break;
        }
        printf("%s ", list->nics[index].name);
    }
    printf("(%s)\n", scopes[nic_distance(&list->nics[first], seat).scope]);
}

static void print_nearest_nics(const struct nic_list *list, const struct pci_address *gpus,
                               int gpu_count) {
    struct seat seat;
    if (machine_problem() || list->count == 0 || seat_find(RONDO_DEVICE_HOST, &seat) != RONDO_OK) {
        printf("Nearest NICs: unknown: %s\n",
               machine_problem() ? machine_problem() : "hwloc sees no NIC on the PCI bus");
        return;
    }
    fputs("Nearest NICs:\n  these CPUs: ", stdout);
    print_nearest(list, &seat);
    seat.has_gpu = true;
    for (int i = 0; i < gpu_count; i++) {
        seat.gpu = gpus[i];
        printf("  GPU %s: ", pci_address_text(gpus[i]).string);
        print_nearest(list, &seat);
    }
}

static void print_path(struct gpu_path path) {
    static const char *const routes[] = {[GPU_ROUTE_UNKNOWN] = "-",
                                         [GPU_ROUTE_PCI] = "PCI",
                                         [GPU_ROUTE_NVLINK] = "NV",
                                         [GPU_ROUTE_NVSWITCH] = "SW",
                                         [GPU_ROUTE_DOWN] = "DOWN"};
    char cell[16];
    snprintf(cell, sizeof cell, "%s%.0d", routes[path.route], path.links);
    printf(" %4s", cell);
}

static void print_nvlinks(const struct pci_address *gpus, int count) {
    if (nvlink_problem()) {
        printf("NVLink: unknown: %s\n", nvlink_problem());
        return;
    }
    if (count < 2) {
        puts("NVLink: none, with fewer than two GPUs");
        return;
    }
    puts("NVLink: NVn is n working links, and SWn is n through switches");
    for (int row = 0; row < count; row++) {
        printf("  GPU %s:", pci_address_text(gpus[row]).string);
        for (int column = 0; column < count; column++) {
            print_path(nvlink_path_between(gpus[row], gpus[column]));
        }
        putchar('\n');
    }
}

bool print_network(const struct settings *settings) {
    const struct plugin *plugin = NULL;
    const bool is_usable = plugin_choose(settings, &plugin) == RONDO_OK;
    if (plugin) {
        print_plugin(plugin);
    } else if (is_usable) {
        puts("Network: TCP, with no plugin");
    } else {
        printf("Network: unusable: %s\n", rondo_last_error());
    }
    struct pci_address gpus[MOST_LISTED];
    const int gpu_count = nvlink_list_gpus(gpus, MOST_LISTED);
    const struct nic_list nics = list_nics(plugin);
    print_nearest_nics(&nics, gpus, gpu_count);
    print_nvlinks(gpus, gpu_count);
    return is_usable;
}

/* `rondo info`: the build, the machine and the settings. */
#include "algo/algo.h"
#include "config/settings.h"
#include "exec/gpu/kernels/kernel_image.h"
#include "gpu/driver.h"
#include "reduce/reduce.h"
#include "rondo/analyze/input/source.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/info/pytorch.h"
#include "socket/tls/encryption.h"
#include "socket/tls/openssl.h"
#include "socket/tls/tls.h"
#include "topology/nearest.h"
#include "topology/nvlink.h"
#include "trace/nvtx.h"
#include "transport/plugin/plugin.h"
#include "util/system.h"
#include "util/util.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

static const char usage[] =
    "usage: rondo info [--settings | --topology]\n\n"
    "Shows the build, the CPUs, the GPUs, the network, PyTorch and the settings that are set.\n";

/* ---- The build, the CPUs and the GPUs ---- */

static bool print_instruction_sets(enum isa wanted) {
    fputs("Instruction sets:", stdout);
    for (int isa = ISA_PORTABLE; isa <= ISA_NEON; isa++) {
        const struct reduce_kernels *kernels = reduce_kernels_for(isa);
        if (kernels) {
            printf(" %s", kernels->name);
        }
    }
    const struct reduce_kernels *in_use = reduce_kernels_for(wanted);
    printf(" (in use: %s)\n", in_use ? in_use->name : "none");
    if (!in_use) {
        complain("RONDO_ISA names an instruction set that this build or this CPU lacks");
    }
    return in_use != NULL;
}

static void print_build(void) {
    char path[PATH_MAX];
    const bool has_drop_in = drop_in_locate(path);
    const char *architectures = gpu_kernel_image.architectures;
    printf("Rondo %s\n", rondo_version());
    printf("Drop-in: %s%s\n", path, has_drop_in ? "" : " (missing)");
    if (!xla_library_locate(path)) {
        printf("For JAX on CPUs: %s (missing)\n", path);
    }
    printf("GPU kernels: %s\n", architectures ? architectures : "none (built without CUDA)");
    printf("NVTX: %s; ", nvtx_is_built_in() ? "yes" : "no (built without its headers)");
    const char *zlib = source_zlib_version();
    printf("zlib: %s\n", zlib ? zlib : "none (analyze cannot read gzip)");
}

static void print_cpu_model(void) {
    static const char key[] = "model name\t: ";
    char text[KIB];
    const char *line =
        file_read_start("/proc/cpuinfo", text, sizeof text) ? strstr(text, key) : NULL;
    if (line) {
        printf(", %.*s", (int)strcspn(line + strlen(key), "\n"), line + strlen(key));
    }
}

static void print_cpus(void) {
    const long online = sysconf(_SC_NPROCESSORS_ONLN);
    cpu_set_t allowed;
    struct utsname system;
    const bool has_mask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    printf("CPUs: %ld usable of %ld", has_mask ? CPU_COUNT(&allowed) : online, online);
    if (uname(&system) == 0) {
        printf(", %s", system.machine);
    }
    print_cpu_model();
    putchar('\n');
}

static rondo_status describe_gpu(int device, struct text *text) {
    char name[256] = "";
    size_t bytes = 0;
    int major = 0;
    int minor = 0;
    int sm_count = 0;
    RETURN_IF_CUDA_FAILED(cuda.device_name(name, sizeof name, device));
    RETURN_IF_CUDA_FAILED(cuda.device_memory(&bytes, device));
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&major, CU_DEVICE_COMPUTE_MAJOR, device));
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&minor, CU_DEVICE_COMPUTE_MINOR, device));
    RETURN_IF_CUDA_FAILED(cuda.device_attribute(&sm_count, CU_DEVICE_MULTIPROCESSOR_COUNT, device));
    text_add(text, "%s, sm_%d%d, %d SMs, %zu MiB", name, major, minor, sm_count, bytes / MIB);
    return RONDO_OK;
}

/* Neighbours that are alike share a line. */
static rondo_status print_gpus(void) {
    int count = 0;
    int version = 0;
    RETURN_IF_FAILED(cuda_driver_load(&count));
    if (count == 0) {
        puts("GPUs: none");
        return RONDO_OK;
    }
    RETURN_IF_CUDA_FAILED(cuda.driver_version(&version));
    printf("GPUs: %d, with a driver for CUDA %d.%d\n", count, version / 1000, version % 1000 / 10);
    for (int first = 0, end = 1; first < count; first = end++) {
        struct text text = {0};
        RETURN_IF_FAILED(describe_gpu(first, &text));
        for (; end < count; end++) {
            struct text other = {0};
            if (describe_gpu(end, &other) != RONDO_OK || strcmp(text.string, other.string) != 0) {
                break;
            }
        }
        printf(end - first > 1 ? "GPU %d: %s (the same up to GPU %d)\n" : "GPU %d: %s\n", first,
               text.string, end - 1);
    }
    return RONDO_OK;
}

/* ---- The network and the topology ---- */

enum {
    MOST_LISTED = PLUGIN_MOST_DEVICES,
    MOST_GPUS_ON_A_SCREEN = 4 /* with a line each */
};

struct nic_list {
    struct nic nics[MOST_LISTED];
    int count;
};

/* Here too, neighbours that are alike share a line. */
static void print_plugin(const struct plugin *plugin) {
    printf("Network: %s, from %s through ABI v%d\n", plugin->calls.name, plugin->path,
           plugin->version);
    for (int i = 0; i < plugin->device_count; i++) {
        const struct net_properties_v12 *device = &plugin->devices[i];
        const struct net_properties_v12 *next = device + 1;
        printf("  %s", device->name);
        if (i + 1 == plugin->device_count || next->megabits != device->megabits ||
            next->memory_kinds != device->memory_kinds ||
            next->most_grouped != device->most_grouped) {
            printf(": %d Mbit/s, %s memory, receives in groups of %d\n", device->megabits,
                   device->memory_kinds & NET_MEMORY_CUDA ? "host and GPU" : "host",
                   device->most_grouped);
        }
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

static void print_nearest(const struct nic_list *list, const struct affinity *affinity) {
    static const char *const scopes[] = {
        [SCOPE_PCI_SWITCH] = "same PCI switch", [SCOPE_HOST_BRIDGE] = "same host bridge",
        [SCOPE_NUMA_NODE] = "same NUMA node",   [SCOPE_PACKAGE] = "same package",
        [SCOPE_HOST] = "another package",       [SCOPE_UNKNOWN] = "place unknown"};
    const int first = nic_nearest(list->nics, list->count, affinity, 0);
    for (int turn = 0; turn < list->count; turn++) {
        const int index = nic_nearest(list->nics, list->count, affinity, turn);
        if (turn > 0 && index == first) {
            break;
        }
        printf("%s ", list->nics[index].name);
    }
    printf("(%s)\n", scopes[nic_distance(&list->nics[first], affinity).scope]);
}

static void print_nearest_nics(const struct nic_list *list, const struct pci_address *gpus,
                               int gpu_count, bool is_full) {
    struct affinity affinity;
    if (machine_problem() || list->count == 0 ||
        affinity_find(RONDO_DEVICE_HOST, &affinity) != RONDO_OK) {
        printf("Nearest NICs: unknown: %s\n",
               machine_problem() ? machine_problem() : "hwloc sees no NIC on the PCI bus");
        return;
    }
    fputs("Nearest NICs:\n  these CPUs: ", stdout);
    print_nearest(list, &affinity);
    if (gpu_count > MOST_GPUS_ON_A_SCREEN && !is_full) {
        printf("  %d GPUs: see `rondo info --topology`\n", gpu_count);
        return;
    }
    affinity.has_gpu = true;
    for (int i = 0; i < gpu_count; i++) {
        affinity.gpu = gpus[i];
        printf("  GPU %s: ", pci_address_text(gpus[i]).string);
        print_nearest(list, &affinity);
    }
}

static void print_nvlink_matrix(const struct pci_address *gpus, int count) {
    static const char *const routes[] = {[GPU_ROUTE_UNKNOWN] = "-",
                                         [GPU_ROUTE_NVLINK] = "NV",
                                         [GPU_ROUTE_NVSWITCH] = "SW",
                                         [GPU_ROUTE_DOWN] = "DOWN"};
    static const char *const distances[] = {[PCI_DISTANCE_UNKNOWN] = "PCI",
                                            [PCI_ONE_SWITCH] = "PIX",
                                            [PCI_SWITCHES] = "PXB",
                                            [PCI_ONE_NUMA_NODE] = "PHB",
                                            [PCI_NUMA_NODES] = "SYS"};
    puts("NVLink: NVn is n working links, SWn n through switches; PIX to SYS as in NCCL_P2P_LEVEL");
    for (int row = 0; row < count; row++) {
        printf("  GPU %s:", pci_address_text(gpus[row]).string);
        for (int column = 0; column < count; column++) {
            const struct gpu_path path = nvlink_path_between(gpus[row], gpus[column]);
            const char *name = path.route == GPU_ROUTE_PCI
                                   ? distances[pci_distance_between(gpus[row], gpus[column])]
                                   : routes[path.route];
            char cell[16];
            snprintf(cell, sizeof cell, "%s%.0d", name, path.links);
            printf(" %4s", cell);
        }
        putchar('\n');
    }
}

static void print_nvlinks(const struct pci_address *gpus, int count, bool is_full) {
    int pairs[GPU_ROUTE_DOWN + 1] = {0};
    int fewest_links = INT_MAX;
    int most_links = 0;
    for (int row = 0; row < count; row++) {
        for (int column = 0; column < row; column++) {
            const struct gpu_path path = nvlink_path_between(gpus[row], gpus[column]);
            pairs[path.route]++;
            fewest_links = path.links ? min_int(fewest_links, path.links) : fewest_links;
            most_links = max_int(most_links, path.links);
        }
    }
    /* Behind switches all pairs have as many links, unless some are down. */
    if (nvlink_problem()) {
        printf("NVLink: unknown: %s\n", nvlink_problem());
    } else if (count < 2) {
        puts("NVLink: none, with fewer than two GPUs");
    } else if (is_full || pairs[GPU_ROUTE_DOWN] > 0 ||
               (pairs[GPU_ROUTE_NVSWITCH] > 0 && fewest_links < most_links)) {
        print_nvlink_matrix(gpus, count);
    } else {
        printf("NVLink: joins %d of %d pairs of GPUs; see `rondo info --topology`\n",
               pairs[GPU_ROUTE_NVLINK] + pairs[GPU_ROUTE_NVSWITCH], count * (count - 1) / 2);
    }
}

/* False if the settings ask for a network that cannot be had. */
static bool print_network(const struct settings *settings, bool is_full) {
    const struct plugin *plugin = NULL;
    const bool is_usable = plugin_choose(settings, NULL, &plugin) == RONDO_OK;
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
    print_nearest_nics(&nics, gpus, gpu_count, is_full);
    print_nvlinks(gpus, gpu_count, is_full);
    return is_usable;
}

/* False if the settings ask for it, and it cannot be had. */
static bool print_encryption(const struct settings *settings) {
    struct settings chosen = *settings;
    const bool is_on = settings->encryption.is_on;
    const struct plugin *plugin = NULL;
    if (encryption_choose(&chosen) != RONDO_OK) {
        printf("Encryption: unusable: %s\n", rondo_last_error());
        return false;
    }
    if (is_on && plugin_choose(settings, NULL, &plugin) == RONDO_OK && plugin) {
        puts("Encryption: unusable: it needs TCP, which NCCL_NET=Socket chooses");
        return false;
    }
    if (tls_problem()) {
        printf("Encryption: off, and unavailable: %s\n", tls_problem());
    } else {
        printf("Encryption: %s %s\n", is_on ? "TLS 1.3, through" : "off; RONDO_ENCRYPT=1 would use",
               openssl.OpenSSL_version(OPENSSL_VERSION));
    }
    return true;
}

/* ---- The settings ---- */

static void print_value(const struct setting_description *setting) {
    printf("  %s=%s", setting->name, setting->value);
    if (setting->origin) {
        printf("  (from %s%s%s)", setting->origin, *setting->default_value ? "; default " : "",
               setting->default_value);
    }
}

static void print_if_set(const struct setting_description *setting, void *context) {
    bool *is_any_set = context;
    if (setting->origin && !setting->ignored) {
        fputs(*is_any_set ? "" : "Settings that are set:\n", stdout);
        *is_any_set = true;
        print_value(setting);
        putchar('\n');
    }
}

static void print_with_help(const struct setting_description *setting, void *context) {
    bool *has_reached_ignored = context;
    if (setting->ignored && !*has_reached_ignored) {
        *has_reached_ignored = true;
        puts("\nAccepted and ignored:");
    }
    print_value(setting);
    if (setting->ignored) {
        printf("  %s\n", setting->help);
        return;
    }
    printf("\n      %s\n      Takes %s.", setting->help, setting->accepted);
    if (setting->alias) {
        printf(" Also read as %s.", setting->alias);
    }
    putchar('\n');
}

/* `settings` is NULL if they are malformed. Gives whether this machine can do what they ask. */
static bool print_summary(const struct settings *settings, bool shows_topology) {
    print_build();
    const bool has_isa = print_instruction_sets(settings ? settings->isa : ISA_AUTO);
    print_cpus();
    if (print_gpus() != RONDO_OK) {
        printf("GPUs: unusable: %s\n", rondo_last_error());
    }
    const bool has_network = settings && print_network(settings, shows_topology);
    const bool has_encryption = settings && print_encryption(settings);
    print_pytorch();
    const bool is_listed = settings_describe(print_if_set, &(bool){false}) == RONDO_OK;
    puts("`rondo info --settings` lists every setting, with its value and its meaning.");
    return has_isa && has_network && has_encryption && is_listed;
}

int info_command(int argc, char **argv) {
    bool lists_settings = false;
    bool shows_topology = false;
    const struct flag flags[] = {
        {0, "settings", SWITCH(&lists_settings), "list every setting instead, with its help"},
        {0, "topology", SWITCH(&shows_topology),
         "also show the NICs nearest to each GPU, and the NVLink matrix"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    refuse_operands(argv + optind);
    /* The settings are shown even after an error, since that is when they help most. */
    struct settings settings;
    struct algo_policy policy;
    const bool has_settings = settings_load(&settings) == RONDO_OK;
    const bool has_policy = has_settings && algo_policy_parse(&settings, &policy) == RONDO_OK;
    bool is_shown = false;
    if (lists_settings) {
        puts("Settings:");
        is_shown = settings_describe(print_with_help, &(bool){false}) == RONDO_OK;
    } else {
        is_shown = print_summary(has_settings ? &settings : NULL, shows_topology);
    }
    return has_policy && is_shown ? EXIT_SUCCESS : EXIT_FAILURE;
}

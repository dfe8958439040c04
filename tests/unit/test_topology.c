/* Nearest NICs and NVLinks, on described machines. */
#include "support/harness.h"
#include "support/plugins.h"
#include "support/process.h"
#include "topology/nearest.h"
#include "topology/nvlink.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/*
 * Package 0, CPU 0: a switch with GPU 12 and mlx5_0; GPU 15 on the same host bridge; eth0.
 * Package 0, CPU 1: GPU 50.
 * Package 1, CPU 2: a switch with GPU 92, mlx5_1 and mlx5_2.
 */
static const struct nic nics[] = {{"eth0", NULL},
                                  {"mlx5_2:1", NULL},
                                  {"mlx5_0:1", NULL},
                                  {"renamed", "/sys/devices/pci0000:90/0000:90:00.0/0000:93:00.0/"},
                                  {"bond0", "/sys/devices/virtual/net/bond0"}};

enum {
    ETH0,
    MLX5_2,
    MLX5_0,
    MLX5_1,
    BOND0
};

static void describe_machine(void) {
    setenv("HWLOC_XMLFILE", "tests/data/two_packages.xml", 1);
    if (machine_problem()) {
        CHECK_THAT(strstr(machine_problem(), "built without") ||
                       strstr(machine_problem(), "not installed"),
                   "%s", machine_problem());
        test_skip(machine_problem());
    }
}

static struct pci_address on_bus(unsigned bus) {
    return (struct pci_address){.bus = bus};
}

static struct affinity at_cpu(int cpu) {
    struct affinity affinity = {0};
    CPU_SET(cpu, &affinity.cpus);
    return affinity;
}

/* Its CPUs are in package 1, which must not count. */
static struct affinity at_gpu(unsigned bus) {
    struct affinity affinity = at_cpu(2);
    affinity.has_gpu = true;
    affinity.gpu = on_bus(bus);
    return affinity;
}

static int nearest(struct affinity affinity, int turn) {
    return nic_nearest(nics, LENGTH(nics), &affinity, turn);
}

static enum scope scope_of(int nic, struct affinity affinity) {
    return nic_distance(&nics[nic], &affinity).scope;
}

static void distances_follow_the_tree(void) {
    describe_machine();
    CHECK_EQUAL(scope_of(MLX5_0, at_gpu(0x12)), SCOPE_PCI_SWITCH);
    CHECK_EQUAL(scope_of(MLX5_0, at_gpu(0x15)), SCOPE_HOST_BRIDGE);
    CHECK_EQUAL(scope_of(ETH0, at_gpu(0x12)), SCOPE_NUMA_NODE);
    CHECK_EQUAL(scope_of(MLX5_0, at_gpu(0x50)), SCOPE_PACKAGE);
    CHECK_EQUAL(scope_of(MLX5_1, at_gpu(0x12)), SCOPE_HOST);
    CHECK_EQUAL(scope_of(BOND0, at_gpu(0x12)), SCOPE_UNKNOWN);
    CHECK_EQUAL(scope_of(ETH0, at_cpu(0)), SCOPE_NUMA_NODE);
    CHECK_EQUAL(scope_of(ETH0, at_cpu(1)), SCOPE_PACKAGE);
    CHECK_EQUAL(scope_of(ETH0, at_cpu(2)), SCOPE_HOST);
}

static void ranks_take_turns_among_the_nearest(void) {
    describe_machine();
    for (int turn = 0; turn < 5; turn++) {
        CHECK_EQUAL(nearest(at_gpu(0x12), turn), MLX5_0);
        CHECK_EQUAL(nearest(at_gpu(0x15), turn), MLX5_0);
        CHECK_EQUAL(nearest(at_gpu(0x92), turn), turn % 2 ? MLX5_1 : MLX5_2);
        CHECK_EQUAL(nearest(at_cpu(1), turn), turn % 2 ? MLX5_0 : ETH0);
    }
}

static void an_unknown_gpu_is_taken_to_be_at_its_cpus(void) {
    describe_machine();
    CHECK_EQUAL(nearest(at_gpu(0x77), 0), MLX5_2);
}

static void without_a_topology_ranks_spread_over_all(void) {
    setenv("HWLOC_SYNTHETIC", "pu:2", 1);
    for (int turn = 0; turn < 7; turn++) {
        CHECK_EQUAL(nearest(at_cpu(0), turn), turn % (int)LENGTH(nics));
    }
}

static void one_nic_and_one_gpu_load_nothing(void) {
    struct affinity affinity;
    CHECK_EQUAL(affinity_find(RONDO_DEVICE_HOST, &affinity), RONDO_OK);
    CHECK_EQUAL(nic_nearest(nics, 1, &affinity, 3), 0);
    CHECK_EQUAL(nvlink_path_between(on_bus(0x12), on_bus(0x12)).route, GPU_ROUTE_UNKNOWN);
    CHECK_EQUAL(find_mappings("libhwloc").count + find_mappings("libnvidia-ml").count, 0);
}

static void describe_gpus(const char *description) {
    setenv("MOCK_NVML", description, 1);
    CHECK(dlopen(in_build_folder("tests/mocks/libnvidia-ml.so.1"), RTLD_NOW));
}

static void check_path(unsigned one, unsigned other, enum gpu_route route, int links) {
    for (int way = 0; way < 2; way++) {
        const struct gpu_path path =
            nvlink_path_between(on_bus(way ? one : other), on_bus(way ? other : one));
        CHECK_THAT(path.route == route && path.links == links, "%x to %x is route %d with %d links",
                   one, other, (int)path.route, path.links);
    }
}

static void only_working_links_count(void) {
    describe_gpus("12=15,15,!15,!92 15=12,12,!12 50=-,- 92=!12");
    check_path(0x12, 0x15, GPU_ROUTE_NVLINK, 2);
    check_path(0x12, 0x92, GPU_ROUTE_DOWN, 0);
    check_path(0x12, 0x50, GPU_ROUTE_PCI, 0);
    check_path(0x15, 0x92, GPU_ROUTE_PCI, 0);
    check_path(0x12, 0x77, GPU_ROUTE_UNKNOWN, 0);
    describe_gpus("12=15,15,!15,!92 15=!12,!12,!12 50=-,- 92=!12");
    check_path(0x12, 0x15, GPU_ROUTE_DOWN, 0);
}

static void switches_join_all_who_reach_them(void) {
    setenv("MOCK_NVML_ROUTED", "1", 1);
    describe_gpus("12=s,s,s 15=s,-,s 92=-,-,-");
    check_path(0x12, 0x15, GPU_ROUTE_NVSWITCH, 2);
    check_path(0x12, 0x92, GPU_ROUTE_DOWN, 0);
}

static void a_link_that_sleeps_works(void) {
    describe_gpus("12=~15,!15 15=~12,!12");
    check_path(0x12, 0x15, GPU_ROUTE_NVLINK, 1);
}

static void gpus_are_as_far_apart_as_their_common_ancestor(void) {
    describe_gpus("1 2 3 4 5 6 7");
    setenv("MOCK_NVML_TREE", "0000 0000 0001 0010 0100 1000", 1);
    static const enum pci_distance expected[] = {
        PCI_ONE_SWITCH, PCI_SWITCHES,         PCI_ONE_NUMA_NODE,   PCI_ONE_NUMA_NODE,
        PCI_NUMA_NODES, PCI_DISTANCE_UNKNOWN, PCI_DISTANCE_UNKNOWN};
    for (unsigned i = 0; i < LENGTH(expected); i++) {
        CHECK_EQUAL(pci_distance_between(on_bus(1), on_bus(2 + i)), expected[i]);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(distances_follow_the_tree),
        CASE(ranks_take_turns_among_the_nearest),
        CASE(an_unknown_gpu_is_taken_to_be_at_its_cpus),
        CASE(without_a_topology_ranks_spread_over_all),
        CASE(one_nic_and_one_gpu_load_nothing),
        CASE(only_working_links_count),
        CASE(switches_join_all_who_reach_them),
        CASE(a_link_that_sleeps_works),
        CASE(gpus_are_as_far_apart_as_their_common_ancestor),
    };
    return RUN_CASES(cases, argc, argv);
}

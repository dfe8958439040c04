/* Which cores a rank has to spare or near its GPU, and the helper threads and channels it gets. */
#include "config/settings.h"
#include "support/harness.h"
#include "topology/locality.h"
#include "topology/spare_cores.h"
#include "transport/tcp/channels.h"

#include <ftw.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    UNSET = -1
};

static struct cpu_limits on_cores(uint64_t machine, int first, int count) {
    struct cpu_limits limits = {.machine = machine};
    for (int core = first; core < first + count; core++) {
        CPU_SET(core, &limits.cores);
    }
    return limits;
}

static int spare_among_equals(int rank_count, struct cpu_limits limits) {
    struct cpu_limits ranks[32];
    for (int rank = 0; rank < rank_count; rank++) {
        ranks[rank] = limits;
    }
    return spare_cores_of(ranks, rank_count, rank_count - 1);
}

static void ranks_of_a_machine_share_its_cores(void) {
    CHECK_EQUAL(spare_among_equals(1, on_cores(1, 0, 2)), 1);
    CHECK_EQUAL(spare_among_equals(2, on_cores(1, 0, 2)), 0);
    CHECK_EQUAL(spare_among_equals(8, on_cores(1, 0, 2)), 0);
    CHECK_EQUAL(spare_among_equals(2, on_cores(1, 0, 16)), 7);
    CHECK_EQUAL(spare_among_equals(3, on_cores(1, 0, 6)), 1);
    CHECK_EQUAL(spare_among_equals(3, on_cores(1, 0, 5)), 0);
    CHECK_EQUAL(spare_among_equals(17, on_cores(1, 0, 34)), 1);

    const struct cpu_limits apart[] = {on_cores(1, 0, 4), on_cores(2, 0, 4)};
    CHECK_EQUAL(spare_cores_of(apart, 2, 0), 3);
}

static void only_cores_in_the_mask_count(void) {
    const struct cpu_limits ranks[] = {on_cores(1, 0, 1), on_cores(1, 1, 4), on_cores(1, 8, 4),
                                       on_cores(1, 10, 8)};
    CHECK_EQUAL(spare_cores_of(ranks, 4, 0), 0);
    CHECK_EQUAL(spare_cores_of(ranks, 4, 1), 3);
    CHECK_EQUAL(spare_cores_of(ranks, 4, 2), 2);
    CHECK_EQUAL(spare_cores_of(ranks, 4, 3), 6);
}

static void ranks_under_a_quota_share_it(void) {
    struct cpu_limits ranks[] = {on_cores(1, 0, 96), on_cores(1, 0, 96), on_cores(1, 0, 96),
                                 on_cores(2, 0, 2)};
    for (size_t rank = 0; rank < LENGTH(ranks); rank++) {
        ranks[rank].quota = 6500;
        ranks[rank].cgroup = rank == 2 ? 8 : 7;
    }
    CHECK_EQUAL(spare_cores_of(ranks, 4, 0), 2);
    CHECK_EQUAL(spare_cores_of(ranks, 4, 2), 5);
    CHECK_EQUAL(spare_cores_of(ranks, 4, 3), 1);
    ranks[2].quota = 500;
    CHECK_EQUAL(spare_cores_of(ranks, 4, 2), 0);
}

/* ---- Reading the quota ---- */

static char root[] = "/tmp/rondo-cgroups-XXXXXX";

static void write_file(const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts;
    (void)kind;
    (void)place;
    return remove(path);
}

static void the_smallest_quota_above_a_process_counts(void) {
    CHECK(mkdtemp(root));
    CHECK_EQUAL(cpu_limits_find(root).quota, 0);

    write_file("proc/self/cgroup", "0::/job/task\n");
    write_file("sys/fs/cgroup/job/task/cpu.max", "max 100000\n");
    CHECK_EQUAL(cpu_limits_find(root).quota, 0);
    write_file("sys/fs/cgroup/job/task/cpu.max", "400000 50000\n");
    const struct cpu_limits own = cpu_limits_find(root);
    CHECK_EQUAL(own.quota, 8000);
    write_file("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
    const struct cpu_limits jobs = cpu_limits_find(root);
    CHECK_EQUAL(jobs.quota, 2500);
    write_file("proc/self/cgroup", "0::/job/other\n");
    CHECK(cpu_limits_find(root).cgroup == jobs.cgroup && jobs.cgroup != own.cgroup);

    /* Version 1, in a container that sees its own cgroup as the top one. */
    write_file("proc/self/cgroup", "5:cpuset:/set\n4:cpuacct,cpu:/docker/1f\nnonsense\n0::/\n");
    write_file("sys/fs/cgroup/cpu/set/cpu.cfs_quota_us", "100000\n");
    write_file("sys/fs/cgroup/cpu/set/cpu.cfs_period_us", "100000\n");
    write_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write_file("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    CHECK_EQUAL(cpu_limits_find(root).quota, 0);
    write_file("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
    CHECK_EQUAL(cpu_limits_find(root).quota, 3000);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

/* ---- Near a GPU ---- */

static struct locality locality_with(const char *cpus, const char *numa_node) {
    write_file("sys/bus/pci/devices/0000:9a:00.0/local_cpulist", cpus);
    write_file("sys/bus/pci/devices/0000:9a:00.0/numa_node", numa_node);
    return locality_find(root, (struct pci_address){.bus = 0x9a});
}

static void a_devices_cpus_and_node_are_the_kernels(void) {
    CHECK(mkdtemp(root));
    struct locality locality = locality_find(root, (struct pci_address){.bus = 0x9a});
    CHECK(locality.numa_node == -1 && CPU_COUNT(&locality.cpus) == 0);
    locality = locality_with("2-4,7,1022-5000\n", "3\n");
    CHECK(locality.numa_node == 3 && CPU_COUNT(&locality.cpus) == 6);
    CHECK(CPU_ISSET(2, &locality.cpus) && CPU_ISSET(4, &locality.cpus));
    CHECK(CPU_ISSET(7, &locality.cpus) && CPU_ISSET(1023, &locality.cpus));
    CHECK_EQUAL(locality_with("0\n", "-1\n").numa_node, -1);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

static cpu_set_t cpus_after_binding(const struct locality *locality) {
    cpu_set_t cpus;
    locality_bind_thread(locality);
    CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    return cpus;
}

static void binding_only_narrows_a_threads_cpus(void) {
    const cpu_set_t allowed = cpus_after_binding(&(struct locality){0});
    if (CPU_COUNT(&allowed) < 2) {
        test_skip("it needs two CPUs");
    }
    struct locality near = {0};
    CPU_SET(sched_getcpu(), &near.cpus);
    cpu_set_t cpus = cpus_after_binding(&near);
    CHECK(CPU_EQUAL(&cpus, &near.cpus));
    struct locality elsewhere = {0};
    CPU_XOR(&elsewhere.cpus, &allowed, &near.cpus);
    cpus = cpus_after_binding(&elsewhere);
    CHECK(CPU_EQUAL(&cpus, &near.cpus));
}

static void memory_prefers_the_node(void) {
    const size_t bytes = (size_t)getpagesize();
    void *page = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned node;
    int policy;
    unsigned long nodes[16];
    CHECK(page != MAP_FAILED && getcpu(NULL, &node) == 0);
    locality_place_memory(&(struct locality){.numa_node = -1}, page, bytes);
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0, page, MPOL_F_ADDR) != 0) {
        test_skip("this process may not use memory policies");
    }
    CHECK_EQUAL(policy, MPOL_DEFAULT);
    locality_place_memory(&(struct locality){.numa_node = (int)node}, page, bytes);
    CHECK(syscall(SYS_get_mempolicy, &policy, nodes, 64 * LENGTH(nodes), page, MPOL_F_ADDR) == 0);
    CHECK(policy == MPOL_PREFERRED && nodes[node / 64] == 1UL << node % 64);
}

/* ---- Threads and channels ---- */

static int helpers_with(const char *setting, int spare_cores) {
    setenv("NCCL_SOCKET_NTHREADS", setting, 1);
    struct settings settings;
    CHECK_EQUAL(settings_load(&settings), RONDO_OK);
    return transport_count_helpers(settings.socket_threads, spare_cores);
}

static void the_setting_overrides_the_spare_cores(void) {
    CHECK_EQUAL(helpers_with("", 0), 0);
    CHECK_EQUAL(helpers_with("", 3), 3);
    CHECK_EQUAL(helpers_with("", 100), 8);
    CHECK_EQUAL(helpers_with("-2", 3), 3);
    CHECK_EQUAL(helpers_with("many", 3), 3);
    CHECK_EQUAL(helpers_with("0", 3), 0);
    CHECK_EQUAL(helpers_with("2", 0), 4);
    CHECK_EQUAL(helpers_with("4294967297", 0), MOST_HELPERS);
}

/* The channels, as digits, of what the lower rank sends. */
static const char *channels_of(struct channel_wishes lower, struct channel_wishes higher) {
    static char digits[MOST_CHANNELS + 1];
    const struct channel_wishes wishes[] = {lower, higher};
    const struct stripes stripes = stripes_choose(wishes, 0, 1);
    memset(digits, 0, sizeof digits);
    for (unsigned i = 0; i < stripes.count; i++) {
        digits[i] = (char)('0' + stripes.channels[i]);
    }
    return digits;
}

#define CHECK_CHANNELS(lower, higher, expected)                                                    \
    CHECK_THAT(strcmp(channels_of(lower, higher), expected) == 0, "%s", channels_of(lower, higher))

static void channels_follow_the_end_with_more_threads(void) {
    const struct channel_wishes plain = transport_wish_for_channels(1, UNSET, 0, 2);
    const struct channel_wishes two_nics = transport_wish_for_channels(2, UNSET, 0, 2);
    CHECK_CHANNELS(plain, plain, "0");
    CHECK_CHANNELS(plain, two_nics, "0");
    CHECK_CHANNELS(two_nics, two_nics, "01");
    CHECK_CHANNELS(plain, transport_wish_for_channels(1, UNSET, 2, 2), "123");
    CHECK_CHANNELS(transport_wish_for_channels(1, UNSET, 100, 2), plain, "1234567");
    CHECK_CHANNELS(transport_wish_for_channels(2, UNSET, 100, 2), two_nics, "123456");
    CHECK_CHANNELS(transport_wish_for_channels(1, 1, 100, 2), plain, "0");
    CHECK_CHANNELS(transport_wish_for_channels(2, 2, 0, 2), two_nics, "1234");
    const struct channel_wishes most = transport_wish_for_channels(64, 16, 0, 2);
    CHECK_CHANNELS(most, most, "01234567");
}

static void extra_sockets_are_bounded_in_a_job_of_any_size(void) {
    for (int rank_count = 2; rank_count <= MAX_RANKS; rank_count++) {
        const struct channel_wishes wishes = transport_wish_for_channels(1, 8, 100, rank_count);
        const char *channels = channels_of(wishes, wishes);
        const size_t extra = strlen(channels) - (channels[0] == '0');
        CHECK(extra * (size_t)(rank_count - 1) <= 128);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(ranks_of_a_machine_share_its_cores),
        CASE(only_cores_in_the_mask_count),
        CASE(ranks_under_a_quota_share_it),
        CASE(the_smallest_quota_above_a_process_counts),
        CASE(a_devices_cpus_and_node_are_the_kernels),
        CASE(binding_only_narrows_a_threads_cpus),
        CASE(memory_prefers_the_node),
        CASE(the_setting_overrides_the_spare_cores),
        CASE(channels_follow_the_end_with_more_threads),
        CASE(extra_sockets_are_bounded_in_a_job_of_any_size),
    };
    return RUN_CASES(cases, argc, argv);
}

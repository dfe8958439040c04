/* The UCX plugin's choice of RDMA ports on a described sysfs, and the settings that UCX gets. */
#include "gpu.h"
#include "ports.h"
#include "support/harness.h"

#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <uct/api/uct.h>

net_logger *host_logger;

static char folder[] = "/tmp/rondo-sysfs-XXXXXX";
static struct port ports[8];

static void put(const char *card, int port, const char *name, const char *line) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/ports/%d/%s", folder, card, port, name);
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    CHECK(file && fprintf(file, "%s\n", line) > 0 && fclose(file) == 0);
}

static void add_port(const char *card, int port, const char *state, const char *link_layer) {
    put(card, port, "state", state);
    put(card, port, "link_layer", link_layer);
    put(card, port, "rate", "200 Gb/sec (4X HDR)");
}

static void check_allowed(const char *list, const char *expected) {
    setenv("NCCL_IB_HCA", list, 1);
    char names[256] = "";
    const int count = ports_list(folder, ports, LENGTH(ports));
    for (int i = 0; i < count; i++) {
        snprintf(names + strlen(names), sizeof names - strlen(names), "%.16s ", ports[i].name);
    }
    CHECK_THAT(strcmp(names, expected) == 0, "\"%s\" allows \"%s\"", list, names);
}

static void active_ports_are_filtered_as_nccl_does(void) {
    add_port("mlx5_1", 1, "4: ACTIVE", "InfiniBand");
    add_port("mlx5_1", 2, "4: ACTIVE", "Ethernet");
    add_port("mlx5_2", 1, "4: ACTIVE", "InfiniBand");
    add_port("mlx5_3", 1, "1: DOWN", "InfiniBand");
    add_port("mlx5_10", 1, "4: ACTIVE", "Ethernet");
    add_port("efa_0", 1, "4: ACTIVE", "Unspecified");
    put("mlx5_1", 1, "../../sys_image_guid", "0c42:a103:0016:054c");
    check_allowed("", "mlx5_1:1 mlx5_1:2 mlx5_2:1 mlx5_10:1 ");
    CHECK_EQUAL(ports[1].guid, 0x0c42a1030016054c);
    CHECK_EQUAL(ports[1].number, 2);
    CHECK_EQUAL(ports[1].megabits, 200000);
    check_allowed("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1 ");
    check_allowed("=mlx5_1:2,mlx5_2", "mlx5_1:2 mlx5_2:1 ");
    check_allowed("^mlx5_1", "mlx5_2:1 ");
    check_allowed("^=mlx5_1:1,,mlx5_2", "mlx5_1:2 mlx5_10:1 ");
    check_allowed("mlx5_3", "");
}

/* UCX reads the configuration of its InfiniBand module even where there is no card. */
static void check_relaxed_ordering(const char *given, const char *expected) {
    setenv("NCCL_IB_PCI_RELAXED_ORDERING", given, 1);
    CHECK_EQUAL(options_translate(), NET_SUCCESS);
    uct_component_h *components = NULL;
    unsigned count = 0;
    CHECK_EQUAL(uct_query_components(&components, &count), UCS_OK);
    char value[16] = "";
    for (unsigned i = 0; i < count && !*value; i++) {
        uct_md_config_t *config = NULL;
        CHECK_EQUAL(uct_md_config_read(components[i], NULL, NULL, &config), UCS_OK);
        uct_config_get(config, "PCI_RELAXED_ORDERING", value, sizeof value);
        uct_config_release(config);
    }
    uct_release_component_list(components);
    if (!*value) {
        test_skip("this UCX has no InfiniBand module");
    }
    CHECK_CONTAINS(expected, value);
    unsetenv("UCX_IB_PCI_RELAXED_ORDERING");
}

static void relaxed_ordering_reaches_ucx(void) {
    check_relaxed_ordering("0", "off or no");
    check_relaxed_ordering("1", "on or yes");
    check_relaxed_ordering("2", "auto");
    check_relaxed_ordering("7", "off or no");
    setenv("UCX_IB_PCI_RELAXED_ORDERING", "0", 1);
    check_relaxed_ordering("1", "off or no");
}

static char logged[1024];
static int logged_level;

__attribute__((format(printf, 5, 6))) static void
keep_line(int level, unsigned long subsystem, const char *file, int line, const char *format, ...) {
    (void)subsystem;
    (void)file;
    (void)line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(logged, sizeof logged, format, arguments);
    va_end(arguments);
    logged_level = level;
}

static void report_lanes(struct port *port, const char *data_lane) {
    char description[512];
    snprintf(description, sizeof description,
             "#   lane[0]: cm tcp\n"
             "#   lane[1]:  2:%s.0 md[1]  -> md[1]/ib/sysdev[255] rma_bw#0 am am_bw#0\n"
             "#   lane[2]:  0:tcp/eth0.0 md[0]  -> md[0]/tcp/sysdev[255] keepalive wireup\n"
             "#    rma_bw: mds [1] rndv_rkey_size 18\n",
             data_lane);
    logged[0] = '\0';
    port_report_transports(port, description);
}

static void data_over_tcp_on_an_rdma_port_gets_one_warning(void) {
    host_logger = keep_line;
    struct port port = {.name = "mlx5_0:1", .number = 1};
    report_lanes(&port, "rc_mlx5/mlx5_0:1");
    CHECK(logged_level == NET_LOG_INFO && strstr(logged, "chose rc_mlx5/mlx5_0:1 for mlx5_0:1"));
    report_lanes(&port, "tcp/eth0.100");
    CHECK(logged_level == NET_LOG_WARN && strstr(logged, "chose tcp/eth0.100 for the RDMA port"));
    report_lanes(&port, "tcp/eth0.100");
    CHECK(logged[0] == '\0');
}

/* The domain "self" stands for a card that knows nothing of GPUs. */
static void a_domain_says_which_memory_it_registers(void) {
    CHECK(domain_registers("self", UCS_MEMORY_TYPE_HOST));
    CHECK(!domain_registers("self", UCS_MEMORY_TYPE_CUDA));
    CHECK(!domain_registers("mlx5_absent", UCS_MEMORY_TYPE_HOST));
    CHECK(!gpu_context_is_current());
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(active_ports_are_filtered_as_nccl_does),
        CASE(relaxed_ordering_reaches_ucx),
        CASE(data_over_tcp_on_an_rdma_port_gets_one_warning),
        CASE(a_domain_says_which_memory_it_registers),
    };
    CHECK(mkdtemp(folder));
    const int status = RUN_CASES(cases, argc, argv);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return status;
}

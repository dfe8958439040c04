#include "gpu.h"
#include "plugin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_DEVICES = 32,
    MOST_CONNECTIONS = 1 << 16
};

net_logger *host_logger;

static pthread_mutex_t init_lock = PTHREAD_MUTEX_INITIALIZER;
static struct interface interface;
static struct device devices[MOST_DEVICES];
static struct device gpu_devices[MOST_DEVICES];
static bool takes_gpu_memory[MOST_DEVICES];
static int device_count;

static bool is_told_to_use_tcp(void) {
    const char *transports = getenv("UCX_TLS");
    return transports &&
           (strcmp(transports, "tcp") == 0 || strcmp(transports, "tcp,cuda_copy") == 0);
}

static int find_devices(void) {
    static struct port ports[MOST_DEVICES];
    if (!interface_choose(&interface)) {
        return refuse(NET_SYSTEM_ERROR,
                      "no interface that is up fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY");
    }
    if (is_told_to_use_tcp()) {
        port_of_interface(&interface, &ports[0]);
        device_count = 1;
    } else {
        device_count = ports_list("/sys/class/infiniband", ports, MOST_DEVICES);
    }
    if (device_count == 0) {
        report(NET_LOG_WARN, "no InfiniBand or RoCE port is active%s",
               getenv("NCCL_IB_HCA") ? " and allowed by NCCL_IB_HCA" : "");
    }
    for (int i = 0; i < device_count; i++) {
        devices[i] = (struct device){
            .port = ports[i], .interface = &interface, .lock = PTHREAD_MUTEX_INITIALIZER};
        gpu_devices[i] = devices[i];
        gpu_devices[i].is_for_gpus = true;
    }
    return NET_SUCCESS;
}

static ucs_status_t configure(const struct device *device, ucp_config_t *config) {
    /* UCX connects through an interface only if that is among its devices. */
    char names[sizeof device->port.name + IF_NAMESIZE + 1];
    const bool is_rdma = device->port.number != 0;
    snprintf(names, sizeof names, "%s%s%s", device->port.name, is_rdma ? "," : "",
             is_rdma ? interface.name : "");
    const struct {
        const char *name;
        const char *value;
    } changes[] = {
        {"NET_DEVICES", names}, {"SOCKADDR_TLS_PRIORITY", "tcp"}, {"MAX_RNDV_RAILS", "1"}};
    ucs_status_t status = UCS_OK;
    for (size_t i = 0; status == UCS_OK && i < sizeof changes / sizeof *changes; i++) {
        status = ucp_config_modify(config, changes[i].name, changes[i].value);
    }
    /*
     * UCX would copy small messages on a CUDA stream, which may wait behind the kernel that waits
     * for them. With these the card reads each message from where it is.
     */
    if (status == UCS_OK && device->is_for_gpus && !getenv("UCX_RNDV_THRESH")) {
        status = ucp_config_modify(config, "RNDV_THRESH", "0");
    }
    if (status == UCS_OK && device->is_for_gpus && is_rdma && !getenv("UCX_RNDV_SCHEME")) {
        status = ucp_config_modify(config, "RNDV_SCHEME", "get_zcopy");
    }
    return status;
}

static ucs_status_t start(struct device *device) {
    ucp_config_t *config = NULL;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK) {
        return status;
    }
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                   .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM};
    status = configure(device, config);
    status = status == UCS_OK ? ucp_init(&features, config, &device->context) : status;
    ucp_config_release(config);
    if (status != UCS_OK) {
        return status;
    }
    const ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    status = ucp_worker_create(device->context, &threads, &device->worker);
    if (status != UCS_OK) {
        ucp_cleanup(device->context);
        device->worker = NULL;
    }
    return status;
}

static int start_once(struct device *device) {
    pthread_mutex_lock(&device->lock);
    const ucs_status_t status = device->worker ? UCS_OK : start(device);
    pthread_mutex_unlock(&device->lock);
    if (status != UCS_OK) {
        return refuse(NET_SYSTEM_ERROR, "UCX did not start on %s: %s", device->port.name,
                      ucs_status_string(status));
    }
    return NET_SUCCESS;
}

/* Over TCP, which is for tests, UCX copies device memory itself. A card has to reach it. */
static bool port_reaches_gpus(const struct port *port) {
    char card[sizeof port->name];
    snprintf(card, sizeof card, "%.*s", (int)strcspn(port->name, ":"), port->name);
    if (port->number == 0 || domain_registers(card, UCS_MEMORY_TYPE_CUDA)) {
        return true;
    }
    report(NET_LOG_INFO, "UCX cannot register GPU memory with %s: is nvidia-peermem loaded?", card);
    return false;
}

/* Starting UCX is slow, and whether it was built for CUDA is the same on every device. */
static int find_gpu_support(void) {
    const int result = start_once(&devices[0]);
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    const bool has_cuda = result == NET_SUCCESS &&
                          ucp_context_query(devices[0].context, &context) == UCS_OK &&
                          (context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    for (int i = 0; i < device_count; i++) {
        takes_gpu_memory[i] = has_cuda && port_reaches_gpus(&devices[i].port);
    }
    return result;
}

int devices_init(net_logger *logger) {
    int result = NET_SUCCESS;
    pthread_mutex_lock(&init_lock);
    if (device_count == 0) {
        host_logger = logger;
        result = options_translate();
        result = result == NET_SUCCESS ? find_devices() : result;
        result = result == NET_SUCCESS && device_count > 0 ? find_gpu_support() : result;
        device_count = result == NET_SUCCESS ? device_count : 0;
    }
    pthread_mutex_unlock(&init_lock);
    return result;
}

int devices_count(int *count) {
    *count = device_count;
    return NET_SUCCESS;
}

int device_open(int index, struct device **device) {
    if (index < 0 || index >= device_count) {
        return refuse(NET_INVALID_ARGUMENT, "there is no device %d", index);
    }
    const bool is_for_gpus = takes_gpu_memory[index] && gpu_context_is_current();
    *device = is_for_gpus ? &gpu_devices[index] : &devices[index];
    return start_once(*device);
}

int device_describe(int index, struct net_properties_v5 *properties) {
    if (index < 0 || index >= device_count) {
        return refuse(NET_INVALID_ARGUMENT, "there is no device %d", index);
    }
    const struct port *port = &devices[index].port;
    *properties = (struct net_properties_v5){
        .name = port->name,
        .pci_path = port->pci_path[0] ? port->pci_path : NULL,
        .guid = port->guid,
        .memory_kinds = NET_MEMORY_HOST | (takes_gpu_memory[index] ? NET_MEMORY_CUDA : 0),
        .megabits = port->megabits,
        .port = port->number,
        .most_connections = MOST_CONNECTIONS,
        .most_grouped = MOST_GROUPED};
    return NET_SUCCESS;
}

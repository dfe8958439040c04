/* The strict plugin's table in each version of the ABI. */
#include "strict.h"

static int init_v10(net_logger *logger, net_profiler *profiler) {
    void *event = NULL;
    REQUIRE(profiler(&event, 0, NULL, 0, NULL) == NET_SUCCESS, "the profiler can be called");
    return strict_init(logger);
}

static int init_v11(void **context, uint64_t comm_id, struct net_config *config, net_logger *logger,
                    net_profiler *profiler) {
    REQUIRE(config->traffic_class == NET_UNDEFINED && profiler,
            "init takes a config and a profiler");
    return strict_init_context(context, comm_id, logger);
}

/* ---- Properties ---- */

#define PROPERTIES_V4                                                                              \
    .name = all.name, .pci_path = all.pci_path, .guid = all.guid,                                  \
    .memory_kinds = all.memory_kinds, .megabits = all.megabits, .port = all.port,                  \
    .most_connections = all.most_connections
#define PROPERTIES_V5 PROPERTIES_V4, .latency = all.latency, .most_grouped = all.most_grouped
#define PROPERTIES_V8 PROPERTIES_V5, .has_global_regions = all.has_global_regions
#define PROPERTIES_V9                                                                              \
    PROPERTIES_V8, .forces_flush = all.forces_flush,                                               \
                   .parts = {all.parts.count, {all.parts.devices[0], all.parts.devices[1]}},       \
                   .most_bytes = all.most_bytes,                                                   \
                   .most_collective_bytes = all.most_collective_bytes

#define DEFINE_DESCRIBE(version, ...)                                                              \
    static int describe_v##version(int device, struct net_properties_v##version *properties) {     \
        struct net_properties_v12 all;                                                             \
        const int result = strict_describe(device, &all);                                          \
        *properties = (struct net_properties_v##version){__VA_ARGS__};                             \
        return result;                                                                             \
    }

DEFINE_DESCRIBE(4, PROPERTIES_V4)
DEFINE_DESCRIBE(5, PROPERTIES_V5)
DEFINE_DESCRIBE(7, PROPERTIES_V5)
DEFINE_DESCRIBE(8, PROPERTIES_V8)
DEFINE_DESCRIBE(9, PROPERTIES_V9)
DEFINE_DESCRIBE(11, PROPERTIES_V9, .most_in_multi_request = all.most_in_multi_request)

/* ---- Connections. Each knows the first version that has its rules. ---- */

static void check_no_offload(struct net_offload **offload) {
    REQUIRE(offload && !*offload, "a device without offload is not asked for it");
}

static int listen_v4(int device, void *handle, void **listener) {
    return strict_listen(4, NULL, device, handle, listener);
}

static int listen_v5(int device, void *handle, void **listener) {
    return strict_listen(5, NULL, device, handle, listener);
}

static int listen_v7(int device, void *handle, void **listener) {
    return strict_listen(7, NULL, device, handle, listener);
}

static int listen_v11(void *context, int device, void *handle, void **listener) {
    return strict_listen(11, context, device, handle, listener);
}

static int connect_v4(int device, void *handle, void **sender) {
    return strict_connect(4, NULL, device, handle, sender);
}

static int connect_v5(int device, void *handle, void **sender) {
    return strict_connect(5, NULL, device, handle, sender);
}

static int connect_v7(int device, void *handle, void **sender, struct net_offload **offload) {
    check_no_offload(offload);
    return strict_connect(7, NULL, device, handle, sender);
}

static int connect_v10(int device, struct net_config *config, void *handle, void **sender,
                       struct net_offload **offload) {
    REQUIRE(config->traffic_class == NET_UNDEFINED, "connect takes a config");
    return connect_v7(device, handle, sender, offload);
}

static int connect_v11(void *context, int device, void *handle, void **sender,
                       struct net_offload **offload) {
    check_no_offload(offload);
    return strict_connect(11, context, device, handle, sender);
}

static int accept_v7(void *listener, void **receiver, struct net_offload **offload) {
    check_no_offload(offload);
    return strict_accept(listener, receiver);
}

/* ---- Transfers ---- */

static int narrow(size_t bytes) {
    REQUIRE(bytes <= INT32_MAX, "no test has a size that large");
    return (int)bytes;
}

static int register_v8(void *connection, void *data, size_t bytes, int kind, void **region) {
    return strict_register(connection, data, narrow(bytes), kind, region);
}

static int send_v4(void *sender, void *data, int bytes, void *region, void **request) {
    return strict_send(sender, data, bytes, 0, region, request);
}

static int send_v9(void *sender, void *data, size_t bytes, int tag, void *region, void **request) {
    return strict_send(sender, data, narrow(bytes), tag, region, request);
}

static int send_v10(void *sender, void *data, size_t bytes, int tag, void *region, void *event,
                    void **request) {
    REQUIRE(!event, "there are no events");
    return send_v9(sender, data, bytes, tag, region, request);
}

static int receive_v4(void *receiver, void *data, int bytes, void *region, void **request) {
    int tag = 0;
    return strict_receive(receiver, 1, &data, &bytes, &tag, &region, request);
}

static int receive_v9(void *receiver, int count, void **data, size_t *bytes, int *tags,
                      void **regions, void **request) {
    int narrow_bytes[STRICT_GROUP] = {0};
    for (int i = 0; i < count && i < STRICT_GROUP; i++) {
        narrow_bytes[i] = narrow(bytes[i]);
    }
    return strict_receive(receiver, count, data, narrow_bytes, tags, regions, request);
}

static int receive_v10(void *receiver, int count, void **data, size_t *bytes, int *tags,
                       void **regions, void **events, void **request) {
    for (int i = 0; i < count; i++) {
        REQUIRE(!events[i], "there are no events");
    }
    return receive_v9(receiver, count, data, bytes, tags, regions, request);
}

static int flush_v4(void *receiver, void *data, int bytes, void *region, void **request) {
    return strict_flush(receiver, 1, &data, &bytes, &region, request);
}

/* ---- The tables ---- */

#define DEFINE_TABLE(version, ...)                                                                 \
    __attribute__((visibility("default")))                                                         \
    const struct net_table_v##version ncclNetPlugin_v##version = {                                 \
        .name = "Strict",                                                                          \
        .devices = strict_devices,                                                                 \
        .deregister_memory = strict_deregister,                                                    \
        .test = strict_test,                                                                       \
        .close_sender = strict_close_sender,                                                       \
        .close_receiver = strict_close_receiver,                                                   \
        .close_listener = strict_close_listener,                                                   \
        __VA_ARGS__}

DEFINE_TABLE(4, .init = strict_init, .get_properties = describe_v4, .listen = listen_v4,
             .connect = connect_v4, .accept = strict_accept, .register_memory = strict_register,
             .send = send_v4, .receive = receive_v4, .flush = flush_v4);

DEFINE_TABLE(5, .init = strict_init, .get_properties = describe_v5, .listen = listen_v5,
             .connect = connect_v5, .accept = strict_accept, .register_memory = strict_register,
             .send = strict_send, .receive = strict_receive, .flush = strict_flush);

DEFINE_TABLE(6, .init = strict_init, .get_properties = describe_v5, .listen = listen_v5,
             .connect = connect_v5, .accept = strict_accept, .register_memory = strict_register,
             .register_dma_buffer = strict_register_dma_buffer, .send = strict_send,
             .receive = strict_receive, .flush = strict_flush);

DEFINE_TABLE(7, .init = strict_init, .get_properties = describe_v7, .listen = listen_v7,
             .connect = connect_v7, .accept = accept_v7, .register_memory = strict_register,
             .register_dma_buffer = strict_register_dma_buffer, .send = strict_send,
             .receive = strict_receive, .flush = strict_flush, .receive_consumed = strict_consumed);

DEFINE_TABLE(8, .init = strict_init, .get_properties = describe_v8, .listen = listen_v7,
             .connect = connect_v7, .accept = accept_v7, .register_memory = register_v8,
             .register_dma_buffer = strict_register_dma_buffer, .send = strict_send,
             .receive = strict_receive, .flush = strict_flush, .receive_consumed = strict_consumed);

DEFINE_TABLE(9, .init = strict_init, .get_properties = describe_v9, .listen = listen_v7,
             .connect = connect_v7, .accept = accept_v7, .register_memory = register_v8,
             .register_dma_buffer = strict_register_dma_buffer, .send = send_v9,
             .receive = receive_v9, .flush = strict_flush, .receive_consumed = strict_consumed);

DEFINE_TABLE(10, .init = init_v10, .get_properties = describe_v9, .listen = listen_v7,
             .connect = connect_v10, .accept = accept_v7, .register_memory = register_v8,
             .register_dma_buffer = strict_register_dma_buffer, .send = send_v10,
             .receive = receive_v10, .flush = strict_flush, .receive_consumed = strict_consumed);

DEFINE_TABLE(11, .init = init_v11, .get_properties = describe_v11, .listen = listen_v11,
             .connect = connect_v11, .accept = accept_v7, .register_memory = register_v8,
             .register_dma_buffer = strict_register_dma_buffer, .send = send_v10,
             .receive = receive_v10, .flush = strict_flush, .receive_consumed = strict_consumed,
             .finalize = strict_finalize);

DEFINE_TABLE(12, .init = init_v11, .get_properties = strict_describe, .listen = listen_v11,
             .connect = connect_v11, .accept = accept_v7, .register_memory = register_v8,
             .register_dma_buffer = strict_register_dma_buffer, .send = send_v10,
             .receive = receive_v10, .flush = strict_flush, .receive_consumed = strict_consumed,
             .finalize = strict_finalize);

/*
 * An adapter gives a plugin of any version the calls of the newest. Each version's file translates
 * the calls that it changed, and takes the others from the versions before it.
 */
#pragma once

#include "transport/plugin/abi.h"

enum {
    PLUGIN_MOST_GROUPED = 8
};

/* What is sent, or one of the buffers of a receive or a flush. */
struct plugin_buffer {
    void *data;
    size_t bytes;
    int tag;
    void *region;
};

/* What init is given, as far as its version takes it. */
struct adapter_start {
    uint64_t comm_id;
    net_logger *logger;
    net_profiler *profiler;
};

struct adapter;

/* The callers have checked that counts and sizes are within the device's limits. */
typedef int adapted_init(const struct adapter *adapter, const struct adapter_start *start,
                         void **context);
typedef int adapted_get_properties(const struct adapter *adapter, int device,
                                   struct net_properties_v12 *properties);
typedef int adapted_listen(const struct adapter *adapter, void *context, int device, void *handle,
                           void **listener);
typedef int adapted_connect(const struct adapter *adapter, void *context, int device, void *handle,
                            void **sender);
typedef int adapted_accept(const struct adapter *adapter, void *listener, void **receiver);
typedef int adapted_register_memory(const struct adapter *adapter, void *connection, void *data,
                                    size_t bytes, int kind, void **region);
typedef int adapted_send(const struct adapter *adapter, void *sender,
                         const struct plugin_buffer *buffer, void **request);
typedef int adapted_receive(const struct adapter *adapter, void *receiver, int count,
                            const struct plugin_buffer *buffers, void **request);
typedef int adapted_flush(const struct adapter *adapter, void *receiver, int count,
                          const struct plugin_buffer *buffers, void **request);

struct adapter {
    const char *name;
    adapted_init *init;
    adapted_get_properties *get_properties;
    adapted_listen *listen;
    adapted_connect *connect;
    adapted_accept *accept;
    adapted_register_memory *register_memory;
    adapted_send *send;
    adapted_receive *receive;
    adapted_flush *flush;

    /* These are the same in every version. */
    int (*devices)(int *count);
    int (*deregister_memory)(void *connection, void *region);
    int (*test)(void *request, int *is_done, int *bytes);
    int (*close_sender)(void *sender);
    int (*close_receiver)(void *receiver);
    int (*close_listener)(void *listener);

    /* These are NULL where the version or the plugin lacks them. */
    net_register_dma_buffer_v6 *register_dma_buffer;
    int (*receive_consumed)(void *receiver, int count, void *request);
    int (*finalize)(void *context);

    /* The plugin's own functions behind the adapted ones. */
    struct {
        union {
            net_init_v4 *v4;
            net_init_v10 *v10;
            net_init_v11 *v11;
        } init;
        union {
            net_get_properties_v4 *v4;
            net_get_properties_v5 *v5;
            net_get_properties_v7 *v7;
            net_get_properties_v8 *v8;
            net_get_properties_v9 *v9;
            net_get_properties_v11 *v11;
            net_get_properties_v12 *v12;
        } get_properties;
        union {
            net_listen_v4 *v4;
            net_listen_v11 *v11;
        } listen;
        union {
            net_connect_v4 *v4;
            net_connect_v7 *v7;
            net_connect_v10 *v10;
            net_connect_v11 *v11;
        } connect;
        union {
            net_accept_v4 *v4;
            net_accept_v7 *v7;
        } accept;
        union {
            net_register_memory_v4 *v4;
            net_register_memory_v8 *v8;
        } register_memory;
        union {
            net_send_v4 *v4;
            net_send_v5 *v5;
            net_send_v9 *v9;
            net_send_v10 *v10;
        } send;
        union {
            net_receive_v4 *v4;
            net_receive_v5 *v5;
            net_receive_v9 *v9;
            net_receive_v10 *v10;
        } receive;
        union {
            net_flush_v4 *v4;
            net_flush_v5 *v5;
        } flush;
    } own;
};

/* Each reads a table of its version. */
struct adapter adapter_of_v4(const void *exported);
struct adapter adapter_of_v5(const void *exported);
struct adapter adapter_of_v6(const void *exported);
struct adapter adapter_of_v7(const void *exported);
struct adapter adapter_of_v8(const void *exported);
struct adapter adapter_of_v9(const void *exported);
struct adapter adapter_of_v10(const void *exported);
struct adapter adapter_of_v11(const void *exported);
struct adapter adapter_of_v12(const void *exported);

/* ---- For the versions' files ---- */

adapted_init adapt_init_v4, adapt_init_v10, adapt_init_v11;
adapted_get_properties adapt_get_properties_v4, adapt_get_properties_v5, adapt_get_properties_v7,
    adapt_get_properties_v8, adapt_get_properties_v9, adapt_get_properties_v11,
    adapt_get_properties_v12;
adapted_listen adapt_listen_v4, adapt_listen_v11;
adapted_connect adapt_connect_v4, adapt_connect_v7, adapt_connect_v10, adapt_connect_v11;
adapted_accept adapt_accept_v4, adapt_accept_v7;
adapted_register_memory adapt_register_memory_v4, adapt_register_memory_v8;
adapted_send adapt_send_v4, adapt_send_v5, adapt_send_v9, adapt_send_v10;
adapted_receive adapt_receive_v4, adapt_receive_v5, adapt_receive_v9, adapt_receive_v10;
adapted_flush adapt_flush_v4, adapt_flush_v5;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are names of members */
#define ADAPTED(table, call, since) .call = adapt_##call##_##since, .own.call.since = (table)->call

#define UNCHANGED_CALLS(table)                                                                     \
    .name = (table)->name, .devices = (table)->devices,                                            \
    .deregister_memory = (table)->deregister_memory, .test = (table)->test,                        \
    .close_sender = (table)->close_sender, .close_receiver = (table)->close_receiver,              \
    .close_listener = (table)->close_listener

/* Copies the properties that a version has. The others keep the defaults that the caller set. */
#define COPY_PROPERTIES_V4(to, from)                                                               \
    (to)->name = (from).name;                                                                      \
    (to)->pci_path = (from).pci_path;                                                              \
    (to)->guid = (from).guid;                                                                      \
    (to)->memory_kinds = (from).memory_kinds;                                                      \
    (to)->megabits = (from).megabits;                                                              \
    (to)->port = (from).port;                                                                      \
    (to)->most_connections = (from).most_connections

#define COPY_PROPERTIES_V5(to, from)                                                               \
    COPY_PROPERTIES_V4(to, from);                                                                  \
    (to)->latency = (from).latency;                                                                \
    (to)->most_grouped = (from).most_grouped

#define COPY_PROPERTIES_V7(to, from)                                                               \
    COPY_PROPERTIES_V5(to, from);                                                                  \
    (to)->offload_type = (from).offload_type;                                                      \
    (to)->offload_version = (from).offload_version

#define COPY_PROPERTIES_V8(to, from)                                                               \
    COPY_PROPERTIES_V7(to, from);                                                                  \
    (to)->has_global_regions = (from).has_global_regions

#define COPY_PROPERTIES_V9(to, from)                                                               \
    COPY_PROPERTIES_V8(to, from);                                                                  \
    (to)->forces_flush = (from).forces_flush;                                                      \
    (to)->parts = adapt_parts_v9(&(from).parts);                                                   \
    (to)->most_bytes = (from).most_bytes;                                                          \
    (to)->most_collective_bytes = (from).most_collective_bytes

static inline struct net_parts_v12 adapt_parts_v9(const struct net_parts_v9 *parts) {
    const int most = sizeof parts->devices / sizeof parts->devices[0];
    struct net_parts_v12 newer = {.count = parts->count < most ? parts->count : most};
    for (int i = 0; i < newer.count; i++) {
        newer.devices[i] = parts->devices[i];
    }
    return newer;
}

/* A group of buffers as the arrays that plugins take. */
struct buffer_arrays {
    void *data[PLUGIN_MOST_GROUPED];
    size_t bytes[PLUGIN_MOST_GROUPED];
    int int_bytes[PLUGIN_MOST_GROUPED];
    int tags[PLUGIN_MOST_GROUPED];
    void *regions[PLUGIN_MOST_GROUPED];
};

static inline void buffer_arrays_fill(struct buffer_arrays *arrays, int count,
                                      const struct plugin_buffer *buffers) {
    for (int i = 0; i < count; i++) {
        arrays->data[i] = buffers[i].data;
        arrays->bytes[i] = buffers[i].bytes;
        arrays->int_bytes[i] = (int)buffers[i].bytes;
        arrays->tags[i] = buffers[i].tag;
        arrays->regions[i] = buffers[i].region;
    }
}

/*
 * The ABI of NCCL's network plugins, versions 4 to 12. A plugin exports a table as the data symbol
 * ncclNetPlugin_vN. Every function returns an ncclResult_t. A type is named after the version that
 * brought it, and later versions use it until they bring another.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum net_result {
    NET_SUCCESS = 0,
    NET_CUDA_ERROR = 1,
    NET_SYSTEM_ERROR = 2,
    NET_INTERNAL_ERROR = 3,
    NET_INVALID_ARGUMENT = 4,
    NET_INVALID_USAGE = 5,
    NET_REMOTE_ERROR = 6
};

enum {
    NET_HANDLE_BYTES_V4 = 64,
    NET_HANDLE_BYTES = 128,
    NET_MOST_REQUESTS = 8,       /* that every plugin lets a connection have under way */
    NET_MOST_BYTES_V4 = 1 << 30, /* of a message, while its size is an int */
    NET_UNDEFINED = -1,          /* a traffic class, rail or plane */

    NET_MEMORY_HOST = 1,
    NET_MEMORY_CUDA = 2,
    NET_MEMORY_DMA_BUFFER = 4,

    NET_OFFLOAD_NONE = 0,
    NET_OFFLOAD_UNPACK = 1,

    NET_LOG_WARN = 2,
    NET_LOG_INFO = 3,
    NET_LOG_ABORT = 4,
    NET_LOG_TRACE = 5,
    NET_LOG_SUBSYSTEM = 16
};

typedef void net_logger(int level, unsigned long subsystems, const char *file, int line,
                        const char *format, ...) __attribute__((format(printf, 5, 6)));
typedef int net_profiler(void **event, int type, void *parent, int64_t plugin_id, void *data);

struct net_config {
    int traffic_class;
};

/* ncclNetDeviceHandle_t, with which a kernel does part of a plugin's work. */
struct net_offload;

/* ---- A device's properties ---- */

struct net_properties_v4 {
    const char *name;
    const char *pci_path;
    uint64_t guid;
    int memory_kinds;
    int megabits;
    int port;
    int most_connections;
};

struct net_properties_v5 {
    const char *name;
    const char *pci_path;
    uint64_t guid;
    int memory_kinds;
    int megabits;
    int port;
    float latency;
    int most_connections;
    int most_grouped; /* buffers in one receive */
};

#define NET_PROPERTIES_FROM_SPEED_V7                                                               \
    int megabits;                                                                                  \
    int port;                                                                                      \
    float latency;                                                                                 \
    int most_connections;                                                                          \
    int most_grouped;                                                                              \
    int offload_type;                                                                              \
    int offload_version

struct net_properties_v7 {
    const char *name;
    const char *pci_path;
    uint64_t guid;
    int memory_kinds;
    NET_PROPERTIES_FROM_SPEED_V7;
};

struct net_properties_v8 {
    const char *name;
    const char *pci_path;
    uint64_t guid;
    int memory_kinds;
    int has_global_regions;
    NET_PROPERTIES_FROM_SPEED_V7;
};

/* The physical devices of which a virtual one is made. */
struct net_parts_v9 {
    int count;
    int devices[4];
};

struct net_parts_v12 {
    int count;
    int devices[8];
};

#define NET_PROPERTIES_V9(parts_type)                                                              \
    const char *name;                                                                              \
    const char *pci_path;                                                                          \
    uint64_t guid;                                                                                 \
    int memory_kinds;                                                                              \
    int has_global_regions;                                                                        \
    int forces_flush;                                                                              \
    NET_PROPERTIES_FROM_SPEED_V7;                                                                  \
    parts_type parts;                                                                              \
    size_t most_bytes;                                                                             \
    size_t most_collective_bytes

struct net_properties_v9 {
    NET_PROPERTIES_V9(struct net_parts_v9);
};

struct net_properties_v11 {
    NET_PROPERTIES_V9(struct net_parts_v9);
    int most_in_multi_request;
};

struct net_properties_v12 {
    NET_PROPERTIES_V9(struct net_parts_v12);
    int most_in_multi_request;
    int16_t rail;
    int16_t plane;
};

/* ---- The calls that differ between versions ---- */

typedef int net_init_v4(net_logger *logger);
typedef int net_init_v10(net_logger *logger, net_profiler *profiler);
typedef int net_init_v11(void **context, uint64_t comm_id, struct net_config *config,
                         net_logger *logger, net_profiler *profiler);

typedef int net_get_properties_v4(int device, struct net_properties_v4 *properties);
typedef int net_get_properties_v5(int device, struct net_properties_v5 *properties);
typedef int net_get_properties_v7(int device, struct net_properties_v7 *properties);
typedef int net_get_properties_v8(int device, struct net_properties_v8 *properties);
typedef int net_get_properties_v9(int device, struct net_properties_v9 *properties);
typedef int net_get_properties_v11(int device, struct net_properties_v11 *properties);
typedef int net_get_properties_v12(int device, struct net_properties_v12 *properties);

typedef int net_listen_v4(int device, void *handle, void **listener);
typedef int net_listen_v11(void *context, int device, void *handle, void **listener);

typedef int net_connect_v4(int device, void *handle, void **sender);
typedef int net_connect_v7(int device, void *handle, void **sender, struct net_offload **offload);
typedef int net_connect_v10(int device, struct net_config *config, void *handle, void **sender,
                            struct net_offload **offload);
typedef int net_connect_v11(void *context, int device, void *handle, void **sender,
                            struct net_offload **offload);

typedef int net_accept_v4(void *listener, void **receiver);
typedef int net_accept_v7(void *listener, void **receiver, struct net_offload **offload);

typedef int net_register_memory_v4(void *connection, void *data, int bytes, int kind,
                                   void **region);
typedef int net_register_memory_v8(void *connection, void *data, size_t bytes, int kind,
                                   void **region);
typedef int net_register_dma_buffer_v6(void *connection, void *data, size_t bytes, int kind,
                                       uint64_t offset, int file, void **region);

typedef int net_send_v4(void *sender, void *data, int bytes, void *region, void **request);
typedef int net_send_v5(void *sender, void *data, int bytes, int tag, void *region, void **request);
typedef int net_send_v9(void *sender, void *data, size_t bytes, int tag, void *region,
                        void **request);
typedef int net_send_v10(void *sender, void *data, size_t bytes, int tag, void *region, void *event,
                         void **request);

typedef int net_receive_v4(void *receiver, void *data, int bytes, void *region, void **request);
typedef int net_receive_v5(void *receiver, int count, void **data, int *bytes, int *tags,
                           void **regions, void **request);
typedef int net_receive_v9(void *receiver, int count, void **data, size_t *bytes, int *tags,
                           void **regions, void **request);
typedef int net_receive_v10(void *receiver, int count, void **data, size_t *bytes, int *tags,
                            void **regions, void **events, void **request);

typedef int net_flush_v4(void *receiver, void *data, int bytes, void *region, void **request);
typedef int net_flush_v5(void *receiver, int count, void **data, int *bytes, void **regions,
                         void **request);

/* ---- The tables. They are these runs of members, with a few others between them. ---- */

#define NET_OPENING_MEMBERS(init_since, properties_since, listen_since, connect_since,             \
                            accept_since, register_since)                                          \
    const char *name;                                                                              \
    net_init_##init_since *init;                                                                   \
    int (*devices)(int *count);                                                                    \
    net_get_properties_##properties_since *get_properties;                                         \
    net_listen_##listen_since *listen;                                                             \
    net_connect_##connect_since *connect;                                                          \
    net_accept_##accept_since *accept;                                                             \
    net_register_memory_##register_since *register_memory

#define NET_TRANSFER_MEMBERS(transfer_since, flush_since)                                          \
    int (*deregister_memory)(void *connection, void *region);                                      \
    net_send_##transfer_since *send;                                                               \
    net_receive_##transfer_since *receive;                                                         \
    net_flush_##flush_since *flush;                                                                \
    int (*test)(void *request, int *is_done, int *bytes);                                          \
    int (*close_sender)(void *sender);                                                             \
    int (*close_receiver)(void *receiver);                                                         \
    int (*close_listener)(void *listener)

#define NET_OFFLOAD_MEMBERS                                                                        \
    int (*get_device_region)(void *connection, void *region, void **device_region);                \
    int (*receive_consumed)(void *receiver, int count, void *request)

#define NET_CONTEXT_MEMBERS                                                                        \
    int (*finalize)(void *context);                                                                \
    int (*set_attributes)(void *context, void *attributes)

struct net_table_v4 {
    NET_OPENING_MEMBERS(v4, v4, v4, v4, v4, v4);
    NET_TRANSFER_MEMBERS(v4, v4);
};

struct net_table_v5 {
    NET_OPENING_MEMBERS(v4, v5, v4, v4, v4, v4);
    NET_TRANSFER_MEMBERS(v5, v5);
};

struct net_table_v6 {
    NET_OPENING_MEMBERS(v4, v5, v4, v4, v4, v4);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v5, v5);
};

struct net_table_v7 {
    NET_OPENING_MEMBERS(v4, v7, v4, v7, v7, v4);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v5, v5);
    NET_OFFLOAD_MEMBERS;
};

struct net_table_v8 {
    NET_OPENING_MEMBERS(v4, v8, v4, v7, v7, v8);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v5, v5);
    NET_OFFLOAD_MEMBERS;
};

struct net_table_v9 {
    NET_OPENING_MEMBERS(v4, v9, v4, v7, v7, v8);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v9, v5);
    NET_OFFLOAD_MEMBERS;
    int (*make_virtual_device)(int *device, struct net_parts_v9 *parts);
};

struct net_table_v10 {
    NET_OPENING_MEMBERS(v10, v9, v4, v10, v7, v8);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v10, v5);
    NET_OFFLOAD_MEMBERS;
    int (*make_virtual_device)(int *device, struct net_parts_v9 *parts);
};

struct net_table_v11 {
    NET_OPENING_MEMBERS(v11, v11, v11, v11, v7, v8);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v10, v5);
    NET_OFFLOAD_MEMBERS;
    int (*make_virtual_device)(int *device, struct net_parts_v9 *parts);
    NET_CONTEXT_MEMBERS;
};

struct net_table_v12 {
    NET_OPENING_MEMBERS(v11, v12, v11, v11, v7, v8);
    net_register_dma_buffer_v6 *register_dma_buffer;
    NET_TRANSFER_MEMBERS(v10, v5);
    NET_OFFLOAD_MEMBERS;
    int (*make_virtual_device)(int *device, struct net_parts_v12 *parts);
    NET_CONTEXT_MEMBERS;
};

/*
 * The ABI of NCCL's network plugins, versions 4 to 6. A plugin exports a table as the data symbol
 * ncclNetPlugin_vN. Every function returns an ncclResult_t.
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
    NET_MOST_REQUESTS = 8, /* that every plugin lets a connection have under way */

    NET_MEMORY_HOST = 1,
    NET_MEMORY_CUDA = 2,

    NET_LOG_WARN = 2,
    NET_LOG_INFO = 3,
    NET_LOG_ABORT = 4,
    NET_LOG_TRACE = 5,
    NET_LOG_SUBSYSTEM = 16
};

typedef void net_logger(int level, unsigned long subsystems, const char *file, int line,
                        const char *format, ...) __attribute__((format(printf, 5, 6)));

struct net_properties_v4 {
    const char *name;
    const char *pci_path;
    uint64_t guid;
    int memory_kinds;
    int megabits;
    int port;
    int most_connections;
};

/* Of version 6 too. */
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

/* The tables are these runs of members, with a few others between them. */

#define NET_OPENING_MEMBERS(properties_type)                                                       \
    const char *name;                                                                              \
    int (*init)(net_logger * logger);                                                              \
    int (*devices)(int *count);                                                                    \
    int (*get_properties)(int device, properties_type *properties);                                \
    int (*listen)(int device, void *handle, void **listener);                                      \
    int (*connect)(int device, void *handle, void **sender);                                       \
    int (*accept)(void *listener, void **receiver);                                                \
    int (*register_memory)(void *connection, void *data, int bytes, int kind, void **region)

#define NET_TAGGED_MEMBERS                                                                         \
    int (*send)(void *sender, void *data, int bytes, int tag, void *region, void **request);       \
    int (*receive)(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,  \
                   void **request);                                                                \
    int (*flush)(void *receiver, int count, void **data, int *bytes, void **regions, void **request)

#define NET_CLOSING_MEMBERS                                                                        \
    int (*test)(void *request, int *is_done, int *bytes);                                          \
    int (*close_sender)(void *sender);                                                             \
    int (*close_receiver)(void *receiver);                                                         \
    int (*close_listener)(void *listener)

struct net_table_v4 {
    NET_OPENING_MEMBERS(struct net_properties_v4);
    int (*deregister_memory)(void *connection, void *region);
    int (*send)(void *sender, void *data, int bytes, void *region, void **request);
    int (*receive)(void *receiver, void *data, int bytes, void *region, void **request);
    int (*flush)(void *receiver, void *data, int bytes, void *region, void **request);
    NET_CLOSING_MEMBERS;
};

struct net_table_v5 {
    NET_OPENING_MEMBERS(struct net_properties_v5);
    int (*deregister_memory)(void *connection, void *region);
    NET_TAGGED_MEMBERS;
    NET_CLOSING_MEMBERS;
};

struct net_table_v6 {
    NET_OPENING_MEMBERS(struct net_properties_v5);
    int (*register_dma_buffer)(void *connection, void *data, size_t bytes, int kind,
                               uint64_t offset, int file, void **region);
    int (*deregister_memory)(void *connection, void *region);
    NET_TAGGED_MEMBERS;
    NET_CLOSING_MEMBERS;
};

/*
 * A network plugin for tests, over TCP on loopback. It ends the process when its caller breaks a
 * rule of the ABI, and takes every liberty that the ABI allows: calls must be repeated, nothing
 * moves unless it is tested, and, as on InfiniBand, a send waits until its receive is posted.
 *
 * STRICT_NET_FAIL=CALL[:N]  makes that call fail, after it has succeeded N times.
 * STRICT_NET_BLOCK=CALL     makes listen, connect, accept or regMr block.
 * STRICT_NET_WAIT=1         makes connect and accept wait for the peer, against the rules.
 * STRICT_NET_LOSE=1         makes it post no sends, with no error.
 * STRICT_NET_GPU=offer      makes it take device memory and dma-bufs. What it receives there is
 * held back until a flush of it is done. A connection for such memory must get every call in one
 * context, from threads that stay alive. STRICT_NET_GPU=only       also makes it refuse pinned host
 * memory. STRICT_NET_GPU=pretend    makes it treat what it is given as device memory as the host's.
 * STRICT_NET_STREAMS=1      makes it copy on a stream on the simulator too, as it does on a GPU.
 * STRICT_NET_UNGROUPED=1    makes its maxRecvs 1.
 * STRICT_NET_CONTEXT=1      makes it demand the CUDA context of its first init in every call.
 * STRICT_NET_DEVICES=N      is how many devices it has. Up to 8; the first two are on PCI buses 13
 *                           and 93.
 */
#pragma once

#include "gpu/driver.h"
#include "strict_traffic.h"
#include "transport/plugin/abi.h"

#include <stdbool.h>

enum {
    STRICT_GROUP = 4,
    STRICT_REGIONS = 8,
    STRICT_REQUESTS = NET_MOST_REQUESTS * STRICT_GROUP
};

struct region {
    char *start; /* NULL while it is free */
    size_t bytes;
    int kind;
    char *shadow; /* for device memory: the socket uses this copy of it */
    cu_stream stream;
};

struct envelope {
    int tag;
    int bytes;
};

struct request {
    struct connection *connection;
    int count; /* 0 while it is dead */
    int moved;
    char *data[STRICT_GROUP];
    const struct region *regions[STRICT_GROUP];
    struct envelope parts[STRICT_GROUP];
    bool is_filled[STRICT_GROUP];
    bool is_flush;
    bool is_started; /* a send has read its data, or a flush has been tested */
};

struct connection {
    int socket;
    int version;
    int device;
    struct context *context;
    void *cuda_context; /* in which it was made, or NULL */
    long thread;        /* the latest to use its device memory */
    bool is_sender;
    struct region regions[STRICT_REGIONS];
    struct request requests[STRICT_REQUESTS]; /* a ring */
    struct request flush;
    unsigned consumed;
    unsigned posted;
    unsigned finished;
    unsigned live;
    unsigned calls;
    struct envelope envelope; /* of the message under way */
    size_t offset;            /* into that and its data */
};

#define REQUIRE(condition, rule) ((condition) ? (void)0 : strict_violation(rule))
_Noreturn void strict_violation(const char *rule);

/* Logs a warning if it is. */
bool strict_is_told_to_fail(const char *call);
int strict_lose_peer(void);
bool strict_thread_is_alive(long thread);
void strict_block_if_told_to(const char *call);
int strict_most_grouped(void);

/* ---- strict_gpu.c ---- */

enum gpu_mode {
    GPU_NEVER,
    GPU_PRETENDED,
    GPU_OFFERED,
    GPU_ONLY
};

void strict_gpu_init(void);
enum gpu_mode strict_gpu_mode(void);
void *strict_current_context(void);

/* `own` is that of the listener or connection, or NULL. */
void strict_check_cuda_context(const void *own);

void strict_gpu_register(struct connection *connection, struct region *region);
void strict_gpu_deregister(struct region *region);

/* With GPU_PRETENDED, the offset must be the length, and the file the standard input. */
void strict_check_dma_buffer(const void *data, size_t bytes, uint64_t offset, int file);

/* Between a region and its shadow. False if the context has failed. */
bool strict_gpu_copy(const struct region *region, void *to, const void *from, size_t bytes);

/* ---- The calls, in no version's form. strict_versions.c exports them in each. ---- */

int strict_init(net_logger *given);
int strict_init_context(void **opened, uint64_t comm_id, net_logger *given);
int strict_finalize(void *context);
int strict_devices(int *count);
int strict_describe(int device, struct net_properties_v12 *properties);

/* `context` is NULL before version 11. */
int strict_listen(int version, void *context, int device, void *handle, void **opened);
int strict_connect(int version, void *context, int device, void *handle, void **sender);
int strict_accept(void *listener, void **receiver);
int strict_close_sender(void *sender);
int strict_close_receiver(void *receiver);
int strict_close_listener(void *listener);

int strict_register(void *connection, void *data, int bytes, int kind, void **region);
int strict_register_dma_buffer(void *connection, void *data, size_t bytes, int kind,
                               uint64_t offset, int file, void **region);
int strict_deregister(void *connection, void *region);
int strict_send(void *sender, void *data, int bytes, int tag, void *region, void **posted);
int strict_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                   void **posted);
int strict_flush(void *receiver, int count, void **data, int *bytes, void **regions, void **posted);
int strict_consumed(void *receiver, int count, void *request);
int strict_test(void *request, int *is_done, int *bytes);
